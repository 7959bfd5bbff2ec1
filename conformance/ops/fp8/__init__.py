"""FP8 ops."""

from conformance.ops.fp8.quant import Fp8Quant

OPS = [Fp8Quant()]
