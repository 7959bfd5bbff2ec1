"""The AWQ mixture of experts: the faults of its packing, routing and memory."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.moe.awq import IN_BF16, IN_F16, NARROW, OWN, shelf
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.awq import Layer, Moe, both, plain_order, unpack
from conformance.selfcheck.kernels.steps import put


def gate_half_twice(x: Tensor) -> Tensor:
    return x[..., : x.shape[-1] // 2].repeat(1, 1, 2)


def halves_swapped(x: Tensor) -> Tensor:
    return x.roll(x.shape[-1] // 2, -1)


def first_slot_overwritten(slots: Tensor) -> Tensor:
    """Slot 0 stores where the others add, so a token that skips it adds to what was there."""
    return slots.sum(1) + torch.where(slots[:, 0].eq(0).all(-1, keepdim=True), torch.empty_like(slots[:, 0]), 0)


faulty = shelf.of_kind("packing")
faulty("linear_nibbles", "reads nibbles in plain order", both(Layer(codes=plain_order, zeros=plain_order)))
faulty(
    "linear_zeros", "nibbles of w2_zeros in plain order", Moe(second=Layer(zeros=plain_order), stage="own"), **IN_BF16
)
faulty("zeros_plus_one", "adds 1 to the zero points", both(Layer(zeros=lambda z: unpack(z) + 1)), group_size=[128])
faulty(
    "one_group_a_tile",
    "uses one group for 64 rows",
    both(Layer(group=lambda row, size: row // 64 * 64 // size), stage="own"),
    **IN_F16,
)
faulty(
    "group_edge",
    "only rows 31 mod 32 of w2",
    Moe(second=Layer(group=lambda row, size: (row + 1) // size), stage="own"),
    **IN_BF16,
)
faulty(
    "signed_top_nibble",
    "only columns 7 mod 8$",
    both(Layer(codes=lambda q: put(unpack(q), (..., slice(7, None, 8)), (q >> 28).float())), stage="own"),
    **IN_BF16,
)
faulty(
    "second_layer_first_group",
    "only groups of w2 from 4 on",
    Moe(second=Layer(group=lambda row, size: row // size % 4), stage="own"),
    **IN_BF16,
)
faulty(
    "zero_points_clamped_to_1",
    "only where the zero point is 0$",
    Moe(second=Layer(zeros=lambda z: unpack(z).clamp_min(1)), stage="own"),
    **IN_F16,
)
faulty(
    "scales_prefetched_late",
    "only rows 0 to 7 mod 32 of w13",
    Moe(first=Layer(group=lambda row, size: (row - 8) // size), stage="own"),
    **IN_BF16,
)

faulty = shelf.of_kind("shards")
faulty("up_uses_gate_scales", "uses the gate's scales for up", w.given(Moe(), w13_scales=gate_half_twice))
faulty(
    "gate_and_up_swapped",
    "swaps gate and up",
    w.given(NARROW, w13=halves_swapped, w13_scales=halves_swapped, w13_zeros=halves_swapped),
    **OWN,
)

faulty = shelf.of_kind("sentinel")
faulty(
    "minus_one_is_expert_0",
    "takes an id of -1 for expert 0$",
    w.given(NARROW, topk_ids=lambda ids: ids.clamp_min(0)),
    without=["expert_map"],
    **OWN,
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
    replace(NARROW, local=lambda ids, table: torch.where((ids < 0) | (table[ids] < 0), -1, table[table[ids]])),
    **IN_BF16,
)

faulty = shelf.of_kind("tails")
faulty("expert_capacity", "only the last 64 rows", Moe(served=lambda pairs: pairs[:64], stage="own"), **IN_F16)
faulty(
    "last_token_of_a_tile",
    "only the last row$",
    Moe(served=lambda pairs: pairs[:-1] if len(pairs) % 16 == 1 and len(pairs) > 1 else pairs),
)
faulty(
    "four_slots_at_most",
    "sums only the first 4 slots",
    Moe(combine=lambda slots: slots[:, :4].sum(1), stage="own"),
    **OWN,
)
faulty("hidden_tail", "leaves the last 32 of N out", Moe(hidden=s.without_tail(64)))
faulty(
    "last_expert_skipped",
    "only (the last expert|expert 16)$",
    w.rewired(
        NARROW,
        lambda a: {
            "topk_ids": torch.where((a["topk_ids"] == len(a["w2"]) - 1) & (len(a["w2"]) > 8), -1, a["topk_ids"])
        },
    ),
    group_size=[128],
    without=["expert_map"],
    **IN_BF16,
)
faulty(
    "split_k_remainder",
    "leaves the last 32 of [KN] out",
    both(Layer(dot=sums.remainder_dropped), stage="own"),
    group_size=[32],
    **IN_BF16,
)
faulty(
    "one_term_twice",
    "the wrong part of output is 2×",
    Moe(second=Layer(dot=sums.one_term_twice), stage="own"),
    group_size=[128],
    **IN_BF16,
)
faulty(
    "last_column_scale",
    "only the last column$",
    w.given(NARROW, w2_scales=ix.repeated(-1, -1)),
    group_size=[-1],
    **IN_F16,
)
faulty(
    "full_tile_of_tokens_dropped",
    "only the last 16 rows",
    replace(NARROW, served=lambda pairs: pairs[:-16] if len(pairs) % 16 == 0 else pairs),
    **IN_F16,
)
faulty(
    "last_zero_points",
    "only the last 8 columns",
    Moe(second=Layer(zeros=lambda z: unpack(ix.repeated(1, -1)(z))), stage="own"),
    **IN_BF16,
)

faulty = shelf.of_kind("index")
faulty("late_expert", "only experts from 32 on", Moe(source=lambda e: e % 32, stage="own"), **OWN)
faulty("expert_5", "only expert 5$", Moe(source=lambda e: 4 if e == 5 else e), on="bfloat16", group_size=[32])
faulty(
    "groups_past_8",
    "only groups of w2 from 8 on",
    Moe(second=Layer(group=lambda row, size: row // size % 8), stage="own"),
    group_size=[32],
    **IN_F16,
)
faulty("ids_in_int8", "only experts from 128 on", w.given(NARROW, topk_ids=lambda ids: ids.char().int()), **IN_F16)
faulty("sixth_weight", "only slot 5$", w.given(NARROW, topk_weights=ix.repeated(1, 5)), **IN_F16)
faulty("experts_stop_at_255", "only experts from 256 on", replace(NARROW, source=lambda e: min(e, 255)), **IN_BF16)
faulty("hidden_unit_1024", "only hidden unit 1024$", replace(NARROW, hidden=ix.repeated(1, 1024)), **IN_F16)
faulty("token_64_of_an_expert", "only row 64$", both(Layer(activations=ix.repeated(0, 64)), stage="own"), **IN_F16)

faulty = shelf.of_kind("strides")
faulty("row_stride", says.ROW_STRIDE, w.given(NARROW, x=w.as_if_dense_rows), **IN_F16)

faulty = shelf.of_kind("memory")
faulty("skipped_slots_stale", says.STALE, Moe(slots=torch.empty))
faulty("ids_of_the_last_call", says.EARLIER_CALL, w.remembering(NARROW, "topk_ids"), **IN_F16)
faulty("first_slot_stores", says.STALE, replace(NARROW, combine=first_slot_overwritten), **IN_BF16)

faulty = shelf.of_kind("race")
faulty("race", says.RACE, Moe(first=Layer(dot=sums.racing(1024, 0.1))))

shelf.record(
    undiagnosed="""one_group_a_tile group_edge second_layer_first_group zero_points_clamped_to_1
        scales_prefetched_late map_applied_twice last_expert_skipped groups_past_8 ids_in_int8 sixth_weight
        experts_stop_at_255 hidden_unit_1024 ids_of_the_last_call first_slot_stores""",
    misdiagnosed="group_edge hidden_unit_1024 first_slot_stores",
)
