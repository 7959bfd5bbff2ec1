"""Floating-point, integer and codebook formats. All arithmetic is on float64 arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Rounding: TypeAlias = Callable[[Array], Array]

_EXPONENT_FIELD = np.uint64(0x7FF << 52)
# So many float64 values, and a few temporaries of their size, stay in a core's cache.
PIECE = 1 << 15


def in_pieces(function: Callable[[Array], Array], x: Array, dtype: DTypeLike) -> Array:
    """For a function of each element alone. The result lies in memory as `x` does."""
    if x.size <= 2 * PIECE or not x.flags.forc:
        return function(x)
    result = np.empty_like(x, dtype)
    source, target = x.ravel("K"), result.ravel("K")
    for start in range(0, x.size, PIECE):
        target[start : start + PIECE] = function(source[start : start + PIECE])
    return result


def clamp(x: Array, least: float, most: float) -> Array:
    """In place, and without the layers of Python around `np.clip`."""
    return x.clip(least, most, out=x)


def binade(x: ArrayLike) -> Array:
    """The greatest power of two that is at most |x|; 0 for 0, Inf for Inf and NaN."""
    return np.asarray(np.asarray(x, np.float64).view(np.uint64) & _EXPONENT_FIELD).view(np.float64)


def ties_away(x: Array) -> Array:
    """To the nearest integer, and a tie away from zero."""
    whole = np.trunc(x)
    return np.asarray(whole + np.copysign(np.abs(x - whole) >= 0.5, x))


def is_elementwise(rounding: Rounding) -> bool:
    """Another may hold an array of the whole tensor's shape."""
    return rounding is np.rint or rounding is ties_away


def is_power_of_two(x: ArrayLike) -> Array:
    """Whether |x| is a power of two or zero."""
    return np.asarray(np.abs(x) == binade(x))


