"""Number formats as frozen data, with one round, encode, decode and pack."""

from conformance.formats.blocks import BlockFormat, Format, Quantized
from conformance.formats.dtypes import FLOAT_DTYPES, float_format, load, numpy_dtype, store
from conformance.formats.groups import Groups
from conformance.formats.numbers import (
    E2M1,
    E4M3FN,
    E4M3FNUZ,
    FLOAT16,
    FLOAT32,
    FP8_FORMATS,
    INT8,
    Array,
    FloatFormat,
    IntFormat,
    NumberFormat,
)

__all__ = [
    "E2M1", "E4M3FN", "E4M3FNUZ", "FLOAT16", "FLOAT32", "FLOAT_DTYPES", "FP8_FORMATS", "INT8", "Array", "BlockFormat",
    "FloatFormat", "Format", "Groups", "IntFormat", "NumberFormat", "Quantized", "float_format", "load", "numpy_dtype",
    "store",
]  # fmt: skip
