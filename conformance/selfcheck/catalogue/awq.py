"""The AWQ mixture of experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.awq import Layer, Moe, unpack
from conformance.selfcheck.kernels.gguf import Int8Blocks
from conformance.selfcheck.kernels.steps import BF16, F16
from conformance.selfcheck.shelf import Shelf

HALF: dict[str, Any] = {"numerics": Numerics(intermediates="float16"), "dtype": ["float16"]}
BFLOAT: dict[str, Any] = {"numerics": Numerics(intermediates="bfloat16"), "dtype": ["bfloat16"]}
# One declaration for both dtypes, as a kernel that computes in its input's type would give.
OWN: dict[str, Any] = {"numerics": Numerics(intermediates="bfloat16")}
NARROW = Moe(stage="own")


def both(layer: Layer, **steps: Any) -> Moe:
    return Moe(layer, layer, **steps)


def added_in_turn(slots: Tensor) -> Tensor:
    total = slots[:, 0]
    for slot in slots.unbind(1)[1:]:
        total = (total + slot).to(BF16).float()
    return total


def gate_half_twice(x: Tensor) -> Tensor:
    return x[..., : x.shape[-1] // 2].repeat(1, 1, 2)


def halves_swapped(x: Tensor) -> Tensor:
    return x.roll(x.shape[-1] // 2, -1)


moe = Shelf("awq_moe")
moe.legal("plain", Moe())
moe.legal("backwards", both(Layer(dot=sums.backwards), gate=lambda g: g / (1 + torch.exp(-g))), dtype=["float16"])
moe.legal("float16_stages", NARROW, **HALF)
moe.legal("stages_in_own_dtype", NARROW, **OWN)
moe.legal("weight_before_second_product", Moe(stage="own", weight_first=True), **BFLOAT)
moe.legal("slots_added_in_bfloat16", Moe(stage="own", combine=added_in_turn), **BFLOAT)
moe.legal(
    "offset_apart",
    both(Layer(decode=lambda q, z, d: (q * d).half().float() - (z * d).half().float()), stage=F16),
    **HALF,
)
moe.legal("atomics", both(Layer(dot=sums.atomics(4))), numerics=Numerics(deterministic=False), dtype=["bfloat16"])
moe.legal("split_k_in_bfloat16", both(Layer(dot=sums.split_k(4, s.through(BF16))), stage="own"), **BFLOAT)
moe.legal(
    "int8_activations",
    both(Layer(activations=Int8Blocks())),
    numerics=Numerics(activation_block=32),
    without=["expert_map"],
)

moe.faulty(
    "linear_nibbles",
    "packing",
    "nibble",
    both(Layer(codes=lambda q: unpack(q, tuple(range(8))), zeros=lambda z: unpack(z, tuple(range(8))))),
)
moe.faulty(
    "linear_zeros",
    "packing",
    "zero.*nibble|nibble.*zero",
    Moe(second=Layer(zeros=lambda z: unpack(z, tuple(range(8)))), stage="own"),
    **BFLOAT,
)
moe.faulty(
    "zeros_plus_one", "packing", "adds 1 to the zero", both(Layer(zeros=lambda z: unpack(z) + 1)), group_size=[128]
)
moe.faulty(
    "zero_point_of_zero",
    "codes",
    "zero point",
    both(Layer(zeros=lambda z: (unpack(z) - 1) % 16 + 1), stage="own"),
    **OWN,
)
moe.faulty(
    "one_group_a_tile",
    "packing",
    "group",
    both(Layer(group=lambda row, size: row // 64 * 64 // size), stage="own"),
    **HALF,
)
moe.faulty(
    "group_edge",
    "packing",
    "group",
    Moe(second=Layer(group=lambda row, size: (row + 1) // size), stage="own"),
    **BFLOAT,
)
moe.faulty("up_uses_gate_scales", "shards", "gate's scales", w.given(Moe(), w13_scales=gate_half_twice))
moe.faulty(
    "gate_and_up_swapped",
    "shards",
    "swaps gate and up",
    w.given(NARROW, w13=halves_swapped, w13_scales=halves_swapped, w13_zeros=halves_swapped),
    **OWN,
)
moe.faulty("renormalizes", "factor", "renormaliz", w.given(Moe(), topk_weights=lambda p: p / p.sum(1, keepdim=True)))
moe.faulty("weights_twice", "factor", "twice", w.given(NARROW, topk_weights=torch.square), group_size=[-1], **HALF)
moe.faulty(
    "no_weight_for_top_1",
    "factor",
    "ignores the top-k",
    w.given(Moe(), topk_weights=lambda p: torch.ones_like(p) if p.shape[1] == 1 else p),
)
moe.faulty("small_weights_skipped", "factor", "small|weight", w.given(NARROW, topk_weights=s.flush(1e-3)), **OWN)
moe.faulty(
    "weights_in_bfloat16", "narrow", "16-bit|bfloat16", w.given(Moe(), topk_weights=s.through(BF16)), dtype=["float16"]
)
moe.faulty(
    "one_percent_high", "factor", r"1\.0[01]\d*×", w.then(NARROW, lambda y: (y.float() * 1.01).to(y.dtype)), **BFLOAT
)
moe.faulty("gelu", "factor", "GELU", Moe(gate=gelu, stage="own"), **OWN)
moe.faulty("gate_clamped", "saturation", "clamp", Moe(gate=lambda g: silu(g.clamp(-10, 10)), stage="own"), **BFLOAT)
moe.faulty("silu_overflows", "narrow", "NaN or Inf|overflow", Moe(gate=lambda g: g * g.exp() / (1 + g.exp())))
moe.faulty("hidden_in_float16", "narrow", "NaN or Inf|overflow", Moe(hidden=s.through(F16), stage="own"), **BFLOAT)
moe.faulty(
    "float16_accumulator",
    "narrow",
    "NaN or Inf|overflow|partial sums",
    both(Layer(dot=sums.running(16, s.through(F16))), stage="own"),
    **HALF,
)
moe.faulty(
    "bfloat16_accumulator",
    "narrow",
    "accumulator|partial sums",
    both(Layer(dot=sums.running(8, s.through(BF16))), stage="own"),
    **BFLOAT,
)
moe.faulty("undeclared_bfloat16", "narrow", "16-bit", Moe(stage=BF16), **HALF)
moe.faulty("subnormal_scales", "rounding", says.SUBNORMALS, both(Layer(scales=s.flush(2.0**-14)), stage="own"), **HALF)
moe.faulty("truncates", "rounding", says.TRUNCATES, Moe(store=s.cast_with(torch.trunc)))
moe.faulty(
    "truncates_in_bfloat16", "rounding", says.TRUNCATES, Moe(stage="own", store=s.cast_with(torch.trunc)), **BFLOAT
)
moe.faulty("late_expert", "index", "expert", Moe(source=lambda e: e % 32, stage="own"), **OWN)
moe.faulty(
    "expert_5", "index", "expert 5", Moe(source=lambda e: 4 if e == 5 else e), group_size=[32], dtype=["bfloat16"]
)
moe.faulty(
    "expert_capacity",
    "tails",
    "last .*rows|rows \\d+ to|expert",
    Moe(served=lambda pairs: pairs[:64], stage="own"),
    **HALF,
)
moe.faulty(
    "last_token_of_a_tile",
    "tails",
    "row|expert",
    Moe(served=lambda pairs: pairs[:-1] if len(pairs) % 16 == 1 and len(pairs) > 1 else pairs),
)
moe.faulty("four_slots_at_most", "tails", "slot", Moe(combine=lambda slots: slots[:, :4].sum(1), stage="own"), **OWN)
moe.faulty("hidden_tail", "tails", "tail|last \\d+", Moe(hidden=s.without_tail(64)))
moe.faulty(
    "minus_one_is_expert_0",
    "sentinel",
    "-1",
    w.given(NARROW, topk_ids=lambda ids: ids.clamp_min(0)),
    without=["expert_map"],
    **OWN,
)
moe.faulty("minus_one_wraps_in_map", "sentinel", "-1", Moe(local=lambda ids, table: table[ids]))
moe.faulty(
    "map_as_offset",
    "sentinel",
    "expert_map",
    Moe(local=lambda ids, table: torch.where((ids < 0) | (table[ids] < 0), -1, (table >= 0).cumsum(0)[ids] - 1)),
)
moe.faulty("skipped_slots_stale", "memory", says.STALE, Moe(slots=torch.empty))
moe.faulty("row_stride", "strides", says.LAYOUT, w.given(NARROW, x=w.as_if_dense_rows), **HALF)
moe.faulty("race", "race", says.RACE, Moe(first=Layer(dot=sums.racing(1024, 0.1))))
