"""The steps around a product in a served model: gated activations, RMSNorm, and the quantizers after them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from conformance.backends.torch.fused import quantized
from conformance.backends.torch.layout import dequantized, per_tile, tiles, untiled
from conformance.backends.torch.scale_layouts import power_above, to_layout
from conformance.backends.torch.weights import decoded
from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.steps import F32, GRIDS, TINY, Binary, Clamp, Stage, Step, clamp_to, staged


def halves(both: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)


@dataclass(frozen=True)
class Gate:
    split: Callable[[Tensor, bool], tuple[Tensor, ...]] = halves
    clamp_gate: Clamp = torch.clamp_max
    clamp_up: Clamp = clamp_to
    sigmoid: Step = torch.sigmoid
    alpha: float = 1.702
    up_offset: float = 1.0
    named: Callable[[str], str] = str

    def __call__(self, both: Tensor, activation: str, limit: float | None, keep: Step) -> Tensor:
        activation = self.named(activation)
        gate, up = self.split(both, activation == "swiglu_oai")
        if limit:
            gate, up = self.clamp_gate(gate, limit), self.clamp_up(up, limit)
        if activation == "swiglu_oai":
            return keep(keep(gate * keep(self.sigmoid(keep(self.alpha * gate)))) * keep(up + self.up_offset))
        if activation == "silu":
            return keep(keep(gate * self.sigmoid(gate)) * up)
        return keep(keep(gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")) * up)


@dataclass(frozen=True)
class Quantizer:
    """The steps are those of FP8 and int8. `stage` is the type of the scale and of the quotient."""

    magnitude: Step = torch.abs
    scale: Step = lambda scale: scale.clamp_min(TINY)
    power: Step = power_above
    divide: Binary = torch.div
    rounding: Step = torch.round
    stage: Stage = F32
    rule: Callable[[str | None], str | None] = lambda rule: rule

    def __call__(
        self,
        x: Tensor,
        own: torch.dtype,
        format: str,
        granularity: str,
        group_size: int | None,
        given: Tensor | None,
        options: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        if format not in ("int8", "e4m3fn", "e4m3fnuz"):
            return quantized(x, format, granularity, scale_rule=self.rule(options["scale_rule"]), global_scale=given)
        keep, most = staged(self.stage, own), 127.0 if format == "int8" else GRIDS[format].greatest
        scale = given
        if scale is None:
            amax = (
                tiles(self.magnitude(x), granularity, group_size)
                .amax((1, 3))
                .clamp_max(options.get("scale_ub") or torch.inf)
            )
            scale = self.power(self.scale(amax / most)) if options["ue8m0"] else self.scale(keep(amax / most))
        quotient = keep(untiled(self.divide(tiles(x, granularity, group_size), per_tile(scale)), x.shape))
        if format == "int8":
            return self.rounding(quotient.clamp(-128, 127)).to(torch.int8), scale.clone()
        return GRIDS[format].snap(clamp_to(quotient, most), self.rounding).to(
            getattr(torch, f"float8_{format}")
        ), scale.clone()

    def there_and_back(self, x: Tensor, own: torch.dtype, given: Tensor | None, options: dict[str, Any]) -> Tensor:
        """For the activations of `moe`."""
        if not (name := options["a_format"]):
            return x
        granularity = options["granularity"].replace("block", "group")
        q, scale = self(x, own, name, granularity, 128, given, options)
        return (
            decoded(q, scale, name, global_scale=given)
            if q.dtype == torch.uint8
            else dequantized(q, scale, granularity, 128)
        )


@dataclass(frozen=True)
class _Fused(Block):
    stage: Stage = F32
    quantizer: Quantizer = field(default_factory=Quantizer)
    lay_out: Callable[[Tensor, str | None], Tensor] = to_layout

    def stored(self, x: Tensor, own: torch.dtype, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        given = options["global_scale"] if options["scale"] is None else options["scale"]
        q, scale = self.quantizer(
            x, own, options["format"], options["granularity"], options["group_size"], given, options
        )
        return q, self.lay_out(scale, options["scale_layout"])


@dataclass(frozen=True)
class ActQuant(_Fused):
    gate: Gate = field(default_factory=Gate)

    def __call__(self, x: Tensor, activation: str, limit: float | None, **options: Any) -> tuple[Tensor, Tensor]:
        return self.stored(self.gate(x.float(), activation, limit, staged(self.stage, x.dtype)), x.dtype, options)


@dataclass(frozen=True)
class NormQuant(_Fused):
    """`seen` picks what is normalized, of x and of its sum with the residual."""

    seen: Binary = lambda x, total: total
    update: Binary = torch.Tensor.copy_
    mean_square: Step = lambda h: h.square().mean(1, keepdim=True)
    factor: Callable[[Tensor, float], Tensor] = lambda mean, eps: (mean + eps).rsqrt()

    def __call__(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        keep, h = staged(self.stage, x.dtype), x.float()
        if residual is not None:
            total = h + residual
            self.update(residual, total)
            h = self.seen(h, keep(total))
        return self.stored(keep(keep(h * self.factor(self.mean_square(h), eps)) * weight), x.dtype, options)
