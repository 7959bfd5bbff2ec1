"""Weights in any block format, for probes and for dense data. Matrices here are `W.T`, of `[in, out]`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from conformance.formats import E8M0_BIAS, FLOAT16, Array, BlockFormat, IntFormat, Quantized, float_format, load, store
from conformance.formats.numbers import Codebook, binade
from conformance.op import Rng
from conformance.op.signature import stored_parts
from conformance.ops import data
from conformance.references.numpy.blocks import assemble, block_values, decode, quantize


def stacked(count: int, make: Callable[[int], Quantized]) -> Quantized:
    """With a leading axis, as for experts."""
    by_part = zip(*map(make, range(count)), strict=True)
    return Quantized._make(None if parts[0] is None else np.stack(parts) for parts in by_part)


def normal(fmt: BlockFormat, rng: Rng, shape: tuple[int, int], deviation: float) -> Quantized:
    values = rng.standard_normal(shape, np.float32)
    return quantize(fmt, np.multiply(values, np.float32(deviation), out=values).T)


def random(fmt: BlockFormat, rng: Rng, shape: tuple[int, int], size: float, *, exact: bool = False) -> Quantized:
    """Any codes and zero points, with weights of about `size`.

    Scales are powers of two in all columns if `exact`, and otherwise in every other one. In every fifth column they
    are negative, as quantizers that use the full range of codes write them, unless the format's never are.
    """
    element, blocks = fmt.element, fmt.groups(shape[::-1]).scale_shape[::-1]
    inexact = np.where((np.arange(blocks[1]) % 2 == 1) & (not exact), rng.uniform(1, 2, blocks), 1.0)
    half_range = np.exp2(np.ceil(np.log2(element.max - element.min)) - 1)
    scales = size / half_range * data.powers_of_two(rng, blocks, -1, 1) * inexact
    if not (fmt.global_scale or isinstance(element, Codebook)):
        scales[:, 4::5] *= -1
    if isinstance(element, IntFormat) and fmt.packing.word and fmt.zero_point and fmt.zero_point.word:
        stored = stored_parts(fmt, shape[1], shape[0])  # every pattern of bits is valid, so none need be packed
        codes, zero_point = (data.random_bits(rng, stored[part]) for part in ("codes", "zero_point"))
        return Quantized(codes, block_values(fmt, scales.T), zero_point)
    values = data.values_of(element)
    offset = size * rng.integers(-8, 9, blocks) / 8
    if fmt.offset:  # about as far below zero as above
        offset = offset / 2 - (element.min + element.max + 1) / 2 * scales
    codes, zero_point = rng.choice(values, shape).T, rng.choice(values, blocks).T
    return under_scales(fmt, rng, codes, scales.T, zero_point, offset.T, exact=exact)


@cache
def deviation(fmt: BlockFormat) -> float:
    """Of the weights that `random` gives for a `size` of 1."""
    sample = random(replace(fmt, block=(1, 16)), np.random.default_rng(0), (64, 64), 1)
    return float(decode(replace(fmt, block=(1, 16)), sample)[0].std())


def under_scales(
    fmt: BlockFormat,
    rng: Rng,
    codes: Array,
    scale: Array,
    zero_point: Array | float = 0,
    offset: Array | float = 0.0,
    *,
    exact: bool,
) -> Quantized:
    """`assemble`, but a global scale takes a part of the whole `scale`: a power of two, if that is to be `exact`."""
    if not fmt.global_scale:
        return assemble(fmt, codes, scale, zero_point, offset)
    shared = (
        float(binade(np.abs(scale).max(initial=1e-30)))
        / 2.0 ** rng.integers(3, 8)
        * (1 if exact else rng.uniform(1, 2))
    )
    return assemble(fmt, codes, scale / shared, zero_point, offset, shared)


def plain(fmt: BlockFormat, codes: Array, scale: Array | float, negated: Array | bool = False) -> Quantized:
    """`codes * scale`, for matrices that select or repeat. In the `negated` columns, codes of 1 stand for -1."""
    zero_point = np.reshape(negated, (-1, 1)) * np.int8(bool(fmt.zero_point))
    return assemble(fmt, np.where(negated, zero_point.T - codes, codes).T, np.reshape(scale, (-1, 1)), zero_point)


def under_any_scales(fmt: BlockFormat, rng: Rng, shape: tuple[int, int], most: int) -> Quantized:
    """Random codes. The scales go from zero and float16's subnormals to about 2^`most`; in FP8 they are any."""
    layer = random(fmt, rng, shape, 1)
    assert layer.scale is not None and fmt.scale
    size = layer.scale.shape
    if fmt.scale == "e8m0":
        return layer._replace(scale=rng.integers(E8M0_BIAS - 30, E8M0_BIAS + most + 6, size, np.uint8))
    if fmt.global_scale:
        return layer._replace(scale=store(rng.choice(float_format(fmt.scale).magnitudes, size), fmt.scale))
    factors = data.powers_of_two(rng, size, -20, most) * (rng.random(size) < 0.9)
    parts = {name: part for name in ("scale", "offset") if (part := getattr(layer, name)) is not None}
    return layer._replace(
        **{
            name: store((load(part) * factors).clip(FLOAT16.min, FLOAT16.max), fmt.scale)
            for name, part in parts.items()
        }
    )
