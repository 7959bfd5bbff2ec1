"""Scales that are powers of two, or are stored in another order; and the ops that take or give them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import implements
from conformance.backends.torch.fp8 import Fp8Ops, encoded
from conformance.backends.torch.mx import MxOps, nvfp4_values
from conformance.backends.torch.scaled_mm import FP8, ScaledMmOps


def power_above(scale: Tensor) -> Tensor:
    return ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def to_layout(scale: Tensor, layout: str | None) -> Tensor:
    rows, columns = scale.shape
    if layout == "swizzled":
        padded = F.pad(scale.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
        tiled = padded.view(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
        return tiled.transpose(1, 3).reshape(padded.shape).view(scale.dtype)
    if layout == "packed":
        exponents = (scale.view(torch.int32) >> 23).byte()
        scale = F.pad(exponents, (0, -columns % 4)).flatten().view(torch.int32).view(rows, -(-columns // 4))
    return F.pad(scale.T, (0, -rows % 4)).contiguous() if layout else scale


def from_layout(stored: Tensor, layout: str | None, rows: int, columns: int) -> Tensor:
    if layout == "swizzled":
        tiled = stored.reshape(len(stored) // 128, stored.shape[1] // 4, 32, 4, 4)
        return tiled.transpose(1, 3).reshape(stored.shape)[:rows, :columns]
    if layout == "packed":
        exponents = stored.T.flatten().view(torch.uint8).view(stored.shape[1], 4 * len(stored))
        return (exponents[:rows, :columns].int() << 23).view(torch.float32)
    return stored.T[:rows] if layout else stored


def _mx_scale(packed: Tensor, scale: Tensor, format: str, layout: str | None) -> Tensor:
    return from_layout(scale, layout, len(packed), packed.shape[1] // (4 * int(format[4])))


def _nvfp4(packed: Tensor, scale: Tensor, global_scale: Tensor, layout: str | None) -> Tensor:
    return nvfp4_values(packed, from_layout(scale, layout, len(packed), packed.shape[1] // 8), global_scale)


class LayoutOps(Fp8Ops, ScaledMmOps, MxOps):
    @implements("fp8_quant")
    def fp8_quant(
        self,
        x: Tensor,
        format: str,
        granularity: str,
        scale: Tensor | None,
        group_size: int | None,
        scale_ub: float | None,
        pad_rows_to: int | None,
        ue8m0: bool | None = None,
        scale_layout: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        q, scale = super().fp8_quant(x, format, granularity, scale, group_size, scale_ub, pad_rows_to)
        if ue8m0:
            q, scale = super().fp8_quant(x, format, granularity, power_above(scale), group_size, None, pad_rows_to)
        return q, to_layout(scale, scale_layout)

    @implements("scaled_mm", granularity=["block"])
    @implements("scaled_mm", format=FP8)
    def scaled_mm(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        granularity: str,
        out_dtype: torch.dtype,
        bias: Tensor | None,
        ue8m0: bool | None = None,
        scale_layout: str | None = None,
        out_format: str | None = None,
        out_scale: Tensor | None = None,
    ) -> Tensor:
        a_scale = from_layout(a_scale, scale_layout, len(a), b_scale.shape[1])
        y = super().scaled_mm(a, b, a_scale, b_scale, granularity, torch.float32 if out_format else out_dtype, bias)
        return encoded(y / out_scale, out_format) if out_format and out_scale is not None else y

    @implements("mx_quant")
    def mx_quant(
        self, x: Tensor, format: str, scale_rule: str, scale_layout: str | None = None
    ) -> tuple[Tensor, Tensor]:
        packed, scale = super().mx_quant(x, format, scale_rule)
        return packed, to_layout(scale, scale_layout)

    @implements("mx_dequant")
    def mx_dequant(
        self, packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype, scale_layout: str | None = None
    ) -> Tensor:
        return super().mx_dequant(packed, _mx_scale(packed, scale, format, scale_layout), format, out_dtype)

    @implements("mx_matmul")
    def mx_matmul(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        a_format: str,
        b_format: str,
        out_dtype: torch.dtype,
        scale_layout: str | None = None,
    ) -> Tensor:
        a_scale, b_scale = _mx_scale(a, a_scale, a_format, scale_layout), _mx_scale(b, b_scale, b_format, scale_layout)
        return super().mx_matmul(a, a_scale, b, b_scale, a_format, b_format, out_dtype)

    @implements("nvfp4_quant")
    def nvfp4_quant(self, x: Tensor, global_scale: Tensor, scale_layout: str | None = None) -> tuple[Tensor, Tensor]:
        packed, scale = super().nvfp4_quant(x, global_scale)
        return packed, to_layout(scale, scale_layout)

    @implements("nvfp4_dequant")
    def nvfp4_dequant(
        self,
        packed: Tensor,
        scale: Tensor,
        global_scale: Tensor,
        out_dtype: torch.dtype,
        scale_layout: str | None = None,
    ) -> Tensor:
        return _nvfp4(packed, scale, global_scale, scale_layout).to(out_dtype)

    @implements("nvfp4_matmul")
    def nvfp4_matmul(
        self,
        a: Tensor,
        a_scale: Tensor,
        a_global_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_global_scale: Tensor,
        out_dtype: torch.dtype,
        bias: Tensor | None,
        scale_layout: str | None,
    ) -> Tensor:
        y = _nvfp4(a, a_scale, a_global_scale, scale_layout) @ _nvfp4(b, b_scale, b_global_scale, scale_layout).T
        return (y if bias is None else y + bias).to(out_dtype)
