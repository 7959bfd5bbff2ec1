"""The arithmetic that kernels of several ops declare."""

from conformance.api import Numerics

HALF = Numerics(intermediates="float16")
BFLOAT = Numerics(intermediates="bfloat16")
FLUSH = Numerics(flush_subnormals=True)
HOPPER = Numerics(accumulator_bits=14, promote_every=128)
Q8_1 = Numerics(activation_block=32, intermediates="float16")
Q8_K = Numerics(activation_block=256)
