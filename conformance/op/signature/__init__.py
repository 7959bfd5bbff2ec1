"""How an op declares its parameters and its tensors."""

from conformance.op.signature.base import SAMPLE_ELEMENTS, Objections, Signature, Tensors
from conformance.op.signature.operand import Operand
from conformance.op.signature.params import DTYPE, OUT_DTYPE, Param, axis, choice, count, flag, number, sequence_lengths
from conformance.op.signature.tensor import Extent, Length, Tensor, split

__all__ = [
    "DTYPE", "OUT_DTYPE", "SAMPLE_ELEMENTS", "Extent", "Length", "Objections", "Operand", "Param", "Signature",
    "Tensor", "Tensors", "axis", "choice", "count", "flag", "number", "sequence_lengths", "split",
]  # fmt: skip
