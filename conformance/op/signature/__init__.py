"""How an op declares its parameters and its tensors."""

from .base import SAMPLE_ELEMENTS, Objections, Signature, Tensors
from .operand import Operand, stored_parts
from .params import (
    CALL_SEQUENCES,
    DTYPE,
    LAYOUT_CLAIMS,
    OUT_DTYPE,
    STATIC,
    Param,
    axis,
    choice,
    count,
    flag,
    number,
    sequence_lengths,
)
from .tensor import Extent, Length, Tensor, split
