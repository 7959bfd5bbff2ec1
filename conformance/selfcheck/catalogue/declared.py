"""The arithmetic that kernels of several ops declare."""

from conformance.api import Numerics

HALF = Numerics(intermediates="float16")
BFLOAT = Numerics(intermediates="bfloat16")
FLUSH = Numerics(flush_subnormals=True)
HOPPER = Numerics(accumulator_bits=14, promote_every=128)
UNPROMOTED = Numerics(accumulator_bits=14)
UNORDERED = Numerics(deterministic=False)
MAX_224 = Numerics(fp8_max=224)
AWAY = Numerics(ties="away")
NO_LEAST_SCALE = Numerics(e8m0_zero=True)
