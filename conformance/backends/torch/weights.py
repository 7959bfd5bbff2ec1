"""Weights in any block format: their decoder, and the weight-only product."""

import re
from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.layout import dequantized, fields, unpack
from conformance.backends.torch.mx import mx_values, nvfp4_values

_NF4 = (
    -1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.079580300, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0,
)  # fmt: skip
_INTEGERS = re.compile(r"(?:uint|affine)(?P<bits>\d)(?:b(?P<bias>\d+))?")


def decoded(
    weight: Tensor,
    scale: Tensor,
    format: str,
    group_size: int | None = None,
    zero_point: Tensor | None = None,
    offset: Tensor | None = None,
    global_scale: Tensor | None = None,
    granularity: str = "channel",
) -> Tensor:
    """float32 `[n,k]`. `granularity` is that of weights in FP8 or int8."""
    if weight.dtype != torch.uint8:
        return dequantized(weight, scale, granularity, 128)
    if global_scale is not None:
        return nvfp4_values(weight, scale, global_scale)
    if format.startswith("mx"):
        return mx_values(weight, scale, format)
    if found := _INTEGERS.fullmatch(format):
        codes = unpack(weight, int(found["bits"])).float() - int(found["bias"] or 0)
    else:
        codes = scale.new_tensor(_NF4)[fields((weight << 4) | (weight >> 4), 4).int()]

    def spread(part: Tensor) -> Tensor:
        return part.float().repeat_interleave(group_size, 1)[:, : codes.shape[1]] if group_size else part.float()

    values = (codes if zero_point is None else codes - spread(zero_point)) * spread(scale)
    return values if offset is None else values + spread(offset)


class WeightOps(Backend):
    @implements("weight_dequant")
    def weight_dequant(self, out_dtype: torch.dtype, **weights: Any) -> Tensor:
        return decoded(**weights).to(out_dtype)

    @implements("weight_matmul")
    def weight_matmul(self, x: Tensor, bias: Tensor | None, **weights: Any) -> Tensor:
        y = x.float() @ decoded(**weights).T
        return (y if bias is None else y + bias).to(x.dtype)
