"""FP8 ops."""

from conformance.ops.fp8.decode import Fp8Dequant, Fp8ToFnuz
from conformance.ops.fp8.kv_cache import KvCacheQuant
from conformance.ops.fp8.products import Fp8WeightMatmul, ScaledMm
from conformance.ops.fp8.quant import Fp8Quant

OPS = [Fp8Quant(), Fp8Dequant(), Fp8ToFnuz(), KvCacheQuant(), ScaledMm(), Fp8WeightMatmul()]
