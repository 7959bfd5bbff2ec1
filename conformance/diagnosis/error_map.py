"""A coarse picture of where in a tensor the wrong elements lie."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from conformance.formats import Groups
from conformance.op import Comparison

_CELLS = (16, 32)


class ErrorMap(TypedDict):
    """Each character of `cells` is one `cell` of the tensor, taken as a matrix of `shape`.

    It is 0 where no element is wrong, and otherwise the wrong share in ninths, rounded up.
    """

    output: str
    shape: list[int]
    cell: list[int]
    cells: list[str]


def error_map(comparisons: Sequence[Comparison]) -> ErrorMap | None:
    """The picture of the first output that has wrong elements."""
    for expected, got in comparisons:
        wrong = expected.wrong(got)
        if wrong.any():
            matrix = wrong.reshape(len(wrong), -1).astype(np.float64)
            cell = [-(-size // most) for size, most in zip(matrix.shape, _CELLS, strict=True)]
            groups = Groups(matrix.shape, *cell)
            ninths = np.ceil(9 * groups.reduce(matrix, np.add) / groups.reduce(np.ones_like(matrix), np.add))
            cells = ["".join(map(str, row)) for row in ninths.astype(int)]
            return ErrorMap(output=expected.name, shape=list(matrix.shape), cell=cell, cells=cells)
    return None
