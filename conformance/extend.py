"""What the author of an op or of a block format imports. docs/extending.md is the guide.

A module lists its ops in `OPS` and its formats in `FORMATS`. `--extend`, `load` or an entry point adds it.
"""

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Estimate, Expected, Weights, dot
from conformance.formats import BlockFormat, Quantized, float_format, microscaling, store
from conformance.formats.numbers import Array, Codebook, FloatFormat, IntFormat
from conformance.formats.packing import BYTES, UNPACKED, Packing
from conformance.op import Arguments, Hypothesis, Op, Output, Outputs, Pattern, Problem, Relation, Rng, shuffled
from conformance.op.signature import Extent, Objections, Operand, Signature, Tensor, Tensors, split
from conformance.op.signature.params import DTYPE, OUT_DTYPE, Param, axis, choice, count, flag, number, sequence_lengths
from conformance.ops import data
from conformance.ops.attention.prefill import Prefill
from conformance.ops.attention.signature import PrefillSignature
from conformance.ops.dequantize.family import Dequantize, DequantizeSignature
from conformance.ops.matmul.model import dropped_terms, expected_result
from conformance.ops.matmul.scaled import ScaledProduct, ScaledSignature
from conformance.ops.matmul.weight_only import WeightMatmul, WeightMatmulSignature
from conformance.ops.moe.family import Moe
from conformance.ops.moe.signature import MoeSignature
from conformance.ops.quantize.family import Quantize, QuantizeSignature
from conformance.ops.registry import all_ops, get_op, load
from conformance.ops.weights import generated, misread
from conformance.references.numpy.blocks import assemble, decode, quantize

__all__ = [
    "BYTES", "DTYPE", "OUT_DTYPE", "UNPACKED", "Arguments", "Arithmetic", "Array", "BlockFormat", "Codebook",
    "Dequantize", "DequantizeSignature", "Estimate", "Expected", "Extent", "FloatFormat", "Hypothesis", "IntFormat",
    "Moe", "MoeSignature", "Numerics", "Objections", "Op", "Operand", "Output", "Outputs", "Packing", "Param",
    "Pattern", "Prefill", "PrefillSignature", "Problem", "Quantize", "QuantizeSignature", "Quantized", "Relation",
    "Rng", "ScaledProduct", "ScaledSignature", "Signature", "Tensor", "Tensors", "WeightMatmul",
    "WeightMatmulSignature", "Weights", "all_ops", "assemble", "axis", "choice", "count", "data", "decode", "dot",
    "dropped_terms", "expected_result", "flag", "float_format", "generated", "get_op", "load", "microscaling",
    "misread", "number", "quantize", "sequence_lengths", "shuffled", "split", "store",
]  # fmt: skip
