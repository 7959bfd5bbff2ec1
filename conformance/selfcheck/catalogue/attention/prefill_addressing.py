"""MLA prefill: the faults of its masks, merges, indices and memory."""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.attention.prefill import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P, HOPPER_P, shelf
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import persistent
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.steps import put


def shared_rope(k: Tensor) -> Tensor:
    """All heads take the last 64 channels of their keys from head 0."""
    return put(k, (..., slice(128, None)), k[:, :1, 128:])


def key_offsets_from_queries(arguments: dict[str, Any]) -> dict[str, Any]:
    """The second sequence's keys are taken to start where its queries do."""
    keys = arguments["cu_seqlens_k"]
    return {} if keys is None or len(keys) < 3 else {"cu_seqlens_k": put(keys, 1, arguments["cu_seqlens"][1])}


def keys_of_the_longest(**arguments: Any) -> Any:
    """The mask is aligned by the batch's greatest excess of keys, not by each sequence's own."""
    starts, keys = arguments["cu_seqlens"], arguments["cu_seqlens_k"]
    most = 0 if keys is None else int((keys.diff() - starts.diff()).max())
    return replace(FLASH, visible=lambda query, key, _: key <= query + most)(**arguments)


def lone_queries_copy_v(**arguments: Any) -> Any:
    """A sequence of one query is taken to have one key."""
    one = replace(FLASH, visible=lambda query, key, more: (key <= query + more) & ((len(query) > 1) | (key == more)))
    return one(**arguments)


def of_the_first_sequence(**arguments: Any) -> Any:
    """The log-sum-exp is stored at a token's place in its sequence, not in the batch."""
    starts = arguments["cu_seqlens"]
    places = torch.arange(int(starts[-1])) - starts[:-1].repeat_interleave(starts.diff())
    return w.then(FLASH, lambda lse: put(torch.zeros_like(lse), places, lse), 1)(**arguments)


def reads_a_whole_tile_of_v(**arguments: Any) -> Any:
    v = arguments["v"]
    excess = w.beyond(v, min(-len(v) % 16, 1) * v.shape[2])
    return w.then(FLASH, lambda out: out + (0 * excess).sum())(**arguments)


def keeps_weighted_values(**arguments: Any) -> Any:
    """A tile is up to 128 queries of one head of one sequence."""

    def store(out: Tensor) -> Tensor:
        sequences = [out[start:end] for start, end in itertools.pairwise(arguments["cu_seqlens"].tolist())]
        tiles = [
            head
            for rows in sequences
            if len(rows)
            for band in rows.split(persistent.TILE[0])
            for head in band.unbind(1)
        ]
        for tile, before in persistent.successors(tiles):
            tile += before / 16
        return out

    return w.then(FLASH, store)(**arguments)


faulty = shelf.of_kind("packing")
faulty(
    "last_two_heads_swapped",
    "head",
    w.given(CAST, k=lambda k: put(k, (slice(None), slice(14, 16)), k[:, 14:16].flip(1))),
    where="heads == 16",
    **CASTING,
)
faulty("rope_of_head_0", "head", w.given(FLASH, k=shared_rope), **BF16_P)
faulty("channel_128_of_keys", "channel", w.given(CAST, k=ix.repeated(2, 128)), **CASTING)

