"""Input patterns for any quantizer whose groups share a scale."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformance.formats import Array, Groups, NumberFormat, float_format
from conformance.op import Rng
from conformance.ops import data


@dataclass(frozen=True)
class Target:
    """What is quantized: `groups` of `dtype` values, to `element`.

    `peaks` are the group maxima that give a dynamic scale of exactly 1, under each legal convention.
    """

    groups: Groups
    dtype: str
    element: NumberFormat
    peaks: tuple[float, ...]
    static: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.groups.shape


# Values, and the scales that a static quantizer is to use on them. None: fit them to the values.
Sample = tuple[Array, Array | None]
Sampler = Callable[[Target, Rng], list[Sample]]


def fitted_scales(target: Target, rng: Rng, x: Array) -> Array:
    """Static scales as calibration gives them: no powers of two, and some a little too small."""
    amax = target.groups.amax(np.where(np.isfinite(x), x, 0.0))
    scale = amax / target.element.max * rng.uniform(0.8, 1.3, amax.shape)
    return np.where(scale > 1e-30, scale, 0.37)


def normal(target: Target, rng: Rng) -> list[Sample]:
    return [(13 * rng.standard_normal(target.shape), None)]


def outliers(target: Target, rng: Rng) -> list[Sample]:
    """Heavy tails, with groups that differ in size."""
    sizes = np.exp2(rng.uniform(-6, 3, target.groups.scale_shape))
    return [(data.heavy_tailed(rng, target.shape) * target.groups.spread(sizes), None)]


def _peak_mask(groups: Groups, priority: Array) -> Array:
    return np.asarray(priority == groups.spread(groups.reduce(priority)))


def peaks(target: Target, rng: Rng) -> list[Sample]:
    """Each group's maximum stands alone: negative and last, then first, then in each column in turn."""
    m, k = target.shape
    order = np.arange(m * k, dtype=np.float64).reshape(m, k)
    width = target.groups.columns or k
    walking = ((np.arange(k) - np.arange(m)[:, None] - np.arange(k) // width * m) % width == 0) + rng.random((m, k))
    samples: list[Sample] = []
    for priority, sign in ((order, -1), (-order, 1), (walking, -1), (rng.random((m, k)), 1)):
        height = sign * target.groups.spread(rng.uniform(3, 40, target.groups.scale_shape))
        samples.append((np.where(_peak_mask(target.groups, priority), height, rng.normal(0, 0.3, (m, k))), None))
    return samples


def boundaries(target: Target, rng: Rng) -> list[Sample]:
    """Every code, tie and neighbour of a tie, under scales that are powers of two."""
    groups, samples = target.groups, list[Sample]()
    for peak in target.peaks:
        values = data.boundaries(target.element, target.dtype)
        values = rng.permutation(values[np.abs(values) <= peak])
        anchors = _peak_mask(groups, rng.random(target.shape))
        for chunk in data.tiled(values, (int(np.count_nonzero(~anchors)),)):
            x = peak * data.signs(rng, target.shape)
            x[~anchors] = chunk
            wide = target.dtype == "float16" and peak > 1024  # e5m2 takes up all of float16's range
            scale = data.powers_of_two(rng, groups.scale_shape, *((0, 0) if wide else (-2, 3)))
            samples.append((x * groups.spread(scale), scale))
    return samples


def every_value(target: Target, rng: Rng) -> list[Sample]:
    """Every finite input: under three static scales, or in order of size, so that scales take every size too."""
    chunks = data.tiled(data.every_value(target.dtype, rng), target.shape)
    scales = (1.0, 2.0**-7, 0.0371) if target.static else (1.0,)
    return [(chunk, np.full(target.groups.scale_shape, scale)) for scale in scales for chunk in chunks]


def saturating(target: Target, rng: Rng) -> list[Sample]:
    """Quotients from just under the maximum to far over it, in both signs."""
    scale = np.exp2(rng.uniform(-14, -8, target.groups.scale_shape))
    excess = np.where(rng.random(target.shape) < 0.5, rng.uniform(0.8, 1.3, target.shape), 1.0)
    excess *= np.exp2(rng.integers(0, 40, target.shape) * (excess == 1))
    x = data.signs(rng, target.shape) * excess * target.element.max * target.groups.spread(scale)
    x.flat[-1:] = -float_format(target.dtype).max
    return [(x, scale)]


def zeros(target: Target, rng: Rng) -> list[Sample]:
    """Groups of zeros, of subnormals and of tiny negatives, beside ordinary ones."""
    fmt, shape = float_format(target.dtype), target.shape
    ordinary = rng.standard_normal(shape)
    kinds = [
        0.0 * data.signs(rng, shape),
        fmt.min_subnormal * rng.integers(-3, 4, shape),
        np.where(rng.random(shape) < 0.3, 8 * ordinary, -np.exp2(rng.uniform(-24, -8, shape))),
        ordinary * 2.0**-12,
        ordinary * max(fmt.min_normal, 2.0**-70),
        ordinary,
    ]
    return _in_turn(target.groups, kinds)


def one_signed(target: Target, rng: Rng) -> list[Sample]:
    """Groups that keep to one side of zero: negative, positive, constant, and one value among zeros."""
    sizes = target.groups.spread(rng.uniform(0.5, 20, target.groups.scale_shape))
    varied = sizes * rng.uniform(0.05, 1, target.shape)
    alone = varied * _peak_mask(target.groups, rng.random(target.shape))
    return _in_turn(target.groups, [-varied, varied, -sizes * np.ones(target.shape), -alone])


def _in_turn(groups: Groups, kinds: list[Array]) -> list[Sample]:
    """Each group takes the next kind of values, in as many samples as it needs for every kind to be met."""
    count = int(np.prod(groups.scale_shape))
    index = groups.spread(np.arange(count).reshape(groups.scale_shape))
    return [(np.choose((index + shift) % len(kinds), kinds), None) for shift in range(0, len(kinds), max(count, 1))]


def nonfinite(target: Target, rng: Rng) -> list[Sample]:
    """NaN and both infinities, each in a row of its own. Other groups must not suffer from them."""
    x = rng.standard_normal(target.shape)
    for row, special in zip(range(0, len(x), 2), (np.nan, np.inf, -np.inf), strict=False):
        x[row, rng.integers(x.shape[1])] = special
    return [(x, None)]


SAMPLERS: dict[str, Sampler] = {
    sampler.__name__: sampler
    for sampler in (normal, outliers, peaks, boundaries, every_value, saturating, zeros, one_signed, nonfinite)
}
