"""Faults of index arithmetic: the wrong neighbour, the wrong extent, an index of too few bits."""

import torch
from torch import Tensor

from conformance.selfcheck.kernels.steps import Step


def _reindexed(axis: int, source: Step) -> Step:
    """`source` gives each place along an axis the place that is read for it."""
    return lambda x: x.index_select(axis, source(torch.arange(x.shape[axis])))


def wrapped(axis: int, period: int) -> Step:
    """As if the index along an axis were kept in too few bits."""
    return _reindexed(axis, lambda places: places % period)


def clamped(axis: int, last: int) -> Step:
    """As if the index along an axis stopped at `last`."""
    return _reindexed(axis, lambda places: places.clamp_max(last))


def evens(axis: int) -> Step:
    """Each odd place along an axis takes what stands before it."""
    return _reindexed(axis, lambda places: places // 2 * 2)


def repeated(axis: int, index: int) -> Step:
    """One place along an axis, counted from the end if negative, takes what stands before it."""

    def step(x: Tensor) -> Tensor:
        place = index if index >= 0 else index + x.shape[axis]
        return _reindexed(axis, lambda places: places - (places == place).long())(x) if 0 < place < x.shape[axis] else x

    return step


def lone_last_repeated(tile: int) -> Step:
    """A last column that is alone in its tile takes the one before it."""
    return lambda x: repeated(1, -1)(x) if x.shape[1] % tile == 1 else x


def square_transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous() if x.shape[-1] == x.shape[-2] else x


def transposed_in_place(x: Tensor) -> Tensor:
    """Column-major data in a row-major shape."""
    return x.T.reshape(x.shape)
