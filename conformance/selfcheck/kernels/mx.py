"""`mx_quant`, `mx_dequant` and `mx_qdq`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from conformance.backends.torch.layout import fields, joined
from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.steps import GRIDS, Binary, Clamp, Grid, Step, Store, cast, clamp_to, same

# Each format's elements, and their width in bits.
ELEMENTS = {
    "mxfp4": (GRIDS["e2m1"], 4),
    "mxfp6_e2m3": (GRIDS["e2m3"], 6),
    "mxfp6_e3m2": (GRIDS["e3m2"], 6),
    "mxfp8_e4m3": (GRIDS["e4m3fn"], 8),
    "mxfp8_e5m2": (GRIDS["e5m2"], 8),
}


@cache
def element_values(format: str) -> Tensor:
    """The value of each code."""
    grid, bits = ELEMENTS[format]
    if bits == 8:
        dtype = torch.float8_e5m2 if format.endswith("e5m2") else torch.float8_e4m3fn
        return torch.arange(256, dtype=torch.uint8).view(dtype).float()
    one = 1 << grid.fraction_bits
    parts = (divmod(code, one) for code in range(1 << bits - 1))
    sizes = [(low + one * (high > 0)) / one * 2.0 ** (max(high - 1, 0) + grid.least_exponent) for high, low in parts]
    return torch.tensor(sizes + [-size for size in sizes])


def repack(codes: Tensor, bits: int, into: int) -> Tensor:
    """A little-endian stream of `bits`-wide fields, cut into fields of another width."""
    if bits == into:
        return codes.int()
    word = math.lcm(bits, into)
    return fields(joined(codes, bits, word // bits), into, word // into)


def pack_nibbles(codes: Tensor) -> Tensor:
    return repack(codes.int() & 15, 4, 8).byte()


def floor_log2(x: Tensor) -> Tensor:
    return torch.where(x > 0, torch.frexp(x).exponent - 1, -1000)


def ceil_log2(x: Tensor) -> Tensor:
    return floor_log2(x) + (torch.frexp(x).mantissa != 0.5)


def shared_exponent(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    top = math.frexp(grid.greatest)[1] - 1
    if rule == "rceil":
        return ceil_log2(amax.double() / grid.greatest)
    if rule == "even":
        return floor_log2(amax) + (torch.frexp(amax).mantissa >= 1 - 2.0 ** -(grid.fraction_bits + 2)) - top
    return (ceil_log2(amax) if rule == "ceil" else floor_log2(amax)) - top


def power_of_two(exponent: Tensor) -> Tensor:
    return torch.exp2(exponent.double()).float()


@dataclass(frozen=True)
class MxQuant(Block):
    load: Step = same
    magnitude: Step = torch.abs
    amax: Step = same
    exponent: Callable[[Tensor, Grid, str], Tensor] = shared_exponent
    bounded: Step = lambda exponent: exponent.clamp(-127, 127)
    divide: Binary = torch.div
    clamp: Clamp = clamp_to
    rounding: Step = torch.round
    rounded: Step = same
    codes: Step = same

    def __call__(self, x: Tensor, format: str, scale_rule: str) -> tuple[Tensor, Tensor]:
        grid, bits = ELEMENTS[format]
        blocks = self.load(x.float()).unflatten(1, (x.shape[1] // 32, 32))
        exponent = self.bounded(self.exponent(self.amax(self.magnitude(blocks).amax(-1)), grid, scale_rule))
        scaled = self.clamp(self.divide(blocks, power_of_two(exponent)[..., None]), grid.greatest)
        values = self.rounded(grid.snap(scaled, self.rounding)).flatten(1)
        sizes = element_values(format)[: 1 << bits - 1]
        codes = torch.bucketize(values.abs().contiguous(), sizes[sizes.isfinite()]) + (
            values.signbit() * (1 << bits - 1)
        )
        return repack(self.codes(codes) % (1 << bits), bits, 8).byte(), (exponent + 127).byte()


def e8m0(scale: Tensor) -> Tensor:
    return torch.where(scale == 255, torch.nan, power_of_two(scale.int() - 127))


@dataclass(frozen=True)
class MxDequant(Block):
    codes: Step = same
    table: Step = same
    scale: Step = e8m0
    multiply: Binary = torch.mul
    store: Store = cast

    def __call__(self, packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype) -> Tensor:
        values = self.table(element_values(format))[self.codes(repack(packed, 8, ELEMENTS[format][1]))]
        product = self.multiply(values.unflatten(1, (scale.shape[1], 32)), self.scale(scale)[..., None])
        return self.store(product.flatten(1), out_dtype)


@dataclass(frozen=True)
class MxQdq(Block):
    quantize: MxQuant = field(default_factory=MxQuant)
    dequantize: MxDequant = field(default_factory=MxDequant)

    def __call__(self, x: Tensor, format: str, scale_rule: str) -> Tensor:
        return self.dequantize(*self.quantize(x, format, scale_rule), format, x.dtype)
