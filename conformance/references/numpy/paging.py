"""Which slots of a paged cache each query sees."""

import itertools
from collections.abc import Iterator

import numpy as np

from conformance.formats import Array
from conformance.references.numpy.attention import TILE_ROWS

# Some queries; the distinct slots that any of them sees; and `[queries, slots]`, how often each sees each.
Sight = tuple[slice, Array, Array]


def slots_of(pages: Array, positions: Array, page_size: int) -> Array:
    """Where a sequence with these `pages` holds its keys."""
    return np.asarray(pages[positions // page_size].astype(np.int64) * page_size + positions % page_size)


def _counted(rows: slice, slots: Array, seen: Array) -> Sight:
    """`slots` and `seen` broadcast to `[queries, entries]`."""
    distinct, places = np.unique(slots, return_inverse=True)
    cells = (np.arange(len(seen))[:, None] * len(distinct) + places.reshape(slots.shape))[seen]
    counts = np.bincount(cells, minlength=len(seen) * len(distinct)).reshape(len(seen), len(distinct))
    used = counts.any(axis=0)
    return rows, distinct[used], counts[:, used]


def through_table(
    table: Array, cu_q: Array, lengths: Array, page_size: int, window: int | None = None, lookahead: int = 0
) -> Iterator[Sight]:
    """A sequence's queries are its last keys. Each sees those up to its own and `lookahead` more, within its window."""
    for pages, (start, stop), length in zip(table, itertools.pairwise(cu_q.tolist()), lengths.tolist(), strict=True):
        for first in range(start, stop, TILE_ROWS):
            rows = slice(first, min(first + TILE_ROWS, stop))
            own = np.arange(rows.start, rows.stop)[:, None] - stop + length
            low, high = np.maximum(own + 1 - (window or length), 0), np.minimum(own + 1 + lookahead, length)
            positions = np.arange(low[0, 0], high[-1, 0])
            yield _counted(rows, slots_of(pages, positions, page_size), (low <= positions) & (positions < high))


def through_indices(indices: Array, cu_q: Array) -> Iterator[Sight]:
    """Each query sees the slots that it names. -1 names none."""
    for start, stop in itertools.pairwise(cu_q.tolist()):
        for first in range(start, stop, TILE_ROWS):
            rows = slice(first, min(first + TILE_ROWS, stop))
            yield _counted(rows, indices[rows], indices[rows] >= 0)
