"""The reference run of a checkpoint, and its twins: runs that err at random, as far as a legal backend may."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conformance.formats import Array, FloatFormat, float_format
from conformance.models.architecture import Product, Routed, build_model
from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.quantize import dynamic_scale, quantize_dequantize, round_to
from conformance.references.checkpoint.schemes import Spec

_CACHE = Spec("e4m3fn", "tensor", static=True)
# Quantizing goes through this many values at a time, where rows are independent, so as to stay in the CPU's cache.
_CHUNK = 1 << 15


class Reference:
    """Quantizes in float64 and multiplies in float32. With `noise` it is a twin.

    Args:
        known: Dequantized weights that other runs of the same plan may share.
    """

    device = torch.device("cpu")

    def __init__(
        self, plan: Plan, noise: Noise | None = None, seed: int = 0, known: dict[str, Tensor] | None = None
    ) -> None:
        self.plan, self.noise, self._known = plan, noise, {} if known is None else known
        self._rng, self._generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        self._ties = 1 if seed % 2 else -1
        self.kv_scales = plan.checkpoint.kv_scales()

    def model(self) -> Any:
        model = build_model(self)
        # Around kernels the residual stream is the harness's own, in float32.
        kinds = ("Norm", "Experts", "Conv1D", *["Layer"] * bool(self.noise and self.noise.chooses_scales))
        for module in model.modules() if self.noise else ():
            if isinstance(module, nn.Linear | Routed) or type(module).__name__.endswith(kinds):
                module.register_forward_hook(self._disturb)
        return model

    def _disturb(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        """An error of up to two units: in 16 bits, more than one rounding lies between two modules.

        All sequences of a batch get the same, since a real backend errs alike on a prefix that they share.
        """
        if self.noise is None or not isinstance(output, Tensor):
            return None
        return output * self._uniform(output[:1] if output.dim() == 3 else output, 2 * self.noise.unit).add_(1)

    def _uniform(self, like: Tensor, reach: float) -> Tensor:
        return torch.empty_like(like).uniform_(-reach, reach, generator=self._generator)

    def _stretch(self, spec: Spec, *, same_values: bool = False) -> float:
        """Where the scale is the backend's choice, a twin's is a little larger, which rounds every value anew.

        Where it is not, and the backend takes it from the `same_values`, only the ties go another way.
        """
        if self.noise is None or spec.family not in ("fp8", "int8") or (spec.static and not self.noise.engine):
            return 1.0
        if same_values and not self.noise.chooses_scales:
            return 1 + self._ties * 2.0**-22
        step = 2 * spec.element.unit if isinstance(spec.element, FloatFormat) else 1 / 32
        return 1 + step * self._rng.uniform(0.25, 0.75)

    def weight(self, layer: Layer) -> Tensor:
        spec, on_load = self.plan.scheme(layer).weight, self.plan.on_load(layer)
        as_stored = self.noise is not None and {*self.noise.dtypes} <= {layer.dtype, "float32"}
        stretch = self._stretch(spec, same_values=as_stored) if spec and on_load else 1.0
        fuses = self.noise and self.noise.engine and not on_load and self.plan.may_requantize(layer)
        shared = stretch == 1 and not fuses
        if shared and layer.name in self._known:
            return self._known[layer.name]
        values = layer.read().dequantized()
        if spec and fuses:
            values = round_to(values, spec, self.plan.greatest_fused(layer, "scale"))
        weight = quantized(values, spec, stretch=stretch) if spec and on_load else torch.from_numpy(values).float()
        return self._known.setdefault(layer.name, weight) if shared else weight

    def product(self, layer: Layer) -> Product:
        scheme, weight = self.plan.scheme(layer), self.weight(layer)
        static = layer.read() if scheme.activation and scheme.activation.static else None
        scale, zero = (static.input_scale, static.input_zero) if static else (None, 0)
        if static and self.noise and self.noise.engine and scheme.activation and scheme.activation.family != "nvfp4":
            scale = self.plan.greatest_fused(layer, "input_scale")
        return partial(self._multiply, weight, scheme.activation, scale, zero)

    def _multiply(self, weight: Tensor, spec: Spec | None, scale: float | None, zero: int, x: Tensor) -> Tensor:
        noise = self.noise
        if spec is not None:
            floor = (
                noise.min_scale
                if noise and spec.family in ("fp8", "int8") and spec.symmetric and not spec.static
                else 0
            )
            stretch = self._stretch(spec, same_values=spec.granularity != "tensor")  # whose tokens differ by call
            x = quantized(x.numpy(), spec, scale, zero, stretch, floor)
        elif noise and noise.activation_block:
            element = "e4m3fn" if noise.activations_in_fp8 else "int8"
            x = quantized(x.numpy(), Spec(element, "group", min(noise.activation_block, x.shape[1])))
        elif noise and noise.operands:
            x = torch.from_numpy(float_format(noise.operands).round(x.numpy(), saturate=True)).float()
        y = x @ weight.T
        if noise and noise.accumulator_bits < 24:
            # Each product loses up to one last place of the running sum, and the sum itself does once in 32 products.
            length, place = min(noise.promote_every or math.inf, x.shape[1]), 2.0 ** (1 - noise.accumulator_bits)
            size = y.square().mean(1, keepdim=True).sqrt()
            y = y * max(1 - length / 32 * place, 0) + size * self._uniform(y, math.sqrt(length) * place)
        return y

    def mixture(self, experts: Sequence[Sequence[Layer]]) -> None:
        return None

    def cached(self, owner: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (
            _through_cache(side, scale, self._stretch(_CACHE))
            for side, scale in zip((k, v), self.kv_scales.get(owner, (1.0, 1.0)), strict=True)
        )
        return k, v


def _through_cache(x: Tensor, scale: Any, stretch: float) -> Tensor:
    """`x[T,H,D]`, under one scale or one for each head."""
    parts = zip(x.chunk(np.size(scale), 1), np.reshape(scale, -1).tolist(), strict=True)
    stored = [quantized(each.flatten(1).numpy(), _CACHE, own, 0, stretch) for each, own in parts]
    return torch.cat(stored, 1).view(x.shape)


def quantized(
    x: Array, spec: Spec, scale: float | None = None, zero: int = 0, stretch: float = 1.0, floor: float = 0.0
) -> Tensor:
    """`quantize_dequantize` in float32, with a `floor` on dynamic scales."""
    if spec.granularity == "tensor" and scale is None and spec.symmetric:
        scale = max(float(np.abs(x).max()) / spec.element.max, floor)
    rows = (
        len(x)
        if spec.granularity == "block" or (spec.granularity == "tensor" and scale is None)
        else _CHUNK // x.shape[1] + 1
    )
    result = np.empty(x.shape, np.float32)
    for start in range(0, len(x), rows):
        part = x[start : start + rows].astype(np.float64)
        if floor and scale is None:
            result[start : start + rows] = round_to(part, spec, np.maximum(dynamic_scale(part, spec) * stretch, floor))
        else:
            result[start : start + rows] = quantize_dequantize(part, spec, scale, zero, stretch)
    return torch.from_numpy(result)


def models(plan: Plan, noise: Noise, twins: int) -> Iterator[Any]:
    """The reference's model, and then each twin's."""
    known: dict[str, Tensor] = {}
    yield Reference(plan, known=known).model()
    for seed in range(twins):
        yield Reference(plan, noise, seed, known).model()


@torch.no_grad()
def save_logits(
    host: object, folder: Path, plan: Plan, noise: Noise, twins: int, texts: list[list[int]], count: int
) -> None:
    """Write `logits[run, position, token]` for the last `count` tokens of each text, given those before them."""
    runs = [
        torch.cat([model(torch.tensor([text[:-1]]), use_cache=False).logits[0, -count:] for text in texts])
        for model in models(plan, noise, twins)
    ]
    np.save(folder / "logits.npy", torch.stack(runs).numpy())
