"""Causal attention over ragged batches, and the merge of two partial results."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformance.formats import Array

_TILE_LOGITS, _TILE_ROWS = 1 << 18, 128


@dataclass(frozen=True)
class Tile:
    """Some queries of one sequence and some heads, with the keys that they see. Arrays are `[heads, rows, ...]`.

    Attributes:
        place: Its rows and heads in the result.
        q: Times the softmax scale.
        logits: -Inf where masked.
        p: `exp(logits - peak)`, whose sum is `total`.
    """

    place: tuple[slice, slice]
    q: Array
    k: Array
    v: Array
    logits: Array
    peak: Array
    p: Array
    total: Array

    @property
    def output(self) -> Array:
        return np.asarray(self.p @ self.v / self.total)

    @property
    def lse(self) -> Array:
        return np.asarray(self.peak + np.log(self.total))


def tiles(q: Array, k: Array, v: Array, cu_q: Array, cu_k: Array, scale: float, lookahead: int = 0) -> Iterator[Tile]:
    """The attention, a bounded piece at a time. `lookahead` moves the diagonal, to describe a wrong mask."""
    for (q_start, q_stop), (k_start, k_stop) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        for first in range(q_start, q_stop, _TILE_ROWS):
            rows = slice(first, min(first + _TILE_ROWS, q_stop))
            seen = np.clip(
                np.arange(rows.start, rows.stop) - q_stop + k_stop - k_start + 1 + lookahead, 1, k_stop - k_start
            )
            keys, masked = slice(k_start, k_start + seen[-1]), np.arange(seen[-1]) >= seen[:, None]
            step = max(_TILE_LOGITS // masked.size, 1)
            for heads in (slice(head, head + step) for head in range(0, q.shape[1], step)):
                tile_q, tile_k, tile_v = (
                    part.swapaxes(0, 1) for part in (scale * q[rows, heads], k[keys, heads], v[keys, heads])
                )
                logits = np.where(masked, -np.inf, tile_q @ tile_k.swapaxes(1, 2))
                peak = logits.max(axis=2, keepdims=True)
                p = np.exp(logits - peak)
                yield Tile((rows, heads), tile_q, tile_k, tile_v, logits, peak, p, p.sum(axis=2, keepdims=True))


def attention(q: Array, k: Array, v: Array, cu_q: Array, cu_k: Array, scale: float) -> tuple[Array, Array]:
    """The output `[S,H,D]` and its log-sum-exp `[S,H]`."""
    output, lse = np.zeros((*q.shape[:2], v.shape[2])), np.zeros(q.shape[:2])
    for tile in tiles(q, k, v, cu_q, cu_k, scale):
        output[tile.place], lse[tile.place] = tile.output.swapaxes(0, 1), tile.lse[..., 0].T
    return output, lse


def merge_weights(lse_a: Array, lse_b: Array) -> tuple[Array, Array, Array]:
    """Each part's share of the whole, and the whole's log-sum-exp. Two empty parts have no share."""
    lse = np.logaddexp(lse_a, lse_b)
    whole = np.where(np.isfinite(lse), lse, 0.0)
    return np.exp(lse_a - whole), np.exp(lse_b - whole), lse
