"""Reported bugs of integer quantizers."""

from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.kit import Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import right


def zero_point_before_rounding(x: Tensor, scale: Tensor, zero_point: Tensor, **_: Any) -> tuple[Tensor, ...]:
    shifted = (x.float() / scale).double() + zero_point
    return shifted.round().clamp(-128, 127).to(torch.int8), scale, zero_point


int8 = Shelf("int8_quant")
# https://github.com/intel/onnxruntime/issues/707
# The static zero point is added before rounding. If it is odd, a tie goes the other way: 76.5 and 23 give 100, not 99.
# The op admits both orders, so this is entered as legal, and counts as a miss.
int8.legal(
    "reported_zero_point_before_rounding",
    w.only_if(lambda given: given["scale"] is not None, zero_point_before_rounding, right("int8_quant")),
    on="asymmetric tensor",
)

int4 = Shelf("int4_quant")
# https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1342
# The 4-bit quantizer gets a bare pointer, so it reads a view that is not contiguous, such as every other row, as if it
# were. The reported codes are FP4.
int4.faulty(
    "reported_ignores_strides",
    "strides",
    says.STRIDES,
    w.given(right("int4_quant"), x=w.as_if_contiguous),
    on="int4",
    where="group_size >= 64",
)
