"""Reported bugs of MX and NVFP4 kernels."""

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import AWAY, FLUSH
from conformance.selfcheck.catalogue.kit import Shelf, s, says
from conformance.selfcheck.catalogue.reported.base import right
from conformance.selfcheck.kernels.mx import MxDequant, MxQuant, power_of_two

_SCALED_DOT = ["mxfp4", "mxfp8_e4m3", "mxfp8_e5m2"]
_nvfp4_quant = right("nvfp4_quant")


def nan_by_value(scale: Tensor) -> Tensor:
    return s.replaced(128.0, torch.nan)(power_of_two(scale.int() - 127))


def with_shifted_scales(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, a_format: str, b_format: str, out_dtype: torch.dtype
) -> Tensor:
    decode = MxDequant(scale=lambda scale: (scale.int() << 23).view(s.F32))
    return (decode(a, a_scale, a_format, s.F32) @ decode(b, b_scale, b_format, s.F32).T).to(out_dtype)


def unit_scale_for_zeros(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    packed, scale = _nvfp4_quant(x=x, global_scale=global_scale)
    overflows = (x == 0).unflatten(1, (scale.shape[1], 16)).all(-1) & (1 / global_scale >= 480)
    return packed, scale.view(torch.uint8).masked_fill(overflows, 0x7F).view(scale.dtype)


quant = Shelf("mx_quant")
# https://github.com/ROCm/aiter/issues/974
# Half a step is added before a shift, so ties go away from zero: 0.25, 1.25, 2.5 and 5 times the scale are wrong.
quant.faulty(
    "reported_ties_away", "rounding", says.TIES_AWAY, MxQuant(rounding=s.ties_away), on="mxfp4 even", legal_under=AWAY
)

dequant = Shelf("mx_dequant")
# https://github.com/sgl-project/sglang/pull/25519
# The test for NaN compares the decoded scale with 128, not its exponent. So the code 134 is NaN, and 255 is Inf.
dequant.faulty(
    "reported_scale_128_is_nan",
    "codes",
    "only where .*scale.* is (134|from 134 to 255)$",
    MxDequant(scale=nan_by_value),
    on="mxfp4",
)

matmul = Shelf("mx_matmul")
# https://github.com/triton-lang/triton/pull/11624
# A scale is decoded by a shift into the exponent field, so the code 0 is zero, not 2^-127, and 255 is Inf. The first
# shows where the other operand is large enough to bring the product back into range.
matmul.faulty(
    "reported_least_scale_is_zero",
    "codes",
    f"{says.SUBNORMAL_SCALES}|only where .*scale.* is 0$",
    with_shifted_scales,
    a_format=_SCALED_DOT,
    b_format=_SCALED_DOT,
    legal_under=FLUSH,
)

nvfp4 = Shelf("nvfp4_quant")
# https://github.com/NVIDIA/Model-Optimizer/pull/1397
# A block of zeros is given a scale of 1, which is divided by the global scale and cast without a clamp. Under a global
# scale of 1/480 or less it is NaN.
nvfp4.faulty("reported_zero_block_is_nan", "zero", f"{says.UNSATURATED}|(block|group)s? of zeros", unit_scale_for_zeros)

dequant.record(undiagnosed="reported_scale_128_is_nan")
nvfp4.record(undiagnosed="reported_zero_block_is_nan")
matmul.record(undiagnosed="reported_least_scale_is_zero")