@dataclass(frozen=True)
class FloatFormat:
    """A sign bit, an exponent and a mantissa, with subnormals.

    `specials` says which codes are not numbers: `ieee` has Inf and NaN in the top binade, `fn` has
    NaN at all ones, `fnuz` has NaN in place of negative zero, and `none` has neither.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "none"]

    @cached_property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @cached_property
    def precision(self) -> int:
        """Significant bits, the implicit one included."""
        return self.mantissa_bits + 1

    @cached_property
    def unit(self) -> float:
        """The greatest relative error of rounding a normal number to nearest."""
        return 2.0**-self.precision

    @cached_property
    def max_exponent(self) -> int:
        return (1 << self.exponent_bits) - (2 if self.specials == "ieee" else 1) - self.bias

    @cached_property
    def max(self) -> float:
        return (2 - (4 if self.specials == "fn" else 2) * self.unit) * 2.0**self.max_exponent

    @cached_property
    def min(self) -> float:
        return -self.max

    @cached_property
    def min_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @cached_property
    def min_subnormal(self) -> float:
        return self.min_normal * 2.0**-self.mantissa_bits

    @cached_property
    def code_type(self) -> np.dtype[Any]:
        return np.dtype(np.min_scalar_type((1 << self.bits) - 1))

    def underflow(self, *, flushed: bool) -> float:
        """The greatest absolute error of rounding, or flushing to zero, a number too small to be normal."""
        return self.min_normal if flushed else self.min_subnormal / 2

    def ulp(self, x: ArrayLike) -> Array:
        """The spacing of this format's values at x; past the maximum, as if it went on."""
        step = clamp(binade(x), self.min_normal, 2.0**1000)
        return np.multiply(step, 2.0**-self.mantissa_bits, out=step)

    def round(self, x: ArrayLike, *, saturate: bool = False, rounding: Rounding = np.rint) -> Array:
        """The nearest value, ties to even. Overflow gives the maximum if `saturate`, else Inf."""
        each = partial(self._round, saturate, rounding)
        with np.errstate(invalid="ignore", over="ignore"):
            return in_pieces(each, np.asarray(x), np.float64) if is_elementwise(rounding) else each(np.asarray(x))

    def _round(self, saturate: bool, rounding: Rounding, x: Array) -> Array:
        values = np.asarray(x, np.float64)
        step = self.ulp(values)
        rounded = np.multiply(rounding(values / step), step, out=step)
        if not rounded.size or np.abs(rounded).max() <= self.max:
            return rounded
        if saturate or self.specials == "none":
            return clamp(rounded, -self.max, self.max)
        return np.copysign(np.inf, rounded, out=rounded, where=np.abs(rounded) > self.max)

    def encode(self, x: ArrayLike, *, saturate: bool = False) -> Array:
        """The code of the nearest value. Where the format has no Inf, overflow gives NaN."""
        return in_pieces(partial(self._encode, saturate), np.asarray(x), self.code_type)

    def _encode(self, saturate: bool, x: Array) -> Array:
        values = np.asarray(x, np.float64)
        if not (values.ndim and values.size):
            return self._encode_any(saturate, values)
        size = np.abs(values)
        if not (greatest := size.max()) <= self.max:
            if not saturate or np.isnan(greatest):
                return self._encode_any(saturate, values)
            np.minimum(size, self.max, out=size)
        # Beside a number whose last bit is one step, the sum is rounded, and has the count of steps in its low bits.
        shift, anchor = 52 - self.mantissa_bits, binade(size)
        np.multiply(np.maximum(anchor, self.min_normal, out=anchor), 2.0**shift, out=anchor)
        steps, binades = np.add(size, anchor, out=size).view(np.uint64), anchor.view(np.uint64)
        codes = np.add(steps, np.right_shift(binades, shift, out=binades), out=steps).astype(self.code_type)
        codes -= ((1024 - self.bias + shift) << self.mantissa_bits) % (1 << 8 * codes.itemsize)
        negative = np.signbit(values) & (codes != 0) if self.specials == "fnuz" else np.signbit(values)
        return np.bitwise_or(codes, negative * self.code_type.type(1 << (self.bits - 1)), out=codes)

    def _encode_any(self, saturate: bool, x: Array) -> Array:
        rounded = self.round(x, saturate=saturate)
        finite = np.isfinite(rounded)
        size = np.where(finite, np.abs(rounded), 0.0)
        floor = np.maximum(binade(size), self.min_normal)
        binades = (np.asarray(floor).view(np.int64) >> 52) - (1024 - self.bias)
        codes = (binades << self.mantissa_bits) + (size / floor * 2.0**self.mantissa_bits).astype(np.int64)
        sign_bit = 1 << (self.bits - 1)
        negative = np.signbit(rounded)
        if self.specials == "fnuz":
            return np.where(finite, codes + sign_bit * (rounded < 0), sign_bit).astype(self.code_type)
        if not finite.all():
            if self.specials == "none":
                raise ValueError(f"{self.name} has no code for NaN")
            infinity = sign_bit - (1 << self.mantissa_bits) if self.specials == "ieee" else sign_bit - 1
            codes = np.where(finite, codes, np.where(np.isinf(rounded), infinity, sign_bit - 1))
        return np.asarray(codes + sign_bit * negative).astype(self.code_type)

    def decode(self, codes: ArrayLike) -> Array:
        """The value of each code."""
        if self.bits <= 16:
            return np.asarray(in_pieces(self._look_up, np.asarray(codes), np.float64))
        return self._compute_values(np.asarray(codes, np.int64))

    def _look_up(self, codes: Array) -> Array:
        return self.values.take(codes) if codes.flags.c_contiguous else self.values[codes]

    @cached_property
    def values(self) -> Array:
        """The value of every code, in the codes' order. For formats of up to 16 bits."""
        return self._compute_values(np.arange(1 << self.bits))

    @cached_property
    def magnitudes(self) -> Array:
        """Every finite value from zero up. For formats of up to 16 bits."""
        return np.unique(np.abs(self.values[np.isfinite(self.values)]))

    def _compute_values(self, codes: Array) -> Array:
        sign_bit = 1 << (self.bits - 1)
        exponent, mantissa = np.divmod(codes & (sign_bit - 1), 1 << self.mantissa_bits)
        significand = mantissa + np.where(exponent > 0, 2.0**self.mantissa_bits, 0.0)
        size = np.ldexp(significand, np.maximum(exponent, 1) - self.bias - self.mantissa_bits)
        size = np.where(size > self.max, np.where(mantissa == 0, np.inf, np.nan), size)
        if self.specials == "fnuz":
            size = np.where(codes == sign_bit, np.nan, size)
        return np.where(codes & sign_bit, -size, size)


