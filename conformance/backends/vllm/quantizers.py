"""FP8 and INT8 quantizers."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels

_FP8, _FP8_MAX = torch.float8_e4m3fn, 448.0
_LEAST_GROUP_AMAX, _CACHE_BLOCK = 1e-10, 16
_QUANTIZER: dict[str, Any] = {"layouts": ["contiguous"], "requires": kernels.needs("static_scaled_fp8_quant")}
_E4M3: dict[str, Any] = {"format": ["e4m3fn"], **_QUANTIZER}


def _padded(x: Tensor, pad_rows_to: int | None) -> Tensor:
    return x.new_empty((max(len(x), pad_rows_to or 0), x.shape[1]), dtype=_FP8)


def _bound_on_device(x: Tensor, scale_ub: float | None) -> dict[str, Tensor | None]:
    return {"bound": None if scale_ub is None else x.new_tensor([scale_ub], dtype=torch.float32)}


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
        numerics=Numerics(min_scale=1 / (_FP8_MAX * 512)),
        prepare=_bound_on_device,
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
        numerics=Numerics(min_scale=_LEAST_GROUP_AMAX / _FP8_MAX),
        **_E4M3,
    )
    def fp8_per_group(self, x: Tensor, scale: Tensor | None, group_size: int) -> tuple[Tensor, Tensor]:
        q = torch.empty_like(x, dtype=_FP8)
        if scale is None:
            scale = x.new_empty((len(x), x.shape[1] // group_size), dtype=torch.float32)
            limits = (_LEAST_GROUP_AMAX, -_FP8_MAX, _FP8_MAX)
            kernels.per_token_group_fp8_quant(x, q, scale, group_size, *limits, False, False, False)
        else:
            kernels.static_scaled_fp8_quant(q, x, scale, [1, group_size])
        return q, scale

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

    @implements(
        "kv_cache_quant",
        format=["e4m3fn", "e5m2"],
        where="m > 0",
        layouts=["contiguous"],
        requires=kernels.needs("reshape_and_cache_flash", hardware="sm>=80"),
    )
    def reshape_and_cache(
        self, k: Tensor, v: Tensor, k_scale: Tensor, v_scale: Tensor, slot_mapping: Tensor, slots: int, format: str
    ) -> tuple[Tensor, ...]:
        caches = [k.new_zeros((slots // _CACHE_BLOCK, _CACHE_BLOCK, *k.shape[1:]), dtype=torch.uint8) for _ in "kv"]
        kernels.reshape_and_cache_flash(k, v, *caches, slot_mapping, f"fp8_{format[:4]}", k_scale, v_scale)
        return tuple(cache.flatten(0, 1).view(getattr(torch, f"float8_{format}")) for cache in caches)
