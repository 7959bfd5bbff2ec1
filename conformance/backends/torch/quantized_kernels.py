"""torch's own kernels for 4-bit weights (tinygemm) and for grouped FP8 products."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.torch.layout import fields

_TINYGEMM: dict[str, Any] = {
    "group_size": [32, 64, 128, 256],
    "dtype": ["bfloat16"],
    "where": "m > 0 and n % 8 == 0 and k % 128 == 0 and k % group_size == 0",
    "layouts": ["contiguous"],
    "requires": "sm>=80",
}
_ROUNDINGS: dict[str, Any] = {"intermediates": "bfloat16", "bias_after_rounding": True}


def _scales_and_offsets(scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """float32 `[groups,n,2]`, where a weight is `(q - 8) * scale + offset`."""
    wide = scale.float()
    return torch.stack([wide, wide * (0 if zero_point is None else 8 - zero_point)], -1).transpose(0, 1).contiguous()


def _for_cpu(weight: Tensor, scale: Tensor, zero_point: Tensor | None) -> dict[str, Tensor]:
    return {
        "weight": torch.ops.aten._convert_weight_to_int4pack_for_cpu(fields(weight, 4).int().contiguous(), 1),
        "scale": _scales_and_offsets(scale, zero_point),
    }


def _for_cuda(weight: Tensor, scale: Tensor, zero_point: Tensor | None) -> dict[str, Tensor]:
    """It takes the first code from the high nibble."""
    return {
        "weight": torch._convert_weight_to_int4pack((weight << 4) | (weight >> 4), 8),
        "scale": _scales_and_offsets(scale, zero_point).bfloat16(),
    }


class CpuQuantizedKernels(Backend):
    @implements(
        "weight_matmul",
        format=["uint4b8", "uint4"],
        group_size=[32, 64, 128, 256],
        where="m > 0 and n % 16 == 0 and k % 32 == 0 and k % group_size == 0",
        prepare=_for_cpu,
    )
    def tinygemm(self, x: Tensor, weight: Tensor, scale: Tensor, group_size: int, bias: Tensor | None) -> Tensor:
        y = torch.ops.aten._weight_int4pack_mm_for_cpu(x.float().contiguous(), weight, group_size, scale)
        return (y if bias is None else y + bias).to(x.dtype)


class CudaQuantizedKernels(Backend):
    @implements("weight_matmul", format=["uint4b8"], numerics=Numerics(**_ROUNDINGS), prepare=_for_cuda, **_TINYGEMM)
    @implements(
        "weight_matmul",
        format=["uint4"],
        numerics=Numerics(offsets="bfloat16", **_ROUNDINGS),
        prepare=_for_cuda,
        **_TINYGEMM,
    )
    def tinygemm(self, x: Tensor, weight: Tensor, scale: Tensor, group_size: int, bias: Tensor | None) -> Tensor:
        y = torch._weight_int4pack_mm(x, weight, group_size, scale)
        return y if bias is None else y + bias

    @implements(
        "grouped_scaled_mm",
        format=["e4m3fn"],
        granularity=["tensor", "token"],
        out_dtype=["bfloat16"],
        where="m > 0 and n % 16 == 0 and k % 16 == 0 and experts < 1024",
        layouts=["contiguous"],
        numerics=Numerics(accumulator_bits=14, promote_every=128),
        requires="sm==90",
    )
    def fp8_grouped_mm(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, offsets: Tensor, align: int | None
    ) -> Tensor:
        rows, columns = a_scale[:, 0].expand(len(a)).contiguous(), b_scale[..., 0].expand(b.shape[:2]).contiguous()
        return torch._scaled_grouped_mm(a, b.mT, rows, columns, offsets, out_dtype=torch.bfloat16, use_fast_accum=False)