faulty = shelf.of_kind("mask")
faulty(
    "sees_next_key",
    "sees the next key|only token",
    replace(CAST, visible=lambda q, k, more: k <= q + more + 1),
    **CASTING,
)
faulty(
    "misses_own_key",
    "own key|one key too few",
    replace(FP8, visible=lambda q, k, more: (k < q + more) | (k == 0)),
    **FP8_P,
)
faulty(
    "leak_at_tile_edge",
    "only token 127|mod 128",
    replace(FP8, visible=lambda q, k, more: k <= q + more + ((q + more) % 128 == 127)),
    **HOPPER_P,
)
faulty(
    "drops_key_256",
    "last 264 tokens|token 256",
    replace(CAST, visible=lambda q, k, more: (k <= q + more) & (k != 256)),
    **CASTING,
)
faulty("top_left", "top left", Attention(visible=lambda q, k, more: k <= q))
faulty(
    "window_of_1024",
    "last \\d+ tokens",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) & (k > q + more - 1024)),
    **FP8_P,
)
faulty(
    "leak_between_sequences",
    "sequence|last \\d+ tokens",
    replace(CAST, keys=lambda start, stop: slice(start - start % 2, stop)),
    **CASTING,
)
faulty("finite_mask", "mask|future", replace(FLASH, masked=lambda x, visible: x - 1e4 * ~visible), **BF16_P)
faulty("finite_fill", "mask|future", replace(FLASH, masked=lambda x, visible: x.where(visible, -1e4)), **BF16_P)
faulty("no_maximum", "NaN or Inf|maximum", Attention(shift=torch.zeros_like), dtype=["float16"])
faulty("maximum_starts_at_zero", "zero where|maximum", replace(FP8, shift=lambda peak: peak.clamp_min(0)), **FP8_P)
faulty(
    "small_rescale_skipped",
    "last \\d+ tokens",
    replace(FLASH, rescale=lambda f: torch.where(f > 0.97, 1.0, f)),
    **BF16_P,
)
faulty(
    "merge_in_base_2",
    "last \\d+ tokens",
    replace(CAST, chunk=256, shares=lambda lse: (lse * math.log(2)).softmax(0)),
    **CASTING,
)
faulty(
    "lse_in_base_2",
    r"base 2|1\.44\d*×",
    replace(FP8, lse=lambda peak, total: (peak + total.log()) / math.log(2)),
    **FP8_P,
)
faulty(
    "diagonal_tile_unmasked",
    "token|mod",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) | ((q + more >= 384) & (k // 16 == (q + more) // 16))),
    **HOPPER_P,
)
faulty(
    "lse_total_saturates",
    "saturates|last \\d+ tokens",
    Attention(lse=lambda peak, total: peak + total.clamp_max(100).log()),
    dtype=["float8_e4m3fnuz"],
)
faulty(
    "first_key_of_long_sequences",
    "last \\d+ tokens|token",
    replace(FLASH, visible=lambda q, k, more: (k <= q + more) & ((k > 0) | (q < 192))),
    **BF16_P,
)
faulty(
    "key_64_counted_twice",
    "last \\d+ tokens",
    replace(FP8, logits=lambda x: put(x, (..., slice(64, 65)), x[..., 64:65] + math.log(2))),
    **HOPPER_P,
)
faulty(
    "extra_keys_off_by_one", "own key", replace(FLASH, visible=lambda q, k, more: k <= q + max(more - 1, 0)), **BF16_P
)
faulty("key_offsets_from_queries", "sequence", w.rewired(FP8, key_offsets_from_queries), **FP8_P)
faulty("excess_of_the_longest", "mask", keys_of_the_longest, **BF16_P)
faulty("rescaled_after_adding", "tokens", replace(CAST, rescale=torch.square), **CASTING)
faulty("lone_queries_copy_v", "sequence|last token", lone_queries_copy_v, **BF16_P)

faulty = shelf.of_kind("tails")
faulty("last_rope_dimension", "last 1 of the channels", w.given(CAST, q=lambda q: put(q, (..., -1), 0)), **CASTING)
faulty("heads_in_groups_of_8", says.UNWRITTEN, w.then(CAST, w.unwritten_tail(1, 8)), **CASTING)
faulty("last_value_column", "last column", w.given(CAST, v=ix.repeated(-1, -1)), **CASTING)
faulty(
    "lone_key_of_last_tile",
    "last",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) & ~((k == len(k) - 1) & (k % 128 == 0) & (k > 0))),
    **FP8_P,
)

faulty = shelf.of_kind("index")
faulty("late_head", "head", w.given(FLASH, v=ix.wrapped(1, 64)), **BF16_P)
faulty(
    "sequences_past_16",
    "sequence|last \\d+ tokens",
    w.given(FLASH, cu_seqlens=lambda starts: starts[:17], cu_seqlens_k=lambda starts: starts[:17]),
    **BF16_P,
)
faulty("lse_by_place_in_sequence", "lse|sequence", of_the_first_sequence, **BF16_P)
faulty("value_512", "tokens", w.given(FP8, v=ix.repeated(0, 512)), **FP8_P)
faulty("heads_stop_at_63", "heads", w.given(FLASH, q=ix.clamped(1, 63)), **BF16_P)

faulty = shelf.of_kind("strides")
faulty("v_stride", says.LAYOUT, w.given(FLASH, v=w.as_if_contiguous), **BF16_P)

faulty = shelf.of_kind("memory")
faulty("reads_past_v", says.STALE, reads_a_whole_tile_of_v, **BF16_P)
faulty("values_of_the_last_call", "permuted|tokens", w.remembering(FLASH, "v"), **BF16_P)
faulty("keeps_weighted_values", "only .*sequence", keeps_weighted_values, **BF16_P)
