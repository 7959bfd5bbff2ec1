"""Weights in any block format, for probes and for dense data. Matrices here are `W.T`, of `[in, out]`."""

from collections.abc import Callable

import numpy as np

from conformance.formats import Array, BlockFormat, IntFormat, Quantized
from conformance.op import Rng
from conformance.op.signature import stored_parts
from conformance.ops import data
from conformance.references.numpy.blocks import assemble, block_values, quantize


def stacked(count: int, make: Callable[[int], Quantized]) -> Quantized:
    """With a leading axis, as for experts."""
    by_part = zip(*map(make, range(count)), strict=True)
    return Quantized._make(None if parts[0] is None else np.stack(parts) for parts in by_part)


def normal(fmt: BlockFormat, rng: Rng, shape: tuple[int, int], deviation: float) -> Quantized:
    return quantize(fmt, (rng.standard_normal(shape, np.float32) * np.float32(deviation)).T)


def random(fmt: BlockFormat, rng: Rng, shape: tuple[int, int], size: float, *, exact: bool = False) -> Quantized:
    """Any codes and zero points, with weights of about `size`.

    Scales are powers of two in all columns if `exact`, and otherwise in every other one. In every fifth column they
    are negative, as quantizers that use the full range of codes write them.
    """
    element, blocks = fmt.element, fmt.groups(shape[::-1]).scale_shape[::-1]
    inexact = np.where((np.arange(blocks[1]) % 2 == 1) & (not exact), rng.uniform(1, 2, blocks), 1.0)
    half_range = np.exp2(np.ceil(np.log2(element.max - element.min)) - 1)
    scales = size / half_range * data.powers_of_two(rng, blocks, -1, 1) * inexact
    scales[:, 4::5] *= -1
    if isinstance(element, IntFormat) and fmt.packing.word and fmt.zero_point and fmt.zero_point.word:
        stored = stored_parts(fmt, shape[1], shape[0])  # every pattern of bits is valid, so none need be packed
        codes, zero_point = (data.random_bits(rng, stored[part]) for part in ("codes", "zero_point"))
        return Quantized(codes, block_values(fmt, scales.T), zero_point)
    values = data.values_of(element)
    offset = size * rng.integers(-8, 9, blocks) / 8
    return assemble(fmt, rng.choice(values, shape).T, scales.T, rng.choice(values, blocks).T, offset.T)


def plain(fmt: BlockFormat, codes: Array, scale: Array | float, negated: Array | bool = False) -> Quantized:
    """`codes * scale`, for matrices that select or repeat. In the `negated` columns, codes of 1 stand for -1."""
    zero_point = np.reshape(negated, (-1, 1)) * np.int8(bool(fmt.zero_point))
    return assemble(fmt, np.where(negated, zero_point.T - codes, codes).T, np.reshape(scale, (-1, 1)), zero_point)
