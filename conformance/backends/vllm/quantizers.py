"""FP8 and INT8 quantizers."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels

HALVES = ["float16", "bfloat16"]
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
LEAST_GROUP_AMAX, LEAST_POWER_SCALE, LEAST_TOKEN_SCALE = 1e-10, 1e-10, 1 / (FP8_MAX * 512)
_LIMITS = (LEAST_GROUP_AMAX, -FP8_MAX, FP8_MAX)
_QUANTIZER: dict[str, Any] = {"layouts": ["contiguous"], "requires": kernels.needs("static_scaled_fp8_quant")}
_E4M3: dict[str, Any] = {"format": ["e4m3fn"], **_QUANTIZER}
_GROUPS: dict[str, Any] = {
    "granularity": ["group"],
    "group_size": [32, 64, 128],
    "where": "m > 0 and k % group_size == 0",
    **_E4M3,
}
_PACKED: dict[str, Any] = _GROUPS | {"group_size": [128], "requires": kernels.needs("per_token_group_fp8_quant_packed")}
_ANY_SCALES, _POWERS = Numerics(min_scale=LEAST_GROUP_AMAX / FP8_MAX), Numerics(min_scale=LEAST_POWER_SCALE)


def _padded(x: Tensor, pad_rows_to: int | None) -> Tensor:
    return x.new_empty((max(len(x), pad_rows_to or 0), x.shape[1]), dtype=FP8)


def bound_on_device(x: Tensor, scale_ub: float | None) -> dict[str, Tensor | None]:
    return {"bound": None if scale_ub is None else x.new_tensor([scale_ub], dtype=torch.float32)}


def group_scales(x: Tensor, columns: int, layout: str | None) -> tuple[Tensor, Tensor]:
    """Memory for the scales of `x` in a `scale_layout`, and the view `[m,columns]` of it that kernels take."""
    m, dtype = len(x), torch.int32 if layout == "packed" else torch.float32
    stored = x.new_empty((columns, m + -m % 4) if layout else (m, columns), dtype=dtype)
    return stored, stored.T[:m] if layout else stored


def fp8_groups(
    x: Tensor, group_size: int, ue8m0: bool | None = None, layout: str | None = None
) -> tuple[Tensor, Tensor]:
    q, (stored, scale) = torch.empty_like(x, dtype=FP8), group_scales(x, x.shape[1] // group_size, layout)
    kernels.per_token_group_fp8_quant(x, q, scale, group_size, *_LIMITS, bool(ue8m0), bool(layout), bool(layout))
    return q, stored


def fp8_rows(x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Under one static scale, or else under a dynamic one for each row."""
    q = torch.empty_like(x, dtype=FP8)
    if scale is not None:
        kernels.static_scaled_fp8_quant(q, x, scale.view(1), None)
        return q, scale.view(1)
    scale = x.new_empty((len(x), 1), dtype=torch.float32)
    kernels.dynamic_per_token_scaled_fp8_quant(q, x, scale, None)
    return q, scale


def _dynamic_int8(x: Tensor, scheme: str) -> tuple[Tensor, ...]:
    q, scale = torch.empty_like(x, dtype=torch.int8), x.new_empty((len(x), 1), dtype=torch.float32)
    zero_point = torch.empty_like(scale, dtype=torch.int32) if scheme == "asymmetric" else None
    kernels.dynamic_scaled_int8_quant(q, x, scale, zero_point)
    return (q, scale) if zero_point is None else (q, scale, zero_point)


class QuantizerKernels(Backend):
    @implements("fp8_quant", granularity=["tensor"], **_E4M3)
    def fp8_per_tensor(self, x: Tensor, scale: Tensor | None, pad_rows_to: int | None) -> tuple[Tensor, Tensor]:
        q = _padded(x, pad_rows_to)
        if scale is None:
            scale = x.new_empty((1, 1), dtype=torch.float32)
            kernels.dynamic_scaled_fp8_quant(q, x, scale)
        else:
            kernels.static_scaled_fp8_quant(q, x, scale.view(1), None)
        return q, scale

    @implements(
        "fp8_quant",
        granularity=["token"],
        numerics=Numerics(min_scale=LEAST_TOKEN_SCALE),
        prepare=bound_on_device,
        **_E4M3,
    )
    def fp8_per_token(
        self, x: Tensor, scale: Tensor | None, pad_rows_to: int | None, bound: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q = _padded(x, pad_rows_to)
        if scale is None:
            scale = x.new_empty((len(q), 1), dtype=torch.float32)
            kernels.dynamic_per_token_scaled_fp8_quant(q, x, scale, bound)
        else:
            kernels.static_scaled_fp8_quant(q, x, scale[: len(x), 0], [1, -1])
        return q, scale

    @implements(
        "fp8_quant",
        granularity=["group"],
        group_size=[32, 64, 128],
        where="k % group_size == 0",
        numerics=_ANY_SCALES,
        **_E4M3,
    )
    def fp8_per_group(self, x: Tensor, scale: Tensor | None, group_size: int) -> tuple[Tensor, Tensor]:
        if scale is None:
            return fp8_groups(x, group_size)
        q = torch.empty_like(x, dtype=FP8)
        kernels.static_scaled_fp8_quant(q, x, scale, [1, group_size])
        return q, scale

    @implements("fp8_quant", ue8m0=[True], scale_layout=[None, "column"], numerics=_POWERS, **_GROUPS)
    @implements("fp8_quant", ue8m0=[None], scale_layout=["column"], numerics=_ANY_SCALES, **_GROUPS)
    def fp8_for_deep_gemm(
        self, x: Tensor, group_size: int, ue8m0: bool | None, scale_layout: str | None
    ) -> tuple[Tensor, Tensor]:
        return fp8_groups(x, group_size, ue8m0, scale_layout)

    @implements("fp8_quant", ue8m0=[True], scale_layout=["packed"], dtype=HALVES, numerics=_POWERS, **_PACKED)
    def fp8_packed(self, x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        q = torch.empty_like(x, dtype=FP8)
        stored, scale = group_scales(x, -(-x.shape[1] // (4 * group_size)), "packed")
        kernels.per_token_group_fp8_quant_packed(x, q, scale, group_size, *_LIMITS)
        return q, stored

    @implements("int8_quant", granularity=["token"], **_QUANTIZER)
    def int8_per_token(self, x: Tensor, scheme: str) -> tuple[Tensor, ...]:
        return _dynamic_int8(x, scheme)

    @implements("int8_quant", granularity=["tensor"], where="m > 0", **_QUANTIZER)
    def int8_per_tensor(
        self, x: Tensor, scheme: str, scale: Tensor | None, zero_point: Tensor | None
    ) -> tuple[Tensor, ...]:
        if scale is None:
            q, *parameters = _dynamic_int8(x.view(1, -1), scheme)
            return q.view(x.shape), *parameters
        q = torch.empty_like(x, dtype=torch.int8)
        kernels.static_scaled_int8_quant(q, x, scale, zero_point)
        return (q, scale) if zero_point is None else (q, scale, zero_point)
