"""The scheme of a layer whose name in the checkpoint is not known, since no tensor is read."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from conformance.models.serving.steps import Options
from conformance.references.checkpoint.configs import Config, matches
from conformance.references.checkpoint.schemes import ON_LOAD, Scheme

_PREFIXES = ("model", "language_model.model", "model.language_model")
_SPELLINGS = {
    "mlp": ("feed_forward", "block_sparse_moe"), "shared_experts": ("shared_expert",),
    "gate_proj": ("w1",), "up_proj": ("w3", "fc1"), "down_proj": ("w2", "fc2"), "o_proj": ("dense",),
}  # fmt: skip
_TOWERS = {"vision_config": "vis(ion|ual)", "audio_config": "audio"}
_UNNAMED = "model.unnamed"
_LAYER, _LATER_EXPERT = re.compile(r"(?!re:).*\blayers\.(\d+)(\.|$)"), re.compile(r"(?!re:).*\.experts\.[1-9]")


class _Rule(NamedTuple):
    """One that `is_broad` takes in whatever it does not exclude, so it must hold for every spelling of a name."""

    rank: int
    pattern: str
    scheme: Scheme
    is_broad: bool

    def holds(self, names: Sequence[str]) -> bool:
        return (all if self.is_broad else any)(matches(self.pattern, name) for name in names)


class Schemes:
    """A config names only layers that exist, so whichever spelling of a name it has is the checkpoint's.

    Attributes:
        usual: The scheme of a layer that the config does not single out.
    """

    def __init__(self, config: Config, options: Options, *, is_multimodal: bool) -> None:
        self.config, self.options, self.usual = config, options, config.scheme(_UNNAMED)
        self._prefixes = _PREFIXES[: None if is_multimodal else 1]
        self._met: set[str | Scheme] = set()
        # Lists can name every expert of every layer. They are kept by layer, and the first expert stands for all.
        self._rules: dict[int | None, list[_Rule]] = defaultdict(list)
        for rank, (pattern, scheme) in enumerate([*((each, Scheme()) for each in config.ignored), *config.rules]):
            if not _LATER_EXPERT.match(pattern):
                index = int(found[1]) if (found := _LAYER.match(pattern)) else None
                self._rules[index].append(_Rule(rank, pattern, scheme, matches(pattern, _UNNAMED)))

    def layer(self, index: int, name: str, inputs: int) -> Scheme:
        """`name` is as Llama or DeepSeek would have it, such as `mlp.experts.0.up_proj`."""
        if self.config.method == "none" and (asked := self.options.quantization):
            return self._routed(Scheme() if asked.startswith("mx") and inputs % 32 else ON_LOAD[asked])
        parts = ((part, *_SPELLINGS.get(part, ())) for part in name.split("."))
        names = [".".join(each) for each in itertools.product(self._prefixes, [f"layers.{index}"], *parts)]
        return self._routed(self._first(sorted([*self._rules[None], *self._rules[index]]), names) or Scheme())

    def head(self) -> Scheme:
        usual = self.usual if self.config.takes_head else Scheme()
        return self._routed(self._singled_out(["lm_head", "language_model.lm_head"]) or usual)

    def embedding(self) -> Scheme:
        usual = self.usual if self.config.method == "mlx" else Scheme()
        return self._singled_out([f"{prefix}.embed_tokens" for prefix in self._prefixes]) or usual

    def quantized_towers(self, keys: Sequence[str]) -> list[str]:
        """Those of the config's keys that describe an encoder which no entry of the ignore list names."""
        if not (self.usual.weight or self.options.quantization):
            return []
        ignored = " ".join(self.config.ignored)
        return [key for key in keys if not re.search(_TOWERS[key], ignored)]

    def unmet(self) -> list[str]:
        """The patterns that quantize something, and took in no layer that was asked about."""
        met = {*self._met, self.usual}
        rules = (rule for rule in self.config.rules if rule[1].weight and not matches(rule[0], _UNNAMED))
        return [name for name, scheme in rules if (scheme if _LATER_EXPERT.match(name) else name) not in met]

    def _singled_out(self, names: Sequence[str]) -> Scheme | None:
        return self._first([rule for rule in self._rules[None] if not rule.is_broad], names)

    def _first(self, rules: Sequence[_Rule], names: Sequence[str]) -> Scheme | None:
        found = [rule for rule in rules if rule.holds(names)]
        self._met.update(each for rule in found for each in (rule.pattern, rule.scheme))
        return found[0].scheme if found else None

    def _routed(self, scheme: Scheme) -> Scheme:
        return replace(scheme, activation=None) if self.options.route == "weight_only" else scheme
