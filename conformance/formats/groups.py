"""The rectangles of a matrix that share one scale."""

from dataclasses import dataclass

import numpy as np

from conformance.formats.numbers import Array


def block_of(granularity: str, group_size: int | None) -> tuple[int | None, int | None]:
    """The rows and columns under one scale: by `tensor`, `token` (or `channel`), `group` or `block`."""
    rows = {"tensor": None, "block": group_size}.get(granularity, 1)
    return rows, group_size if granularity in ("group", "block") else None


@dataclass(frozen=True)
class Groups:
    """A matrix of `shape`, tiled by groups of `rows` by `columns`; None spans the whole axis."""

    shape: tuple[int, ...]
    rows: int | None
    columns: int | None

    @classmethod
    def of(cls, shape: tuple[int, ...], granularity: str, group_size: int | None = None) -> "Groups":
        return cls(shape, *block_of(granularity, group_size))

    @property
    def scale_shape(self) -> tuple[int, int]:
        """How many groups lie along each axis. The last one may be partial."""
        m, k = self.shape
        return (-(-m // self.rows) if self.rows else 1, -(-k // self.columns) if self.columns else 1)

    def reduce(self, values: Array, operation: np.ufunc = np.maximum) -> Array:
        """One value for each group; zero for an empty one."""
        if values.size == 0:
            return np.zeros(self.scale_shape, values.dtype)
        for axis, size in ((1, self.columns), (0, self.rows)):
            if axis == 1 and size and _is_by_column(values) and values.shape[1] % size == 0:
                values = operation.reduce(values.T.reshape(-1, size, len(values)), axis=1).T
            elif size != 1:
                length = values.shape[axis]
                values = operation.reduceat(values, np.arange(0, length, size or length), axis=axis)
        return values

    def amax(self, values: Array) -> Array:
        """The greatest magnitude in each group."""
        return self.reduce(np.abs(values))

    def spread(self, per_group: Array) -> Array:
        """Each group's value at each of its elements, as a read-only array."""
        for axis, size in enumerate((self.rows, self.columns)):
            if size not in (None, 1):
                owners = np.arange(self.shape[axis]) // size
                by_column = _is_by_column(per_group)
                per_group = per_group.T.take(owners, 1 - axis).T if by_column else per_group.take(owners, axis)
        return np.broadcast_to(per_group, self.shape)


def _is_by_column(matrix: Array) -> bool:
    """The transpose of a stored matrix is worked on in its own order, which is several times as fast."""
    return matrix.flags.f_contiguous and not matrix.flags.c_contiguous
