"""Roundings and small edits that kernels of every op are put together from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Step: TypeAlias = Callable[[Tensor], Tensor]
Binary: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Clamp: TypeAlias = Callable[[Tensor, float], Tensor]
Allocate: TypeAlias = Callable[[tuple[int, ...]], Tensor]
Store: TypeAlias = Callable[[Tensor, torch.dtype], Tensor]
# The type that a stage's results are rounded to; "own" is that of the activations.
Stage: TypeAlias = torch.dtype | Literal["own"]

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
TINY = 2.0**-126


@dataclass(frozen=True)
class Grid:
    """The finite values of a floating-point format."""

    fraction_bits: int
    least_exponent: int
    greatest: float

    def snap(self, x: Tensor, rounding: Step = torch.round) -> Tensor:
        """The neighbour of float32 `x` that `rounding` picks, with no bound on the exponent."""
        binade = (x.contiguous().view(torch.int32) & 0x7F800000).view(F32)
        step = binade.clamp(2.0**self.least_exponent, 2.0**127) * 2.0**-self.fraction_bits
        return rounding(x / step) * step


GRIDS = {
    "e4m3fn": Grid(3, -6, 448.0),
    "e4m3fnuz": Grid(3, -7, 240.0),
    "e5m2": Grid(2, -14, 57344.0),
    "e5m2fnuz": Grid(2, -15, 57344.0),
    "e2m1": Grid(1, 0, 6.0),
    "e2m3": Grid(3, 0, 7.5),
    "e3m2": Grid(2, -2, 28.0),
    "float16": Grid(10, -14, 65504.0),
    "bfloat16": Grid(7, -126, torch.finfo(BF16).max),
}


def same(x: Tensor) -> Tensor:
    return x


def ties_away(x: Tensor) -> Tensor:
    return torch.where((x - x.trunc()).abs() == 0.5, x.trunc() + x.sign(), x.round())


def ties_toward_zero(x: Tensor) -> Tensor:
    return torch.where((x - x.trunc()).abs() == 0.5, x.trunc(), x.round())


def ties_up(x: Tensor) -> Tensor:
    return torch.where(x - x.floor() == 0.5, x.ceil(), x.round())


def through(dtype: torch.dtype) -> Step:
    """Round to `dtype`, and go on in float32."""
    return lambda x: x.to(dtype).float()


def to_bits(bits: int, rounding: Step = torch.round) -> Step:
    """Round to so many significant bits, in float32's range."""
    return lambda x: Grid(bits - 1, -126, torch.inf).snap(x, rounding)


def scalar_in_bfloat16(x: float) -> float:
    return torch.tensor(x).to(BF16).item()


def product_in_bfloat16(q: Tensor, scale: Tensor) -> Tensor:
    return (q.to(BF16) * scale.to(BF16)).float()


def quotient_through(dtype: torch.dtype) -> Binary:
    return lambda x, scale: (x / scale).to(dtype).float()


def by_reciprocal(x: Tensor, scale: Tensor) -> Tensor:
    return x * (1 / scale)


def staged(stage: Stage, own: torch.dtype) -> Step:
    return through(own if stage == "own" else stage)


def through_fp8(name: str, factor: float = 1.0, rounding: Step = torch.round) -> Step:
    """Round to an FP8 format under a fixed factor, saturating."""
    grid = GRIDS[name]
    return lambda x: grid.snap((x * factor).clamp(-grid.greatest, grid.greatest), rounding) / factor


def flush(least: float) -> Step:
    return lambda x: torch.where(x.abs() < least, 0.0, x)


def saturated(most: float) -> Step:
    return lambda x: x.clamp(-most, most)


def at_least(least: float) -> Step:
    return lambda x: x.clamp_min(least)


def at_most(most: float) -> Step:
    return lambda x: x.clamp_max(most)


def clamp_to(x: Tensor, most: float) -> Tensor:
    return x.clamp(-most, most)


def clamp_at(most: float) -> Clamp:
    """Whatever the format's own maximum is."""
    return lambda x, _: x.clamp(-most, most)


def replaced(old: float, new: float) -> Step:
    return lambda x: torch.where(x == old, new, x)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def cast_with(rounding: Step) -> Store:
    """Store to 16 bits by another rounding than to nearest even."""
    return lambda x, dtype: x if dtype == F32 else GRIDS[str(dtype)[6:]].snap(x, rounding).to(dtype)


def cast_through(first: torch.dtype) -> Store:
    return lambda x, dtype: x.to(first).to(dtype)


def cast_saturating(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def cast_flushing(x: Tensor, dtype: torch.dtype) -> Tensor:
    return flush(torch.finfo(dtype).tiny)(x).to(dtype)


def put(x: Tensor, index: Any, value: Tensor | float) -> Tensor:
    """A copy of `x` with `x[index] = value`."""
    result = x.clone()
    result[index] = value
    return result


def edited(columns: int | slice, change: Step = torch.zeros_like) -> Step:
    """Change some places of the last axis."""
    return lambda x: put(x, (..., columns), change(x[..., columns]))


def whole(length: int, tile: int) -> int:
    """How many of `length` items lie in whole tiles."""
    return length // tile * tile


def without_tail(tile: int) -> Step:
    """Zero what lies past the last whole tile of the last axis, if there is a whole one."""
    return lambda x: put(x, (..., slice(whole(x.shape[-1], tile) or x.shape[-1], None)), 0)


def abs_without(first: int, step: int = 1) -> Step:
    """The magnitudes for a reduction that misses some lanes of the last axis."""
    return lambda x: put(x.abs(), (..., slice(first, None, step)), 0)


def swap_nibbles(b: Tensor) -> Tensor:
    return b >> 4 | b % 16 << 4


def swap_pairs(x: Tensor) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // 2, 2)).flip(-1).flatten(-2)


def no_carry(t: Tensor, most: float) -> Tensor:
    """A mantissa that rounds up to the next binade stays in its own."""
    fraction, exponent = torch.frexp(t.clamp(-most, most))
    return torch.ldexp(fraction.clamp(-0.9375, 0.9375), exponent)


to_f16, to_bf16, to_e4m3 = through(F16), through(BF16), through_fp8("e4m3fn")
flush_f16, flush_f32 = flush(2.0**-14), flush(TINY)
cast_truncating = cast_with(torch.trunc)
