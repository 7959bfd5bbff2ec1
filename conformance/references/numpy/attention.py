"""Attention of any queries to the keys that they see, and the merge of two partial results."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.formats import Array

_TILE_LOGITS, TILE_ROWS = 1 << 18, 128


@dataclass(frozen=True)
class View:
    """Some queries, with keys and values `[keys, kv_heads, size]`.

    Attributes:
        counts: `[rows, keys]`: how often each query sees each key.
        added: To the logits, after the cap.
        v_scales: `[keys, kv_heads]`: the factors that are in `v`, if each token has its own.
        offsets: What zero points or minimums have taken off each element of `k` and of `v`, if they are in blocks.
    """

    rows: slice
    k: Array
    v: Array
    counts: Array
    added: Array | None = None
    v_scales: Array | None = None
    offsets: tuple[Array, ...] = ()

    def only(self, row: int) -> "View":
        own = [row - self.rows.start]
        added = None if self.added is None else self.added[own]
        return replace(self, rows=slice(row, row + 1), counts=self.counts[own], added=added)


@dataclass(frozen=True)
class Tile:
    """A view for some heads. Arrays are `[kv_heads, rows, ...]`, with a row for each query head of each query.

    A sink is one more key, of zeros.

    Attributes:
        place: Its queries and heads in the result.
        q: Times the softmax scale.
        products: `q @ k.T`, where the logits are something else.
        logits: -Inf where masked.
        p: `exp(logits - peak)`, whose sum is `total`.
        counts: How often each key is seen, if any is seen twice.
        v_scales: The view's, as `[kv_heads, 1, keys]`.
        offsets: The view's, in the shapes of `k` and `v`.
    """

    place: tuple[slice, slice]
    q: Array
    k: Array
    v: Array
    products: Array | None
    logits: Array
    peak: Array
    p: Array
    counts: Array | None
    cap: float | None
    v_scales: Array | None
    offsets: tuple[Array, ...] = ()

    def summed(self, each: Array, values: Array | None = None) -> Array:
        """Over the keys, of a number for each, and times their `values`."""
        each = each if self.counts is None else each * self.counts
        return np.asarray(each.sum(axis=2, keepdims=True) if values is None else each @ values)

    def placed(self, each: Array) -> Array:
        """As `[queries, heads, ...]`."""
        queries = self.place[0].stop - self.place[0].start
        return each.reshape(len(each), queries, -1, each.shape[2]).swapaxes(0, 1).reshape(queries, -1, each.shape[2])

    @cached_property
    def total(self) -> Array:
        return self.summed(self.p)

    @property
    def output(self) -> Array:
        """Zeros for a query that sees nothing."""
        return np.asarray(self.summed(self.p, self.v) / np.where(self.total == 0, 1.0, self.total))

    @property
    def lse(self) -> Array:
        return np.asarray(self.peak + np.log(self.total))


def attend(
    q: Array, views: Iterable[View], scale: float, sinks: Array | None = None, cap: float | None = None
) -> Iterator[Tile]:
    """The attention of `q[queries, heads, size]`, a bounded piece at a time. Neighbouring heads share keys."""
    for view in views:
        kv_heads = view.k.shape[1]
        group = q.shape[1] // kv_heads
        step = max(_TILE_LOGITS // max(view.counts.size * group, 1), 1)
        for first in range(0, kv_heads, step):
            own = slice(first, min(first + step, kv_heads))
            heads = slice(own.start * group, own.stop * group)
            v_scales = None if view.v_scales is None else view.v_scales[:, own]
            k, v, *offsets = (each[:, own] for each in (view.k, view.v, *view.offsets))
            part = replace(view, k=k, v=v, v_scales=v_scales, offsets=tuple(offsets))
            yield _tile(scale * q[view.rows, heads], part, heads, None if sinks is None else sinks[heads], cap)


def _tile(q: Array, view: View, heads: slice, sinks: Array | None, cap: float | None) -> Tile:
    (queries, _, size), kv_heads = q.shape, view.k.shape[1]
    q = q.reshape(queries, kv_heads, -1, size).swapaxes(0, 1).reshape(kv_heads, -1, size)
    k, v, *offsets = (each.swapaxes(0, 1) for each in (view.k, view.v, *view.offsets))
    group = q.shape[1] // queries
    v_scales = None if view.v_scales is None else view.v_scales.T[:, None]
    counts, products = view.counts.repeat(group, axis=0), q @ k.swapaxes(1, 2)
    logits = cap * np.tanh(products / cap) if cap else products
    logits = logits if view.added is None else logits + view.added.repeat(group, axis=0)
    np.copyto(logits, -np.inf, where=counts == 0)  # `products` is kept only if it is another array
    if sinks is not None:
        logits = np.concatenate([logits, np.tile(sinks.reshape(kv_heads, group), queries)[..., None]], axis=2)
        k, v, *offsets = (np.pad(each, ((0, 0), (0, 1), (0, 0))) for each in (k, v, *offsets))
        counts = np.pad(counts, ((0, 0), (0, 1)), constant_values=1)
        products = np.pad(products, ((0, 0), (0, 0), (0, 1)))
        v_scales = None if v_scales is None else np.pad(v_scales, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    peak = logits.max(axis=2, keepdims=True, initial=-np.inf)
    peak[peak == -np.inf] = 0
    is_changed, repeats = cap or view.added is not None, counts.max(initial=0) > 1
    p = logits - peak
    parts = (logits, peak, np.exp(p, out=p), counts if repeats else None, cap, v_scales, tuple(offsets))
    return Tile((view.rows, heads), q, k, v, products if is_changed else None, *parts)


def ragged_views(k: Array, v: Array, cu_q: Array, cu_k: Array, lookahead: int = 0) -> Iterator[View]:
    """Causal, and aligned bottom right. A query also sees `lookahead` later keys of its sequence."""
    for (q_start, q_stop), (k_start, k_stop) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        for first in range(q_start, q_stop, TILE_ROWS):
            rows, length = slice(first, min(first + TILE_ROWS, q_stop)), k_stop - k_start
            seen = np.clip(np.arange(rows.start, rows.stop) - q_stop + length + 1 + lookahead, 1, length)
            keys = slice(k_start, k_start + seen[-1])
            yield View(rows, k[keys], v[keys], np.arange(seen[-1]) < seen[:, None])


def attention(q: Array, k: Array, v: Array, cu_q: Array, cu_k: Array, scale: float) -> tuple[Array, Array]:
    """Causal attention's output `[S,H,D]` and its log-sum-exp `[S,H]`."""
    output, lse = np.zeros((*q.shape[:2], v.shape[2])), np.zeros(q.shape[:2])
    for tile in attend(q, ragged_views(k, v, cu_q, cu_k), scale):
        output[tile.place], lse[tile.place] = tile.placed(tile.output), tile.placed(tile.lse)[..., 0]
    return output, lse


def merge_weights(lse_a: Array, lse_b: Array) -> tuple[Array, Array, Array]:
    """Each part's share of the whole, and the whole's log-sum-exp. Two empty parts have no share."""
    lse = np.logaddexp(lse_a, lse_b)
    whole = np.where(np.isfinite(lse), lse, 0.0)
    return np.exp(lse_a - whole), np.exp(lse_b - whole), lse
