"""Activations for any `x @ W.T`, as float64. An op pairs each with weights in its own format."""

import numpy as np

from conformance.formats import Array, float_format
from conformance.op import Rng
from conformance.ops import data

# The shortest block in which a kernel quantizes activations.
_BLOCK = 16


def integers(rng: Rng, m: int, k: int) -> Array:
    """Integers with a 127 in each block, which quantizing to int8 leaves as they are."""
    x = np.pad(data.small_integers(rng, (m, k), 126), ((0, 0), (0, -k % _BLOCK))).reshape(m, -(-k // _BLOCK), _BLOCK)
    places = rng.integers(0, _BLOCK, (*x.shape[:2], 1))
    places[:, -1] %= k % _BLOCK or _BLOCK
    np.put_along_axis(x, places, 127 * data.signs(rng, places.shape), axis=2)
    return x.reshape(m, x.shape[1] * _BLOCK)[:, :k] / 64


def near_integers(rng: Rng, m: int, k: int, offset: float) -> Array:
    """Small integers plus `offset`, beside a 127 in each block."""
    return np.where(np.arange(k) % _BLOCK == 5, 127, rng.integers(1, 4, (m, k)) + offset) / 64


def drowned(m: int, k: int, period: int) -> Array:
    """A 127 in each `period`, among values that int8 rounds to zero and that are a tenth of the sum."""
    return np.broadcast_to(np.where(np.arange(k) % period == 5, 127, 14 / period), (m, k)) / 64


def one_hot(rng: Rng, m: int, k: int, dtype: str) -> Array:
    """One activation a row: 127 times a power of two, which int8 holds, or in every fourth row any value."""
    values = 127 * data.powers_of_two(rng, m, -8, -5)
    values[3::4] = float_format(dtype).round(rng.uniform(0.5, 4, m))[3::4]
    return data.one_hot((m, k), values * data.signs(rng, m))


def cancelling(rng: Rng, m: int, k: int, size: float) -> Array:
    """Activations near `size` whose second half undoes the first, given weights that repeat."""
    half = size / 128 * np.where(np.arange(k // 2) % _BLOCK == 0, 127, rng.integers(96, 127, (m, k // 2)))
    return np.concatenate([half, -half], axis=1)


def far_apart(m: int, k: int) -> Array:
    """Four large terms, a gap, and then small ones, which a 14-bit accumulator loses unless it was emptied."""
    columns = np.arange(k)
    return np.broadcast_to(127 * np.select([columns < 4, columns >= 256], [16.0, 2.0**-13]), (m, k))


def absorbing(m: int, k: int, ratio: float) -> Array:
    """One large block, then many that are `ratio` times as large: a narrow running sum loses them all."""
    return np.broadcast_to(127 * np.where(np.arange(k) < 2 * _BLOCK, 1.0, ratio), (m, k)) / 32
