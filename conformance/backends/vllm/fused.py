"""SiLU and RMSNorm, fused with a quantizer."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import implements_each
from conformance.backends.vllm import kernels
from conformance.backends.vllm.quantizers import (
    FP8,
    FP8_MAX,
    HALVES,
    LEAST_GROUP_AMAX,
    LEAST_TOKEN_SCALE,
    bound_on_device,
    group_scales,
)

_CODES = {"e4m3fn": FP8, "int8": torch.int8}
_LEAST_SCALES = {"e4m3fn": LEAST_TOKEN_SCALE, "int8": 2.0**-23}
_STATIC: dict[str, Any] = {
    "format": ["e4m3fn"],
    "granularity": ["tensor"],
    "numerics": Numerics(intermediates="input"),
    "layouts": ["contiguous"],
}
_GROUPS: dict[str, Any] = {"granularity": ["group"], "group_size": [64, 128]}
_IN_GROUPS = "m > 0 and k % group_size == 0"
# The SiLU kernels do not pad a column of scales.
_UNPADDED: list[dict[str, Any]] = [
    {"scale_layout": [None], "where": _IN_GROUPS},
    {"scale_layout": ["column"], "where": f"{_IN_GROUPS} and m % 4 == 0"},
]


def _dynamic(op: str, intermediates: str, **claims: Any) -> list[dict[str, Any]]:
    common = {"layouts": ["contiguous"], "requires": kernels.needs(op), "prepare": bound_on_device, **claims}
    return [
        {"format": [format], "numerics": Numerics(intermediates=intermediates, min_scale=least), **common}
        for format, least in _LEAST_SCALES.items()
    ]


def _bound_of_scale(x: Tensor, scale_ub: float | None) -> dict[str, Tensor | None]:
    """This kernel alone bounds the scale, and not amax."""
    return bound_on_device(x, scale_ub and scale_ub / FP8_MAX)


_SILU_BLOCKS = [
    {**each, **layout, "activation": ["silu"], "dtype": HALVES, "prepare": _bound_of_scale}
    for each in _dynamic("silu_and_mul_per_block_quant", "float32", **_GROUPS)
    for layout in _UNPADDED
]
_SILU_MASKED: dict[str, Any] = {
    "format": ["e4m3fn"],
    "granularity": ["group"],
    "group_size": [128],
    "activation": ["silu"],
    "dtype": ["bfloat16"],
    "layouts": ["contiguous"],
    "numerics": Numerics(intermediates="bfloat16", min_scale=LEAST_GROUP_AMAX / FP8_MAX),
    "requires": kernels.needs("persistent_masked_m_silu_mul_quant", hardware="sm>=89"),
}
_NORM_TOKENS = _dynamic("rms_norm_dynamic_per_token_quant", "input", granularity=["token"], where="m > 0")
_NORM_BLOCKS = _dynamic("rms_norm_per_block_quant", "input", scale_layout=[None, "column"], where=_IN_GROUPS, **_GROUPS)


def _half_as_wide(x: Tensor, format: str) -> Tensor:
    return x.new_empty((len(x), x.shape[1] // 2), dtype=_CODES[format])


class FusedKernels(Backend):
    @implements(
        "act_quant",
        activation=["silu"],
        dtype=HALVES,
        where="m > 0 and k % 8 == 0",
        requires=kernels.needs("silu_and_mul_quant"),
        **_STATIC,
    )
    def silu_static(self, x: Tensor, format: str, scale: Tensor) -> tuple[Tensor, Tensor]:
        q = _half_as_wide(x, format)
        kernels.silu_and_mul_quant(q, x, scale)
        return q, scale

    @implements_each("act_quant", _SILU_BLOCKS)
    def silu_per_block(
        self, x: Tensor, format: str, group_size: int, scale_layout: str | None, bound: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q = _half_as_wide(x, format)
        stored, scale = group_scales(x, q.shape[1] // group_size, scale_layout)
        kernels.silu_and_mul_per_block_quant(q, x, scale, group_size, bound, bool(scale_layout))
        return q, stored

    @implements_each("act_quant", [_SILU_MASKED | layout for layout in _UNPADDED])
    def silu_masked(
        self, x: Tensor, format: str, group_size: int, ue8m0: bool | None, scale_layout: str | None
    ) -> tuple[Tensor, Tensor]:
        """The kernel of DeepGEMM's masked experts, on one expert that has all rows."""
        q, counts = _half_as_wide(x, format), x.new_full((1,), len(x), dtype=torch.int32)
        columns = x.new_empty((1, q.shape[1] // group_size, len(x)), dtype=torch.float32)
        kernels.persistent_masked_m_silu_mul_quant(x[None], counts, q[None], columns.mT, bool(ue8m0))
        return q, columns[0] if scale_layout else columns[0].T.contiguous()

    @implements("rms_norm_quant", where="m > 0", requires=kernels.needs("rms_norm_static_fp8_quant"), **_STATIC)
    def norm_static(
        self, x: Tensor, weight: Tensor, eps: float, scale: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q = torch.empty_like(x, dtype=FP8)
        if residual is None:
            kernels.rms_norm_static_fp8_quant(q, x, weight, scale, eps)
        else:
            kernels.fused_add_rms_norm_static_fp8_quant(q, x, residual, weight, scale, eps)
        return q, scale

    @implements_each("rms_norm_quant", _NORM_TOKENS)
    def norm_per_token(
        self, x: Tensor, weight: Tensor, format: str, eps: float, residual: Tensor | None, bound: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q, scale = torch.empty_like(x, dtype=_CODES[format]), x.new_empty((len(x), 1), dtype=torch.float32)
        kernels.rms_norm_dynamic_per_token_quant(q, x, weight, scale, eps, bound, residual)
        return q, scale

    @implements_each("rms_norm_quant", _NORM_BLOCKS)
    def norm_per_block(
        self,
        x: Tensor,
        weight: Tensor,
        format: str,
        eps: float,
        residual: Tensor | None,
        group_size: int,
        scale_layout: str | None,
        bound: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        q = torch.empty_like(x, dtype=_CODES[format])
        stored, scale = group_scales(x, x.shape[1] // group_size, scale_layout)
        kernels.rms_norm_per_block_quant(q, x, weight, scale, eps, bound, residual, group_size, bool(scale_layout))
        return q, stored
