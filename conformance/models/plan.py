"""How a case wants a checkpoint to be run."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from conformance.errors import InputError
from conformance.formats import load
from conformance.op import Arguments
from conformance.references.checkpoint.configs import fused_name
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.reader import Checkpoint, is_quantized_on_load, open_checkpoint
from conformance.references.checkpoint.schemes import ON_LOAD, Scheme


def check_quantization(path: object, method: str, asked: str | None) -> None:
    if method == "none" and asked not in (None, *ON_LOAD):
        raise InputError(f"{path}: a 16-bit model can be quantized on load to {', '.join(ON_LOAD)}")
    if method != "none" and asked not in (None, method):
        raise InputError(f"{path}: it is quantized as {method}, not as {asked}")


@dataclass(frozen=True)
class Plan:
    """A checkpoint and the settings to run it with.

    Attributes:
        weight_only: The layers whose activations stay in 16 bits, though `route` does not ask for it.
    """

    path: Path
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    route: str | None = None
    weight_only: tuple[str, ...] = ()

    @classmethod
    def of(cls, arguments: Arguments) -> "Plan":
        return cls(Path(arguments["path"]), arguments["quantization"], arguments["kv_cache_dtype"], arguments["route"])

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self.path)
        check_quantization(self.path, checkpoint.method, self.quantization)
        if self.kv_cache_dtype and (cache := checkpoint.config.cache) and cache.family != "fp8":
            raise InputError(f"{self.path}: its KV scales are for a cache in {cache.format}, not in FP8")
        return checkpoint

    @property
    def experts(self) -> int:
        """How many routed experts a layer has."""
        keys = ("num_experts", "num_local_experts", "n_routed_experts", "expert_count")
        counts = (value for key, value in self.checkpoint.settings.items() if key.rpartition(".")[2] in keys)
        return next((count for count in counts if isinstance(count, int)), 0)

    @property
    def quantized_attention(self) -> list[str]:
        """The attention modules whose cache is in FP8: on request, or because their queries are too."""
        config = self.checkpoint.config
        is_all_fp8 = config.queries and config.cache is not None and config.cache.family == "fp8"
        return self.checkpoint.attention_modules if self.kv_cache_dtype or is_all_fp8 else []

    def on_load(self, layer: Layer) -> bool:
        """Whether the layer is quantized as it is loaded."""
        if not self.quantization or self.checkpoint.method != "none" or not is_quantized_on_load(layer):
            return False
        return not self.quantization.startswith("mx") or layer.shape[1] % 32 == 0

    def scheme(self, layer: Layer) -> Scheme:
        scheme = ON_LOAD[str(self.quantization)] if self.on_load(layer) else layer.scheme
        return (
            replace(scheme, activation=None)
            if self.route == "weight_only" or layer.name in self.weight_only
            else scheme
        )

    def fused_with(self, layer: Layer) -> list[Layer]:
        """The layer, and those that an engine may fuse with it."""
        return self._fused[fused_name(layer.name)]

    def may_requantize(self, layer: Layer) -> bool:
        """Whether an engine may round the layer anew, to bring all its fused shards under one scale."""
        spec = layer.scheme.weight
        plain = spec is not None and spec.granularity == "tensor" and spec.symmetric and spec.family in ("fp8", "int8")
        return plain and len(self.fused_with(layer)) > 1

    def greatest_fused(self, layer: Layer, role: str) -> float:
        """The greatest scale of those layers: an engine may put all of them under it."""
        held = (other.tensors[role] for other in self.fused_with(layer) if role in other.tensors)
        return max(float(load(tensor.read().reshape(-1)).max()) for tensor in held)

    @cached_property
    def _fused(self) -> dict[str, list[Layer]]:
        fused: dict[str, list[Layer]] = {}
        for layer in self.checkpoint.layers.values():
            fused.setdefault(fused_name(layer.name), []).append(layer)
        return fused

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.path, self.quantization, self.kv_cache_dtype, self.route, self.weight_only)
