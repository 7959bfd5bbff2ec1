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
    "only the last 2 heads",
    w.given(CAST, k=lambda k: put(k, (slice(None), slice(14, 16)), k[:, 14:16].flip(1))),
    where="heads == 16",
    **CASTING,
)
faulty("rope_of_head_0", "only heads from 1 on", w.given(FLASH, k=shared_rope), **BF16_P)
faulty("channel_128_of_keys", "only channel 128 of k", w.given(CAST, k=ix.repeated(2, 128)), **CASTING)

faulty = shelf.of_kind("mask")
faulty(
    "sees_next_key", "a query sees the next key", replace(CAST, visible=lambda q, k, more: k <= q + more + 1), **CASTING
)
faulty(
    "misses_own_key",
    "a query misses its own key",
    replace(FP8, visible=lambda q, k, more: (k < q + more) | (k == 0)),
    **FP8_P,
)
faulty(
    "leak_at_tile_edge",
    "only (token 127|tokens 127 mod 128)$",
    replace(FP8, visible=lambda q, k, more: k <= q + more + ((q + more) % 128 == 127)),
    **HOPPER_P,
)
faulty(
    "drops_key_256",
    "only (token 256|the last (34|264) tokens)$",
    replace(CAST, visible=lambda q, k, more: (k <= q + more) & (k != 256)),
    **CASTING,
)
faulty("top_left", "aligns the mask top left", Attention(visible=lambda q, k, more: k <= q))
faulty(
    "window_of_1024",
    "only the last 6 tokens",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) & (k > q + more - 1024)),
    **FP8_P,
)
faulty(
    "leak_between_sequences",
    "only token 133$",
    replace(CAST, keys=lambda start, stop: slice(start - start % 2, stop)),
    **CASTING,
)
faulty(
    "finite_mask", "masks with a finite value", replace(FLASH, masked=lambda x, visible: x - 1e4 * ~visible), **BF16_P
)
faulty(
    "finite_fill",
    "masks with a finite value",
    replace(FLASH, masked=lambda x, visible: x.where(visible, -1e4)),
    **BF16_P,
)
faulty("no_maximum", "subtracts no maximum", Attention(shift=torch.zeros_like), dtype=["float16"])
faulty(
    "maximum_starts_at_zero", "starts the maximum at 0$", replace(FP8, shift=lambda peak: peak.clamp_min(0)), **FP8_P
)
faulty(
    "small_rescale_skipped",
    "skips small rescalings",
    replace(FLASH, rescale=lambda f: torch.where(f > 0.97, 1.0, f)),
    **BF16_P,
)
faulty(
    "merge_in_base_2",
    "only the last (34|264) tokens",
    replace(CAST, chunk=256, shares=lambda lse: (lse * math.log(2)).softmax(0)),
    **CASTING,
)
faulty(
    "lse_in_base_2",
    "returns the log-sum-exp in base 2",
    replace(FP8, lse=lambda peak, total: (peak + total.log()) / math.log(2)),
    **FP8_P,
)
faulty(
    "diagonal_tile_unmasked",
    "only tokens 384 to (518|1028)$",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) | ((q + more >= 384) & (k // 16 == (q + more) // 16))),
    **HOPPER_P,
)
faulty(
    "lse_total_saturates",
    r"saturates at 4\.60517$",
    Attention(lse=lambda peak, total: peak + total.clamp_max(100).log()),
    on="float8_e4m3fnuz",
)
faulty(
    "first_key_of_long_sequences",
    "only the last (98|328) tokens",
    replace(FLASH, visible=lambda q, k, more: (k <= q + more) & ((k > 0) | (q < 192))),
    **BF16_P,
)
faulty(
    "key_64_counted_twice",
    "only the last 136 tokens",
    replace(FP8, logits=lambda x: put(x, (..., slice(64, 65)), x[..., 64:65] + math.log(2))),
    **HOPPER_P,
)
faulty(
    "extra_keys_off_by_one",
    "a query misses its own key",
    replace(FLASH, visible=lambda q, k, more: k <= q + max(more - 1, 0)),
    **BF16_P,
)
faulty(
    "key_offsets_from_queries", "uses cu_seqlens for cu_seqlens_k", w.rewired(FP8, key_offsets_from_queries), **FP8_P
)
faulty("excess_of_the_longest", "aligns the mask by another sequence", keys_of_the_longest, **BF16_P)
faulty("rescaled_after_adding", "only the last 162 tokens", replace(CAST, rescale=torch.square), **CASTING)
faulty("lone_queries_copy_v", "only the last token$", lone_queries_copy_v, **BF16_P)

faulty = shelf.of_kind("tails")
faulty(
    "last_rope_dimension",
    "leaves the last 1 of the channels out",
    w.given(CAST, q=lambda q: put(q, (..., -1), 0)),
    **CASTING,
)
faulty("heads_in_groups_of_8", says.UNWRITTEN, w.then(CAST, w.unwritten_tail(1, 8)), **CASTING)
faulty("last_value_column", "only the last column$", w.given(CAST, v=ix.repeated(-1, -1)), **CASTING)
faulty(
    "lone_key_of_last_tile",
    "only the last token$",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) & ~((k == len(k) - 1) & (k % 128 == 0) & (k > 0))),
    **FP8_P,
)

faulty = shelf.of_kind("index")
faulty("late_head", "only the last 64 heads", w.given(FLASH, v=ix.wrapped(1, 64)), **BF16_P)
faulty(
    "sequences_past_16",
    "only (sequences from 16 on|the last 3 tokens)",
    w.given(FLASH, cu_seqlens=lambda starts: starts[:17], cu_seqlens_k=lambda starts: starts[:17]),
    **BF16_P,
)
faulty("lse_by_place_in_sequence", "stores lse at a token's place in its sequence", of_the_first_sequence, **BF16_P)
faulty("value_512", "only (token 512|the last 8 tokens)$", w.given(FP8, v=ix.repeated(0, 512)), **FP8_P)
faulty("heads_stop_at_63", "only the last 64 heads", w.given(FLASH, q=ix.clamped(1, 63)), **BF16_P)

faulty = shelf.of_kind("strides")
faulty("v_stride", says.STRIDES, w.given(FLASH, v=w.as_if_contiguous), **BF16_P)

faulty = shelf.of_kind("memory")
faulty("reads_past_v", says.STALE, reads_a_whole_tile_of_v, **BF16_P)
faulty("values_of_the_last_call", says.EARLIER_CALL, w.remembering(FLASH, "v"), **BF16_P)
faulty("keeps_weighted_values", "only tiles from 132 on", keeps_weighted_values, **BF16_P)

shelf.record(
    undiagnosed="""rope_of_head_0 channel_128_of_keys finite_mask finite_fill no_maximum maximum_starts_at_zero
        small_rescale_skipped key_offsets_from_queries excess_of_the_longest lse_by_place_in_sequence
        values_of_the_last_call keeps_weighted_values""",
    misdiagnosed="excess_of_the_longest",
)
