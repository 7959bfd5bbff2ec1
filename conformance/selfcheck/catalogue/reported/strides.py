"""Reported bugs that take certain strides or addresses."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.selfcheck.catalogue.declared import HOPPER
from conformance.selfcheck.catalogue.kit import Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import right

_quant = right("fp8_quant")


def stored_with_the_inputs_strides(**arguments: Any) -> tuple[Tensor, Tensor]:
    """Stores that fall outside the output are dropped."""
    x, (q, scale) = arguments["x"], _quant(**arguments)
    if x.is_contiguous():
        return q, scale
    offsets = torch.arange(len(x))[:, None] * x.stride(0) + torch.arange(x.shape[1]) * x.stride(1)
    inside, memory = offsets < x.numel(), torch.zeros(x.numel(), dtype=torch.uint8)
    memory[offsets[inside]] = q.view(torch.uint8)[inside]
    return memory.view(q.dtype).view(q.shape), scale


def loaded_in_aligned_words(q: Tensor) -> Tensor:
    """A byte that lies in the next word of four comes from this one. What is not contiguous is copied first."""
    offset = q.data_ptr() % 4
    if not offset or not q.is_contiguous():
        return q
    codes = q.view(torch.uint8).flatten()
    crosses = torch.arange(len(codes)) % 4 + offset >= 4
    return torch.where(crosses, pad(codes, (4, 0))[:-4], codes).view(q.dtype).view(q.shape)


def as_if_row_major(scale: Tensor) -> Tensor:
    return w.as_if_contiguous(scale) if scale.T.is_contiguous() else scale


quant = Shelf("fp8_quant")
# https://github.com/pytorch/FBGEMM/pull/2919
# The input is read by its strides, and the contiguous output is written by the same ones. It takes an input that is not
# contiguous: a transposed one gives a transposed result.
quant.faulty(
    "public_output_with_inputs_strides",
    "strides",
    says.STRIDES,
    stored_with_the_inputs_strides,
    without=["scale", "pad_rows_to"],
    on="e4m3fn token",
)

dequant = Shelf("fp8_dequant")
# https://github.com/intel/llm-scaler/issues/663
# A block load assumes an aligned address. For codes that start one byte into a buffer, every fourth result from the
# fourth on is wrong. The other offsets within a word, and which byte is read instead, are inferred from that.
# Bytes are always aligned to four, so this is entered as legal, and counts as a miss.
dequant.legal(
    "public_codes_off_a_word_boundary",
    w.given(right("fp8_dequant"), q=loaded_in_aligned_words),
    on="e4m3fn e5m2 tensor",
)

scaled = Shelf("scaled_mm")
# https://github.com/pytorch/pytorch/issues/193802
# Inductor's template is wrong for activation scales in column-major order, which is the order that cuBLAS asks for.
# That it ignores their strides is from the review of https://github.com/pytorch/pytorch/pull/188996.
# Scales are always contiguous, so this is entered as legal, and counts as a miss.
scaled.legal(
    "public_column_major_scales",
    w.given(right("scaled_mm"), a_scale=as_if_row_major),
    without=["a_zero", "bias"],
    on="e4m3fn block",
    numerics=HOPPER,
)
