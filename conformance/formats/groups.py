"""The rectangles of a matrix that share one scale."""

from dataclasses import dataclass

import numpy as np

from conformance.formats.numbers import Array


@dataclass(frozen=True)
class Groups:
    """A matrix of `shape`, tiled by groups of `rows` by `columns`; None spans the whole axis."""

    shape: tuple[int, ...]
    rows: int | None
    columns: int | None

    @classmethod
    def of(cls, shape: tuple[int, ...], granularity: str, group_size: int | None = None) -> "Groups":
        """The groups of a granularity: `tensor`, `token` (or `channel`), `group` or `block`."""
        rows = {"tensor": None, "block": group_size}.get(granularity, 1)
        return cls(shape, rows, group_size if granularity in ("group", "block") else None)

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
            if size != 1:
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
                per_group = per_group.take(np.arange(self.shape[axis]) // size, axis=axis)
        return np.broadcast_to(per_group, self.shape)
