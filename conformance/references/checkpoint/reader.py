"""Open a checkpoint: its config, its layers and its KV-cache scales."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from conformance.errors import InputError
from conformance.formats import FLOAT_DTYPES, load
from conformance.references.checkpoint.configs import Config
from conformance.references.checkpoint.holdings import FLOATS, Holding, holdings, matrices
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.layouts import layer_of
from conformance.references.checkpoint.schemes import Scheme, Spec
from conformance.references.checkpoint.settings import read_settings
from conformance.references.checkpoint.tensors import Tensor, folder_tensors, gguf_contents

# Layers that quantizing on load leaves in 16 bits: the head, and routers and rotations, which are no linear layers.
_USUALLY_KEPT = re.compile(
    r"(^|\.)(lm_head|embed_out|output|head|eh_proj|gate|router|shared_expert_gate|ffn_gate_inp\w*)$|_proj\.\w+_(in|out)put$"
)
# Layers of a decoder that engines take to be quantized unless the config names them.
_ALWAYS_QUANTIZED = re.compile(r"\.(self_attn\.(q|k|v|o|qkv)_proj|(gate|up|down|gate_up)_proj|w[123])$")
# The blocks of the language model, and not those of a vision tower or a draft model.
DECODER = re.compile(r"(?:(?:model|language_model|text_model|thinker|llm)\.)*(?:layers|blk)\.(\d+)\.")
ATTENTION_SCALE = re.compile(
    r"(?P<owner>.+?)\.(?:(?:attn\.|[qkv]_proj\.)?(?P<kind>k|v|kv|q|prob)_scale|(?P<source>k|v|qkv)_proj\.output_scale)"
)
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's headers.

    Attributes:
        path: Its folder, or its GGUF file.
        settings: Its `config.json`, or its GGUF metadata.
    """

    path: Path
    settings: Mapping[str, Any]
    config: Config
    tensors: Mapping[str, Tensor]

    @property
    def method(self) -> str:
        return self.config.method

    @cached_property
    def dtype(self) -> str:
        """The floating-point type that the model is meant to run in."""
        stated = str(self.settings.get("dtype") or self.settings.get("torch_dtype"))
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.size
        usual = "float16" if self.method == "gguf" else max(FLOAT_DTYPES, key=lambda dtype: sizes[dtype])
        return stated if stated in FLOAT_DTYPES else usual

    @cached_property
    def holdings(self) -> dict[str, Holding]:
        return holdings(self.tensors)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """The linear layers and quantized embeddings, in the order of their names' numbers."""
        found = (self._layer(each) for held in self.holdings.values() if held.is_matrix for each in matrices(held))
        return {layer.name: layer for layer in sorted(found, key=lambda layer: _natural_order(layer.name))}

    def _layer(self, held: Holding) -> Layer:
        name, qtype = held.stack or held.name, held.tensors["weight"].qtype
        scheme = Scheme(Spec(qtype)) if qtype else self._scheme(name)
        if not held.is_quantized and "scale" not in held.tensors and not self._must_be_quantized(held):
            scheme = Scheme()
        if self.settings.get("model_type") == "gpt2" and name.endswith(("c_attn", "c_proj", "c_fc")):
            held = replace(held, transposed=not held.is_quantized)
        return layer_of(held, scheme, self.config)

    def _scheme(self, name: str) -> Scheme:
        """A multimodal model's config may name a layer as transformers holds it, or as the files do."""
        others = [prefix + unwrapped(name) for prefix in ("model.", "model.language_model.", "language_model.model.")]
        spellings = [name, *others * ("language_model" in name or "text_config" in self.settings)]
        spellings += [f"model.{name}", name.removeprefix("model.")] * ("text_config" in self.settings)
        if any(map(self.config.ignores, spellings)):
            return Scheme()
        return next((scheme for scheme in map(self.config.scheme, spellings) if scheme.weight), Scheme())

    def _must_be_quantized(self, held: Holding) -> bool:
        """Tools leave other layers in 16 bits without saying so, and engines know which from the architecture."""
        block, depth = DECODER.match(held.name), self.settings.get("num_hidden_layers")
        if not block or held.stack or self.method in ("gptq", "mlx") or not _ALWAYS_QUANTIZED.search(held.name):
            return False
        # These tools skip every layer whose name merely contains an entry of their list.
        by_part = self.method in ("awq", "modelopt") and any(part in held.name for part in self.config.ignored)
        return not by_part and not (isinstance(depth, int) and int(block[1]) >= depth)

    @cached_property
    def attention_scales(self) -> dict[str, dict[str, Tensor]]:
        """For each attention module that has any, the tensors of its scales: of `k`, `v`, `q` and `prob`."""
        found: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            if match := ATTENTION_SCALE.fullmatch(name):
                stated = match["kind"] or match["source"]
                for side in "kv" if stated.endswith("kv") else [stated]:
                    if match["kind"] == side or side not in found[match["owner"]]:
                        found[match["owner"]][side] = tensor
        return dict(found)

    @cached_property
    def kv_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Those of `k` and `v` alone."""
        scales = self.attention_scales.items()
        found = {owner: {side: held[side] for side in "kv" if side in held} for owner, held in scales}
        return {owner: held for owner, held in found.items() if held}

    def kv_scales(self) -> dict[str, tuple[Any, Any]]:
        """Each attention module's k and v scale: a float, or an array with one for each head. One may serve both."""
        scales = {}
        for owner, held in self.kv_tensors.items():
            k, v = (scale_values(held.get(side) or next(iter(held.values()))) for side in "kv")
            scales[owner] = k, v
        return scales

    @cached_property
    def attention_modules(self) -> list[str]:
        keys = ("k_proj", "qkv_proj", "c_attn", "query_key_value", "kv_a_proj_with_mqa", "attn_k", "attn_qkv")
        owners = [owner for owner, _, leaf in (name.rpartition(".") for name in self.layers) if leaf in keys]
        return [owner for owner in owners if DECODER.match(f"{owner}.")] or owners

    def others(self) -> Iterator[Tensor]:
        """The tensors that are no layer's weights or scales: embeddings, norms, biases and unknown ones."""
        held = {tensor.name for each in self.holdings.values() if each.is_matrix for tensor in each.tensors.values()}
        return (each for name, each in self.tensors.items() if name not in held and not ATTENTION_SCALE.fullmatch(name))


