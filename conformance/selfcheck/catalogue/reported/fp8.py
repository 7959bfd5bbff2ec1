"""Reported bugs of FP8 quantizers, decoders and caches."""

from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.kit import Shelf, s, says, w
from conformance.selfcheck.catalogue.reported.base import right
from conformance.selfcheck.kernels.fp8 import Fp8Quant


def amax_of_one_subgroup(**arguments: Any) -> tuple[Tensor, Tensor]:
    x, group_size = arguments["x"], arguments["group_size"]
    unseen = torch.arange(x.shape[1]) % group_size >= 32 * 16 // x.element_size()
    return Fp8Quant(magnitude=lambda values: values.abs().masked_fill(unseen, 0))(**arguments)


def truncated_to_half(quotient: Tensor, most: float) -> Tensor:
    return s.GRIDS["float16"].snap(s.clamp_to(quotient, most), torch.trunc)


def keeping_the_sign(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.masked_fill((values == 0) & values.signbit(), torch.nan).to(dtype)


def nan_as_a_number(q: Tensor) -> Tensor:
    values = q.float()
    return torch.where(values.isnan(), torch.where(q.view(torch.int8) < 0, -480.0, 480.0), values)


quant = Shelf("fp8_quant")
# https://github.com/vllm-project/vllm-xpu-kernels/pull/521
# Each lane loads 16 bytes, and amax is shuffled within 32 lanes. A group of more than 512 bytes gets a wrong scale:
# from 256 elements on in float32, and from 512 in 16 bits.
quant.faulty(
    "reported_group_wider_than_subgroup",
    "scale",
    says.PARTIAL_AMAX,
    amax_of_one_subgroup,
    without=["scale", "scale_ub", "pad_rows_to"],
    on="e4m3fn e5m2 group",
    where="k % group_size == 0",
)
# https://github.com/FlashML-org/FreeToken/pull/85
# Triton on Ada truncates float32 to float16 on the way to e4m3. A quotient less than one float16 step above a midpoint
# becomes a tie, and goes down if the lower code is even.
quant.faulty(
    "reported_truncates_to_half_first",
    "rounding",
    says.TWICE_F16,
    Fp8Quant(clamp=truncated_to_half),
    without=["scale_ub", "pad_rows_to"],
    on="e4m3fn token group",
)
# https://github.com/onnx/onnx/pull/5764
# A negative value that rounds to zero keeps its sign bit, and 0x80 is NaN in the fnuz formats.
quant.faulty(
    "reported_negative_underflow_is_nan",
    "fnuz",
    "negative zero|0x80",
    Fp8Quant(store=keeping_the_sign),
    without=["scale_ub", "pad_rows_to"],
    on="e4m3fnuz e5m2fnuz",
)

dequant = Shelf("fp8_dequant")
# https://github.com/ml-explore/mlx/pull/4376
# Codes are shifted into a float16, so the NaN codes 0x7F and 0xFF come out as ±480.
dequant.faulty(
    "reported_nan_is_480",
    "codes",
    "NaN as a number|only where the code is (127|255|from 127 to 255)$",
    w.given(right("fp8_dequant"), q=nan_as_a_number),
    on="e4m3fn",
)

cache = Shelf("kv_cache_quant")
# https://github.com/vllm-project/vllm/pull/43869
# The cache is indexed as in Python, so a padding token, whose slot is -1, is written to the last slot.
cache.faulty(
    "reported_padding_in_last_slot",
    "sentinel",
    "only the last (row|slot)$|takes a slot of -1 for the last one",
    w.rewired(right("kv_cache_quant"), lambda given: {"slot_mapping": given["slot_mapping"] % given["slots"]}),
)

quant.record(undiagnosed="reported_truncates_to_half_first")
dequant.record(undiagnosed="reported_nan_is_480")
