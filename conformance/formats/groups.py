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
            elif size is None and operation is not np.add:  # whose order of additions would change
                values = operation.reduce(values, axis, keepdims=True)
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
            if size and size > 1:
                per_group = _repeated(per_group, min(size, self.shape[axis]), axis)[
                    (*[slice(None)] * axis, slice(self.shape[axis]))
                ]
        return np.broadcast_to(per_group, self.shape)

    def by_row(self, per_group: Array) -> Array:
        """`[rows, groups along a row]`."""
        return Groups((self.shape[0], self.scale_shape[1]), self.rows, 1).spread(per_group)

    def apply(self, operation: np.ufunc, values: Array, per_group: Array, out: Array | None = None) -> Array:
        """`operation(values, self.spread(per_group))`, mostly without that second matrix. `out` may be `values`."""
        (m, k), size = self.shape, self.columns
        if not (size and values.size and 1 < size < k) or k % size:
            whole = size is not None and size >= k > 0
            return np.asarray(operation(values, self.by_row(per_group) if whole else self.spread(per_group), out=out))
        each = self.by_row(per_group)
        if values.strides[0] < values.strides[1]:
            into = None if out is None else out.T.reshape(-1, size, m)
            each = np.ascontiguousarray(each.T)[:, None]
            return np.asarray(operation(values.T.reshape(-1, size, m), each, out=into).reshape(k, m).T)
        into = None if out is None else out.reshape(m, -1, size)
        return np.asarray(operation(values.reshape(m, -1, size), each[..., None], out=into).reshape(m, k))

    def decoded(self, codes: Array, scale: Array, share: Array | None = None) -> Array:
        """`codes * scale - share` in float64."""
        value = codes.astype(np.float64)
        value = self.apply(np.multiply, value, scale, value)
        return value if share is None else self.apply(np.subtract, value, share, value)


def _repeated(matrix: Array, times: int, axis: int) -> Array:
    return matrix.T.repeat(times, 1 - axis).T if _is_by_column(matrix) else matrix.repeat(times, axis)


def _is_by_column(matrix: Array) -> bool:
    """The transpose of a stored matrix is worked on in its own order, which is several times as fast."""
    return matrix.flags.f_contiguous and not matrix.flags.c_contiguous
