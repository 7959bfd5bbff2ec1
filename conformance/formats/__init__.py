"""Number formats as frozen data, with one round, encode, decode and pack."""

from .blocks import FORMATS, NVFP4, BlockFormat, Format, Quantized, awq, int4, microscaling, scaled
from .dtypes import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    HALF_DTYPES,
    dtype_name,
    float_format,
    load,
    numpy_dtype,
    spelling_key,
    store,
)
from .gguf import BLOCK_TYPES, BlockType
from .groups import Groups
from .mx import BLOCK, E8M0_BIAS, E8M0_NAN, MX_FORMATS, SCALE_RULES, decode_e8m0
from .numbers import E2M1, E4M3FN, E4M3FNUZ, FLOAT16, FLOAT32, FP8_FORMATS, Array, FloatFormat, IntFormat, NumberFormat
from .packing import Packing, pack_bits, unpack_bits