def unwrapped(name: str) -> str:
    """Without the modules that only hold the language model."""
    return re.sub(r"^(?:(?:model|language_model)\.)+", "", name)


def is_quantized_on_load(layer: Layer) -> bool:
    """Whether `quantization` applies to a 16-bit layer. The head and the routers stay as they are."""
    return layer.scheme.weight is None and not _USUALLY_KEPT.search(layer.name)


def scale_values(tensor: Tensor) -> Any:
    values = load(tensor.read().reshape(-1))
    return float(values[0]) if values.size == 1 else values


def _natural_order(name: str) -> list[str]:
    return [part.zfill(8) if part.isdigit() else part for part in name.split(".")]


def open_checkpoint(path: Path) -> Checkpoint:
    """Read the headers of a folder or a GGUF file. Raises `InputError` if one is cut off or unknown."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder")
    if path.is_file():
        if path.suffix.lower() not in (".gguf", ".safetensors", ".json"):
            raise InputError(f"{path}: a checkpoint is a folder of safetensors files, or a GGUF file")
        return _open_gguf(path) if path.suffix.lower() == ".gguf" else open_checkpoint(path.parent)
    if not any(path.glob("*.safetensors")) and (files := sorted(path.glob("*.gguf"))):
        if len({_SPLIT.sub("", file.name) for file in files}) > 1:
            raise InputError(f"{path}: name one of its GGUF files: {', '.join(file.name for file in files)}")
        return _open_gguf(files[0])
    tensors = folder_tensors(path)
    try:
        return Checkpoint(path, *read_settings(path), tensors)
    except InputError as error:
        packed = next((tensor for tensor in tensors.values() if tensor.dtype not in FLOATS), None)
        raise InputError(str(error) + (f" (needed to read {packed.name})" if packed else "")) from None


def gguf_parts(name: str) -> list[str]:
    """The names of all the files of a split GGUF file, from that of any one; or else the one name."""
    split = _SPLIT.search(name)
    numbers = range(1, int(split[1]) + 1) if split else ()
    return [_SPLIT.sub(rf"-{number:05}-of-\1.gguf", name) for number in numbers] or [name]


def _open_gguf(file: Path) -> Checkpoint:
    files = [file.with_name(name) for name in gguf_parts(file.name)]
    for missing in (part for part in files if not part.is_file()):
        raise InputError(f"{missing}: this shard is missing")
    contents = [gguf_contents(part) for part in files]
    tensors = {tensor.name: tensor for _, held in contents for tensor in held}
    return Checkpoint(files[0], contents[0][0], Config("gguf"), tensors)
