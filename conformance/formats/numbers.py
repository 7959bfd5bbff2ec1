"""Floating-point, integer and codebook formats. All arithmetic is on float64 arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
Rounding: TypeAlias = Callable[[Array], Array]

_EXPONENT_FIELD = np.uint64(0x7FF << 52)


def binade(x: ArrayLike) -> Array:
    """The greatest power of two that is at most |x|; 0 for 0, Inf for Inf and NaN."""
    return np.asarray(np.asarray(x, np.float64).view(np.uint64) & _EXPONENT_FIELD).view(np.float64)


def ties_away(x: Array) -> Array:
    """To the nearest integer, and a tie away from zero."""
    whole = np.trunc(x)
    return np.asarray(whole + np.copysign(np.abs(x - whole) >= 0.5, x))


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

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def precision(self) -> int:
        """Significant bits, the implicit one included."""
        return self.mantissa_bits + 1

    @property
    def unit(self) -> float:
        """The greatest relative error of rounding a normal number to nearest."""
        return 2.0**-self.precision

    @property
    def max_exponent(self) -> int:
        return (1 << self.exponent_bits) - (2 if self.specials == "ieee" else 1) - self.bias

    @property
    def max(self) -> float:
        return (2 - (4 if self.specials == "fn" else 2) * self.unit) * 2.0**self.max_exponent

    @property
    def min(self) -> float:
        return -self.max

    @property
    def min_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def min_subnormal(self) -> float:
        return self.min_normal * 2.0**-self.mantissa_bits

    @property
    def code_type(self) -> np.dtype[Any]:
        return np.dtype(np.min_scalar_type((1 << self.bits) - 1))

    def ulp(self, x: ArrayLike) -> Array:
        """The spacing of this format's values at x; past the maximum, as if it went on."""
        return np.asarray(np.clip(binade(x), self.min_normal, 2.0**1000) * 2.0**-self.mantissa_bits)

    def round(self, x: ArrayLike, *, saturate: bool = False, rounding: Rounding = np.rint) -> Array:
        """The nearest value, ties to even. Overflow gives the maximum if `saturate`, else Inf."""
        values = np.asarray(x, np.float64)
        step = self.ulp(values)
        with np.errstate(invalid="ignore", over="ignore"):
            rounded = np.asarray(rounding(values / step) * step)
        if saturate or self.specials == "none":
            return np.clip(rounded, -self.max, self.max, out=rounded)
        return np.copysign(np.inf, rounded, out=rounded, where=np.abs(rounded) > self.max)

    def encode(self, x: ArrayLike, *, saturate: bool = False) -> Array:
        """The code of the nearest value. Where the format has no Inf, overflow gives NaN."""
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
            return np.asarray(self.values[np.asarray(codes)])
        return self._compute_values(np.asarray(codes, np.int64))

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
        return np.asarray(np.clip(rounding(np.asarray(x, np.float64)), self.min, self.max))

    def encode(self, x: ArrayLike, *, saturate: bool = True) -> Array:
        """The nearest integer's code. For formats of up to 8 bits."""
        whole = np.rint(x) if np.asarray(x).dtype.kind == "f" else x
        codes = np.clip(whole, self.min, self.max).astype(np.int16) - self.min * self.biased
        return codes.astype(np.uint8) & np.uint8(2**self.bits - 1)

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
