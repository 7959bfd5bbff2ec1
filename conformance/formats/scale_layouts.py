"""The orders in which tensor cores and TMA want a matrix of block scales, `[rows, columns]`."""

import numpy as np

from conformance.formats.mx import E8M0_BIAS, decode_e8m0
from conformance.formats.numbers import Array

# The multiples that the rows and the columns are padded to.
TILES = {"swizzled": (128, 4), "column": (4, 1), "packed": (4, 4)}


def _padded_shape(layout: str, shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = (-(-length // tile) * tile for length, tile in zip(shape, TILES[layout], strict=True))
    return rows, columns


def laid_out(layout: str, scale: Array) -> Array:
    """Rows of padding hold NaN. Columns of padding hold zeros, since tensor cores multiply by them."""
    if layout == "packed":
        scale = (np.frexp(scale)[1] - 1 + E8M0_BIAS).astype(np.uint8)
    rows, columns = _padded_shape(layout, scale.shape)
    padded = np.full((rows, columns * scale.itemsize), 0xFF, np.uint8).view(scale.dtype)
    padded[: len(scale)] = np.zeros((), scale.dtype)
    padded[: len(scale), : scale.shape[1]] = scale
    if layout == "swizzled":
        return padded.reshape(rows // 128, 4, 32, columns // 4, 4).swapaxes(1, 3).reshape(rows, columns)
    return np.ascontiguousarray((padded.view(np.int32) if layout == "packed" else padded).T)


def with_padding(layout: str, stored: Array) -> Array:
    """The inverse of `laid_out`, but for the padding."""
    if layout == "swizzled":
        rows, columns = stored.shape
        return stored.reshape(rows // 128, columns // 4, 32, 4, 4).swapaxes(1, 3).reshape(rows, columns)
    by_row = np.ascontiguousarray(stored.T)
    return decode_e8m0(by_row.view(np.uint8)).astype(np.float32) if layout == "packed" else by_row
