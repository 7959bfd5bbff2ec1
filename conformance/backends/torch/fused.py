"""Activations and RMSNorm, and the quantizers that follow them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.layout import LEAST_SCALE, per_tile, tiles, untiled
from conformance.backends.torch.mx import mx_packed, nvfp4_packed
from conformance.backends.torch.scale_layouts import power_above, to_layout


def gated(both: Tensor, activation: str, limit: float | None) -> Tensor:
    gate, up = (both[:, ::2], both[:, 1::2]) if activation == "swiglu_oai" else both.chunk(2, dim=1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def quantized(
    x: Tensor,
    format: str,
    granularity: str,
    group_size: int | None = None,
    scale_rule: str | None = None,
    ue8m0: bool | None = None,
    scale_ub: float | None = None,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The codes and the scales of float32 `x`."""
    if global_scale is not None:
        return nvfp4_packed(x, global_scale)
    if scale_rule:
        return mx_packed(x, format, scale_rule)
    dtype = torch.int8 if format == "int8" else getattr(torch, f"float8_{format}")
    tiled, ends = tiles(x, granularity, group_size), (torch.iinfo if format == "int8" else torch.finfo)(dtype)
    if scale is None:
        scale = (tiled.abs().amax(dim=(1, 3)).clamp(max=scale_ub or torch.inf) / ends.max).clamp(min=LEAST_SCALE)
        scale = power_above(scale) if ue8m0 else scale
    quotient = untiled(tiled / per_tile(scale), x.shape).clamp(ends.min, ends.max)
    return (quotient.round() if format == "int8" else quotient).to(dtype), scale


def _stored(x: Tensor, scale_layout: str | None, **quantizer: Any) -> tuple[Tensor, Tensor]:
    q, scale = quantized(x, **quantizer)
    return q, to_layout(scale, scale_layout)


class FusedOps(Backend):
    @implements("act_quant")
    def act_quant(self, x: Tensor, activation: str, limit: float | None, **quantizer: Any) -> tuple[Tensor, Tensor]:
        return _stored(gated(x.float(), activation, limit), **quantizer)

    @implements("rms_norm_quant")
    def rms_norm_quant(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, **quantizer: Any
    ) -> tuple[Tensor, Tensor]:
        h = x.float()
        if residual is not None:
            residual.copy_(h := h + residual)
        return _stored(F.rms_norm(h, weight.shape, weight.float(), eps), **quantizer)
