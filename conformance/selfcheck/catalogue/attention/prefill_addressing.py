"""MLA prefill: the faults of its masks, merges, indices and memory."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.attention.prefill import BF16_P, CAST, FLASH, FP8, FP8_HOPPER, WIDE, shelf
from conformance.selfcheck.catalogue.kit import ix, persistent, put, s, says, w
from conformance.selfcheck.kernels.attention import Attention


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
    return FLASH.but(visible=lambda query, key, _: key <= query + most)(**arguments)


def lone_queries_copy_v(query: Tensor, key: Tensor, more: int) -> Tensor:
    """A sequence of one query is taken to have one key."""
    return (key <= query + more) & ((len(query) > 1) | (key == more))


def of_the_first_sequence(**arguments: Any) -> Any:
    """The log-sum-exp is stored at a token's place in its sequence, not in the batch."""
    starts = arguments["cu_seqlens"]
    places = torch.arange(int(starts[-1])) - starts[:-1].repeat_interleave(starts.diff())
    return FLASH.then(lambda lse: put(torch.zeros_like(lse), places, lse), 1)(**arguments)


def reads_a_whole_tile_of_v(**arguments: Any) -> Any:
    v = arguments["v"]
    excess = w.beyond(v, min(-len(v) % 16, 1) * v.shape[2])
    return FLASH.then(lambda out: out + (0 * excess).sum())(**arguments)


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

    return FLASH.then(store)(**arguments)


faulty = shelf.of_kind("packing")
faulty(
    "last_two_heads_swapped",
    "only the last 2 heads",
    CAST.given(k=lambda k: put(k, (slice(None), slice(14, 16)), k[:, 14:16].flip(1))),
    where="heads == 16",
)
faulty("rope_of_head_0", "only heads from 1 on", FLASH.given(k=shared_rope))
faulty("channel_128_of_keys", "only channel 128 of k", CAST.given(k=ix.repeated(2, 128)))

faulty = shelf.of_kind("mask")
faulty("sees_next_key", "a query sees the next key", CAST.but(visible=lambda q, k, more: k <= q + more + 1))
faulty("misses_own_key", "a query misses its own key", FP8.but(visible=lambda q, k, more: (k < q + more) | (k == 0)))
faulty(
    "leak_at_tile_edge",
    "only (token 127|tokens 127 mod 128)$",
    FP8_HOPPER.but(visible=lambda q, k, more: k <= q + more + ((q + more) % 128 == 127)),
)
faulty(
    "drops_key_256",
    "only (token 256|the last (34|264) tokens)$",
    CAST.but(visible=lambda q, k, more: (k <= q + more) & (k != 256)),
)
faulty("top_left", "aligns the mask top left", Attention(visible=lambda q, k, more: k <= q))
faulty(
    "window_of_1024",
    "only the last 6 tokens",
    FP8.but(visible=lambda q, k, more: (k <= q + more) & (k > q + more - 1024)),
)
faulty("leak_between_sequences", "only token 133$", CAST.but(keys=lambda start, stop: slice(start - start % 2, stop)))
faulty("finite_mask", "masks with a finite value", FLASH.but(masked=lambda x, visible: x - 1e4 * ~visible))
faulty("finite_fill", "masks with a finite value", FLASH.but(masked=lambda x, visible: x.where(visible, -1e4)))
faulty("no_maximum", f"{says.NO_MAXIMUM}|an intermediate overflows", WIDE.but(shift=torch.zeros_like))
faulty("maximum_starts_at_zero", "starts the maximum at 0$", FP8.but(shift=s.at_least(0)))
faulty("small_rescale_skipped", "skips small rescalings", FLASH.but(rescale=lambda f: torch.where(f > 0.97, 1.0, f)))
faulty(
    "merge_in_base_2",
    "only the last (34|264) tokens",
    CAST.but(chunk=256, shares=lambda lse: (lse * math.log(2)).softmax(0)),
)
faulty(
    "lse_in_base_2",
    "returns the log-sum-exp in base 2",
    FP8.but(lse=lambda peak, total: (peak + total.log()) / math.log(2)),
)
faulty(
    "diagonal_tile_unmasked",
    "only tokens 384 to (518|1028)$",
    FP8_HOPPER.but(visible=lambda q, k, more: (k <= q + more) | ((q + more >= 384) & (k // 16 == (q + more) // 16))),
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
    FLASH.but(visible=lambda q, k, more: (k <= q + more) & ((k > 0) | (q < 192))),
)
faulty(
    "key_64_counted_twice",
    "only the last 136 tokens",
    FP8_HOPPER.but(logits=s.edited(slice(64, 65), lambda x: x + math.log(2))),
)
faulty(
    "extra_keys_off_by_one",
    "a query misses its own key",
    FLASH.but(visible=lambda q, k, more: k <= q + max(more - 1, 0)),
)
faulty("key_offsets_from_queries", "uses cu_seqlens for cu_seqlens_k", FP8.rewired(key_offsets_from_queries))
faulty("excess_of_the_longest", "aligns the mask by another sequence", keys_of_the_longest, **BF16_P)
faulty("rescaled_after_adding", "only the last 162 tokens", CAST.but(rescale=torch.square))
faulty("lone_queries_copy_v", "only the last token$", FLASH.but(visible=lone_queries_copy_v))

faulty = shelf.of_kind("tails")
faulty("last_rope_dimension", "leaves the last 1 of the channels out", CAST.given(q=s.edited(-1)))
faulty("heads_in_groups_of_8", says.UNWRITTEN, CAST.then(w.unwritten_tail(1, 8)))
faulty("last_value_column", says.LAST_COLUMN, CAST.given(v=ix.repeated(-1, -1)))
faulty(
    "lone_key_of_last_tile",
    "only the last token$",
    FP8.but(visible=lambda q, k, more: (k <= q + more) & ~((k == len(k) - 1) & (k % 128 == 0) & (k > 0))),
)

faulty = shelf.of_kind("index")
faulty("late_head", "only the last 64 heads", FLASH.given(v=ix.wrapped(1, 64)))
faulty(
    "sequences_past_16",
    "only (sequences from 16 on|the last 3 tokens)",
    FLASH.given(cu_seqlens=lambda starts: starts[:17], cu_seqlens_k=lambda starts: starts[:17]),
)
faulty("lse_by_place_in_sequence", "stores lse at a token's place in its sequence", of_the_first_sequence, **BF16_P)
faulty("value_512", "only (token 512|the last 8 tokens)$", FP8.given(v=ix.repeated(0, 512)))
faulty("heads_stop_at_63", "only the last 64 heads", FLASH.given(q=ix.clamped(1, 63)))

shelf.faulty("v_stride", "strides", says.STRIDES, FLASH.given(v=w.as_if_contiguous))

faulty = shelf.of_kind("memory")
faulty("reads_past_v", says.STALE, reads_a_whole_tile_of_v, **BF16_P)
faulty("values_of_the_last_call", says.EARLIER_CALL, FLASH.remembering("v"))
faulty("keeps_weighted_values", "only tiles from 132 on", keeps_weighted_values, **BF16_P)

shelf.record(
    undiagnosed="""rope_of_head_0 channel_128_of_keys finite_mask finite_fill maximum_starts_at_zero
        small_rescale_skipped key_offsets_from_queries excess_of_the_longest lse_by_place_in_sequence
        values_of_the_last_call keeps_weighted_values""",
    misdiagnosed="finite_mask finite_fill excess_of_the_longest",
)
