"""Tensor dtypes by name, and the passage between stored arrays and float64.

Arrays carry ml_dtypes' types as labels only: every conversion goes through our own formats.
"""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from conformance.formats.numbers import FLOAT_FORMATS, FP8_FORMATS, Array, FloatFormat

FLOAT_DTYPES = ("float16", "bfloat16", "float32")
HALF_DTYPES = ("float16", "bfloat16")
FP8_DTYPES = tuple(f"float8_{name}" for name in FP8_FORMATS)

_SPELLINGS = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
    **{name: (f"float8_{name}", f"fp8_{name}") for name in FP8_FORMATS},
}
_ALIASES = {alias: name for name, aliases in _SPELLINGS.items() for alias in aliases}


def spelling_key(name: object) -> str:
    """Equal for all spellings of one name: `half` and `torch.float16`, or `q4_k` and `Q4_K`."""
    plain = str(name).strip().lower().removeprefix("torch.")
    return _ALIASES.get(plain, plain)


def float_format(dtype: object) -> FloatFormat:
    """The format of a floating-point dtype, given as a name or as numpy's or torch's object."""
    return FLOAT_FORMATS[dtype if isinstance(dtype, str) and dtype in FLOAT_FORMATS else spelling_key(dtype)]


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """numpy works `dtype.name` out anew each time."""
    return dtype.name


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype that holds `name`, which may also be an FP8 format's name."""
    name = f"float8_{name}" if name in FP8_FORMATS else name
    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def _format_of(dtype: np.dtype[Any]) -> FloatFormat | None:
    return FLOAT_FORMATS.get(spelling_key(dtype.name))


def load(array: Array) -> Array:
    """A stored array's exact values, as float64."""
    fmt = _format_of(array.dtype)
    if fmt is None or fmt.bits > 16:
        with np.errstate(invalid="ignore"):
            return array.astype(np.float64)
    return fmt.decode(array.view(fmt.code_type))


def store(values: ArrayLike, dtype: str, *, saturate: bool = False) -> Array:
    """`values` rounded to nearest, as an array of the floating-point `dtype`."""
    fmt = float_format(dtype)
    if fmt.bits > 16:
        return fmt.round(values, saturate=saturate).astype(np.float32)
    return fmt.encode(values, saturate=saturate).view(numpy_dtype(fmt.name))
