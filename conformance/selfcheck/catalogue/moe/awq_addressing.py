"""The AWQ mixture of experts: the faults of its packing, routing and memory."""

from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.kit import ix, put, s, says, sums, w
from conformance.selfcheck.catalogue.moe.awq import IN_BF16, IN_F16, OWN, shelf
from conformance.selfcheck.kernels.awq import Layer, Moe, both, plain_order, unpack


def gate_half_twice(x: Tensor) -> Tensor:
    return x[..., : x.shape[-1] // 2].repeat(1, 1, 2)


def halves_swapped(x: Tensor) -> Tensor:
    return x.roll(x.shape[-1] // 2, -1)


def first_slot_overwritten(slots: Tensor) -> Tensor:
    """Slot 0 stores where the others add, so a token that skips it adds to what was there."""
    return slots.sum(1) + torch.where(slots[:, 0].eq(0).all(-1, keepdim=True), torch.empty_like(slots[:, 0]), 0)


def last_expert_skipped(arguments: dict[str, Any]) -> dict[str, Any]:
    ids, experts = arguments["topk_ids"], len(arguments["w2"])
    return {"topk_ids": torch.where((ids == experts - 1) & (experts > 8), -1, ids)}


faulty = shelf.of_kind("packing")
faulty("linear_nibbles", "reads nibbles in plain order", both(Layer(codes=plain_order, zeros=plain_order)))
faulty("linear_zeros", "nibbles of w2_zeros in plain order", IN_BF16.but(second=Layer(zeros=plain_order)))
faulty("zeros_plus_one", "adds 1 to the zero points", both(Layer(zeros=lambda z: unpack(z) + 1)), group_size=[128])
faulty("one_group_a_tile", "uses one group for 64 rows", IN_F16.layers(group=lambda row, size: row // 64 * 64 // size))
faulty("group_edge", "only rows 31 mod 32 of w2", IN_BF16.but(second=Layer(group=lambda row, size: (row + 1) // size)))
faulty(
    "signed_top_nibble",
    "only columns 7 mod 8$",
    IN_BF16.layers(codes=lambda q: put(unpack(q), (..., slice(7, None, 8)), (q >> 28).float())),
)
faulty(
    "second_layer_first_group",
    "only groups of w2 from 4 on",
    IN_BF16.but(second=Layer(group=lambda row, size: row // size % 4)),
)
faulty(
    "zero_points_clamped_to_1",
    "only where the zero point is 0$",
    IN_F16.but(second=Layer(zeros=lambda z: unpack(z).clamp_min(1))),
)
faulty(
    "scales_prefetched_late",
    "only rows 0 to 7 mod 32 of w13",
    IN_BF16.but(first=Layer(group=lambda row, size: (row - 8) // size)),
)

faulty = shelf.of_kind("shards")
faulty("up_uses_gate_scales", "uses the gate's scales for up", Moe().given(w13_scales=gate_half_twice))
faulty(
    "gate_and_up_swapped",
    "swaps gate and up",
    OWN.given(w13=halves_swapped, w13_scales=halves_swapped, w13_zeros=halves_swapped),
)

faulty = shelf.of_kind("sentinel")
faulty(
    "minus_one_is_expert_0",
    "takes an id of -1 for expert 0$",
    OWN.given(topk_ids=s.at_least(0)),
    without=["expert_map"],
)
faulty("minus_one_wraps_in_map", "looks an id of -1 up in expert_map", Moe(local=lambda ids, table: table[ids]))
faulty(
    "map_as_offset",
    "takes local experts in order",
    Moe(local=lambda ids, table: torch.where((ids < 0) | (table[ids] < 0), -1, (table >= 0).cumsum(0)[ids] - 1)),
)
faulty(
    "map_applied_twice",
    "applies expert_map twice",
    IN_BF16.but(local=lambda ids, table: torch.where((ids < 0) | (table[ids] < 0), -1, table[table[ids]])),
)

faulty = shelf.of_kind("tails")
faulty("expert_capacity", "only the last 64 rows", IN_F16.but(served=lambda pairs: pairs[:64]))
faulty(
    "last_token_of_a_tile",
    "only the last row$",
    Moe(served=lambda pairs: pairs[:-1] if len(pairs) % 16 == 1 and len(pairs) > 1 else pairs),
)
faulty("four_slots_at_most", "sums only the first 4 slots", OWN.but(combine=lambda slots: slots[:, :4].sum(1)))
faulty("hidden_tail", "leaves the last 32 of N out", Moe(hidden=s.without_tail(64)))
faulty(
    "last_expert_skipped",
    "only (the last expert|expert 16)$",
    IN_BF16.rewired(last_expert_skipped),
    group_size=[128],
    without=["expert_map"],
)
faulty(
    "split_k_remainder", "leaves the last 32 of [KN] out", IN_BF16.layers(dot=sums.remainder_dropped), group_size=[32]
)
faulty(
    "one_term_twice",
    "the wrong part of output is 2×",
    IN_BF16.but(second=Layer(dot=sums.one_term_twice)),
    group_size=[128],
)
faulty("last_column_scale", says.LAST_COLUMN, IN_F16.given(w2_scales=ix.repeated(-1, -1)), group_size=[-1])
faulty(
    "full_tile_of_tokens_dropped",
    "only the last 16 rows",
    IN_F16.but(served=lambda pairs: pairs[:-16] if len(pairs) % 16 == 0 else pairs),
)
faulty(
    "last_zero_points",
    "only the last 8 columns",
    IN_BF16.but(second=Layer(zeros=lambda z: unpack(ix.repeated(1, -1)(z)))),
)

faulty = shelf.of_kind("index")
faulty("late_expert", "only experts from 32 on", OWN.but(source=lambda e: e % 32))
faulty("expert_5", "only expert 5$", Moe(source=lambda e: 4 if e == 5 else e), on="bfloat16", group_size=[32])
faulty(
    "groups_past_8",
    "only groups of w2 from 8 on",
    IN_F16.but(second=Layer(group=lambda row, size: row // size % 8)),
    group_size=[32],
)
faulty("ids_in_int8", "only experts from 128 on", IN_F16.given(topk_ids=lambda ids: ids.char().int()))
faulty("sixth_weight", "only slot 5$", IN_F16.given(topk_weights=ix.repeated(1, 5)))
faulty("experts_stop_at_255", "only experts from 256 on", IN_BF16.but(source=lambda e: min(e, 255)))
faulty("hidden_unit_1024", "only hidden unit 1024$", IN_F16.but(hidden=ix.repeated(1, 1024)))
faulty("token_64_of_an_expert", "only row 64$", IN_F16.layers(activations=ix.repeated(0, 64)))

shelf.faulty("row_stride", "strides", says.ROW_STRIDE, IN_F16.given(x=w.as_if_dense_rows))

faulty = shelf.of_kind("memory")
faulty("skipped_slots_stale", says.STALE, Moe(slots=torch.empty))
faulty("ids_of_the_last_call", says.EARLIER_CALL, IN_F16.remembering("topk_ids"))
faulty("first_slot_stores", says.STALE, IN_BF16.but(combine=first_slot_overwritten))

shelf.faulty("race", "race", says.RACE, Moe(first=Layer(dot=sums.racing(1024, 0.1))))

shelf.record(
    undiagnosed="""one_group_a_tile group_edge second_layer_first_group zero_points_clamped_to_1 scales_prefetched_late
        map_applied_twice last_expert_skipped groups_past_8 ids_in_int8 sixth_weight experts_stop_at_255
        hidden_unit_1024 ids_of_the_last_call first_slot_stores""",
    misdiagnosed="first_slot_stores",
)
