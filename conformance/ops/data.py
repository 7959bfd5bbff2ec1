"""Plain float64 test data, from which ops make their input patterns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.files.tensors import Stored
from conformance.formats import Array, IntFormat, NumberFormat, float_format, load
from conformance.op import Rng
from conformance.op.signature import Signature, Tensor
from conformance.references.gguf import decode

Shape = tuple[int, ...]

# The sizes by which Quark's tests in vLLM scale one group after another.
_GROUP_SIZES = (2.3, 0.03, 7.3, 0.1, 0.004, 17.3, 1e4, 1e-4)


def signs(rng: Rng, shape: Shape | int) -> Array:
    return np.asarray(rng.integers(0, 2, shape, np.int32) * 2.0 - 1.0)


def powers_of_two(rng: Rng, shape: Shape | int, least: int, most: int) -> Array:
    """2^e, with e from `least` to `most`."""
    return np.asarray(np.exp2(rng.integers(least, most + 1, shape)))


def negated(scales: Array) -> Array:
    """`scales` with every other one negative, from the first."""
    return np.where(np.arange(scales.size).reshape(scales.shape) % 2, scales, -scales)


def small_integers(rng: Rng, shape: Shape, most: int) -> Array:
    """Integers from -`most` to `most`, none of them zero, so that every term counts."""
    return np.asarray(rng.integers(1, most + 1, shape, np.int32) * signs(rng, shape))


def heavy_tailed(rng: Rng, shape: Shape) -> Array:
    """Activations as language models have them: heavy tails, a few loud channels, uneven tokens."""
    values = np.clip(rng.standard_t(3, shape), -30, 30)
    channels = np.ones(shape[-1])
    loud = rng.choice(shape[-1], max(1, shape[-1] // 100), replace=False)
    channels[loud] = rng.uniform(10, 40, len(loud))
    return np.asarray(values * channels * np.exp2(rng.uniform(-3, 1, (*shape[:-1], 1))))


def scaled_groups(rng: Rng, shape: Shape, width: int) -> Array:
    return rng.uniform(-1, 1, shape) * np.resize(np.repeat(_GROUP_SIZES, width), shape[1])


def random_bits(rng: Rng, tensor: Tensor) -> Array:
    """For a tensor of integers, whose lengths are constants."""
    dtype = np.dtype(tensor.dtype)
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, tensor.shape(), dtype))


def poison(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """NaN; in int8, a large code."""
    byte = 0x7B if dtype == np.int8 else 0x80 if dtype.name.endswith("fnuz") else 0xFF
    return np.full((*shape[:-1], shape[-1] * dtype.itemsize), byte, np.uint8).view(dtype)


def one_hot(shape: Shape, values: Array) -> Array:
    """Row i has `values[i]` in one column. The first rows take the last columns, where tails lie."""
    m, k = shape
    x = np.zeros(shape)
    x[np.arange(m), hot_columns(m, k)] = values
    return x


def hot_columns(m: int, k: int) -> Array:
    """Columns for `m` rows: all of them in turn if there are enough rows, or else spread evenly."""
    step = next(step for step in range(max(k // max(m, 1), 1), 2 * k + 2) if math.gcd(step, k) == 1)
    return (k - 1 - np.arange(m) * step) % k


def every_value(dtype: str, rng: Rng) -> Array:
    """All finite values of a 16-bit type, by magnitude. For float32: bfloat16's, with random low bits."""
    fmt = float_format(dtype)
    magnitudes = (fmt if fmt.bits <= 16 else float_format("bfloat16")).magnitudes
    values = np.stack([magnitudes, -magnitudes], axis=1).ravel()
    return values if fmt.bits <= 16 else fmt.round(values * (1 + rng.random(values.size) / 256))


def values_of(fmt: NumberFormat) -> Array:
    """A narrow format's finite values, in order."""
    values = np.arange(fmt.min, fmt.max + 1.0) if isinstance(fmt, IntFormat) else np.unique(fmt.values)
    return values[np.isfinite(values)]


def grid_points(fmt: NumberFormat) -> Array:
    """A narrow format's magnitudes, from zero up."""
    return np.unique(np.abs(values_of(fmt)))


def boundaries(element: NumberFormat, dtype: str) -> Array:
    """Each value of `element` and each tie between two, with the tie's neighbours in `dtype`, in both signs."""
    points = grid_points(element)
    ties = (points[:-1] + points[1:]) / 2
    step = float_format(dtype).ulp(ties)
    values = np.concatenate([points, ties, ties - step, ties + step])
    return np.concatenate([values, -values])


def tiled(values: Array, shape: Shape) -> list[Array]:
    """As few arrays of `shape` as hold all of `values`, which start again to fill the last."""
    size = math.prod(shape)
    return list(np.resize(values, (-(-len(values) // size) if size else 1, *shape)))


def as_matrix(tensor: Stored, shape: Sequence[int | None], multiples: Sequence[int] = (1, 1)) -> Array:
    """A real tensor's values as a matrix, cut to `shape` or, where that is None, to whole `multiples`."""
    values = decode(tensor.array, tensor.qtype) if tensor.qtype else load(tensor.array)
    matrix = values.reshape(-1, values.shape[-1]) if values.ndim and values.size else np.zeros((0, 0))
    rows, columns = (
        have // multiple * multiple if want is None else want
        for want, have, multiple in zip(shape, matrix.shape, multiples, strict=True)
    )
    if not (0 < rows <= matrix.shape[0] and 0 < columns <= matrix.shape[1]):
        need = f"{rows or multiples[0]} × {columns or multiples[1]}"
        raise InputError(f"tensor {tensor.name!r} has the shape {list(values.shape)}, and the case needs {need}")
    return matrix[:rows, :columns]


def real_matrix(p: Signature, tensor: Stored, rows: str, columns: str) -> Array:
    """A real tensor over two axes of `p`. Those that the case leaves open are set to the most that fit."""
    matrix = as_matrix(tensor, (p.size_of(rows), p.size_of(columns)), (p.multiple_of(rows), p.multiple_of(columns)))
    vars(p).update(zip((rows, columns), matrix.shape, strict=True))
    return matrix