@dataclass(frozen=True)
class IntFormat:
    """The integers from `min` to `max`. `biased` ones are stored less `min`, and others in two's complement."""

    name: str
    min: int
    max: int
    biased: bool = False

    @property
    def bits(self) -> int:
        return (self.max - self.min).bit_length()

    @property
    def min_normal(self) -> float:
        return 0.0

    def ulp(self, x: ArrayLike) -> Array:
        return np.ones(np.shape(x))

    def round(self, x: ArrayLike, *, saturate: bool = True, rounding: Rounding = np.rint) -> Array:
        """The nearest integer, ties to even. Integers always saturate."""

        def each(values: Array) -> Array:
            return np.asarray(rounding(np.asarray(values, np.float64)).clip(self.min, self.max))

        return in_pieces(each, np.asarray(x), np.float64) if is_elementwise(rounding) else each(np.asarray(x))

    def encode(self, x: ArrayLike, *, saturate: bool = True) -> Array:
        """The nearest integer's code. For formats of up to 8 bits."""
        return in_pieces(self._encode, np.asarray(x), np.uint8)

    def _encode(self, x: Array) -> Array:
        whole = clamp(np.asarray(np.rint(x)), self.min, self.max) if x.dtype.kind == "f" else x.clip(self.min, self.max)
        codes = whole.astype(np.int16).astype(np.uint8)
        return (codes - np.uint8(self.min % 256) if self.biased else codes) & np.uint8(2**self.bits - 1)

    def decode(self, codes: Array) -> Array:
        if self.biased:
            return codes.astype(np.int16) + self.min
        unused = 8 - self.bits
        return (codes << unused).view(np.int8) >> unused if self.min < 0 else codes


@dataclass(frozen=True)
class Codebook:
    """Each code stands for its entry in `values`, as in NF4."""

    name: str
    values: tuple[float, ...]

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def min(self) -> float:
        return min(self.values)

    @property
    def max(self) -> float:
        return max(self.values)

    @property
    def min_normal(self) -> float:
        return 0.0

    def ulp(self, x: ArrayLike) -> Array:
        """The gap between the two values that x lies between."""
        ordered = np.unique(self.values)
        return np.asarray(np.diff(ordered).take(np.searchsorted(ordered, x) - 1, mode="clip"))

    def round(self, x: ArrayLike, *, saturate: bool = True, rounding: Rounding = np.rint) -> Array:
        return np.where(np.isnan(x), np.nan, self.decode(self.encode(x, rounding=rounding)))

    def encode(self, x: ArrayLike, *, saturate: bool = True, rounding: Rounding = np.rint) -> Array:
        """The code of the nearest value. A tie goes to the even place in the values' order."""
        ordered, codes = np.unique(self.values, return_index=True)
        place = np.interp(np.nan_to_num(x), ordered, np.arange(len(ordered)))
        return np.asarray(codes[rounding(np.asarray(place)).astype(int)], np.uint8)

    def decode(self, codes: Array) -> Array:
        return np.asarray(np.array(self.values, np.float64)[codes])


NumberFormat: TypeAlias = FloatFormat | IntFormat | Codebook

FLOAT32 = FloatFormat("float32", 8, 23, 127, "ieee")
FLOAT16 = FloatFormat("float16", 5, 10, 15, "ieee")
BFLOAT16 = FloatFormat("bfloat16", 8, 7, 127, "ieee")
E4M3FN = FloatFormat("e4m3fn", 4, 3, 7, "fn")
E4M3FNUZ = FloatFormat("e4m3fnuz", 4, 3, 8, "fnuz")
E5M2 = FloatFormat("e5m2", 5, 2, 15, "ieee")
E5M2FNUZ = FloatFormat("e5m2fnuz", 5, 2, 16, "fnuz")
E2M3 = FloatFormat("e2m3", 2, 3, 1, "none")
E3M2 = FloatFormat("e3m2", 3, 2, 3, "none")
E2M1 = FloatFormat("e2m1", 2, 1, 1, "none")

FP8_FORMATS = {fmt.name: fmt for fmt in (E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ)}
FLOAT_FORMATS = {fmt.name: fmt for fmt in (FLOAT32, FLOAT16, BFLOAT16, *FP8_FORMATS.values(), E2M3, E3M2, E2M1)}

# The quantiles of a normal distribution from QLoRA (Dettmers et al., 2023), in float32.
NF4 = Codebook("nf4", tuple(np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], np.float32).tolist()))  # fmt: skip

INT4 = IntFormat("int4", -8, 7)
UINT4 = IntFormat("uint4", 0, 15)
INT8 = IntFormat("int8", -128, 127)
UINT8 = IntFormat("uint8", 0, 255)
INT32 = IntFormat("int32", -(2**31), 2**31 - 1)
