"""The AWQ mixture of experts: its legal kernels, and the faults of its arithmetic."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF, UNORDERED
from conformance.selfcheck.catalogue.kit import BF16, Numerics, Shelf, put, s, says, sums, w
from conformance.selfcheck.kernels.awq import Layer, Moe, both, unpack
from conformance.selfcheck.kernels.gguf import Int8Blocks

# One declaration for both dtypes, as a kernel that computes in its input's type would give.
OWN = Moe(stage="own").declaring(numerics=BFLOAT)
IN_F16 = OWN.declaring(numerics=HALF, dtype=["float16"])
IN_BF16 = OWN.declaring(numerics=BFLOAT, dtype=["bfloat16"])


def added_in_turn(slots: Tensor) -> Tensor:
    total = slots[:, 0]
    for slot in slots.unbind(1)[1:]:
        total = (total + slot).to(BF16).float()
    return total


def rows_of_zeros_skipped(**arguments: Any) -> Tensor:
    out, busy = OWN(**arguments), arguments["x"].any(1)
    return put(torch.empty_like(out), busy, out[busy])


def weight_before_the_gate(arguments: dict[str, Any]) -> dict[str, Any]:
    x, weights = arguments["x"], arguments["topk_weights"]
    return {"x": (x * weights).to(x.dtype), "topk_weights": torch.ones_like(weights)} if weights.shape[1] == 1 else {}


shelf = Shelf("awq_moe")
shelf.legal("plain", Moe())
shelf.legal("backwards", both(Layer(dot=sums.backwards), gate=lambda g: g / (1 + torch.exp(-g))), on="float16")
shelf.legal("float16_stages", IN_F16)
shelf.legal("stages_in_own_dtype", OWN)
shelf.legal("weight_before_second_product", IN_BF16.but(weight_first=True))
shelf.legal("slots_added_in_bfloat16", IN_BF16.but(combine=added_in_turn))
shelf.legal("offset_apart", IN_F16.layers(decode=lambda q, z, d: (q * d).half().float() - (z * d).half().float()))
shelf.legal("atomics", both(Layer(dot=sums.atomics(4))), on="bfloat16", numerics=UNORDERED)
shelf.legal("split_k_in_bfloat16", IN_BF16.layers(dot=sums.split_k(4, s.to_bf16)))
shelf.legal(
    "int8_activations",
    both(Layer(activations=Int8Blocks())),
    numerics=Numerics(activation_block=32),
    without=["expert_map"],
)

faulty = shelf.of_kind("saturation")
faulty("gate_clamped", "clamps the gate at ±10$", IN_BF16.but(gate=lambda g: silu(g.clamp(-10, 10))))
faulty("hidden_saturates", "clamps the hidden units at ±448$", IN_F16.but(hidden=s.saturated(448)), group_size=[32])
faulty(
    "large_gates_pass_a_table",
    "clamps the gate at -8$",
    IN_F16.but(gate=lambda g: torch.where(g < -8, silu(g.new_tensor(-8.0)), silu(g))),
)
faulty("hidden_clamped_at_100", "clamps the hidden units at ±100$", IN_BF16.but(hidden=s.saturated(100)))
faulty(
    "exponent_clamped_at_minus_5",
    "only where the gate is over 5$",
    Moe(gate=lambda g: torch.where(g > 5, g, silu(g))),
    on="float16",
)

faulty = shelf.of_kind("zero")
faulty(
    "lone_token_dropped",
    "only experts with one token",
    IN_BF16.unless(w.tokens(lambda m: m > 16), IN_BF16.but(served=lambda p: p[: len(p) * (len(p) > 1)])),
)
faulty("silent_tokens_unwritten", says.UNWRITTEN, rows_of_zeros_skipped, on="float16", numerics=HALF)
faulty("faint_hidden_skipped", "flushes small hidden units", Moe(hidden=s.flush(2.0**-10)), on="float16")

faulty = shelf.of_kind("rounding")
faulty(
    "subnormal_scales",
    "flushes subnormal scales",
    IN_F16.layers(scales=s.flush_f16),
    legal_under=replace(HALF, flush_subnormals=True),
)
faulty("truncates", says.TRUNCATES, Moe(store=s.cast_truncating))
faulty("truncates_in_bfloat16", says.TRUNCATES, IN_BF16.but(store=s.cast_truncating))
faulty(
    "int8_hidden_truncated",
    "truncates when it quantizes activations",
    Moe(second=Layer(activations=Int8Blocks(rounding=torch.trunc))),
    numerics=Numerics(activation_block=32),
)
faulty("negative_gates_dropped", "only where the gate is under -8$", IN_F16.but(gate=lambda g: silu(g) * (g > -8)))

faulty = shelf.of_kind("codes")
faulty("zero_point_of_zero", "only where the zero point is 0$", OWN.layers(zeros=lambda z: (unpack(z) - 1) % 16 + 1))
faulty(
    "zero_point_15",
    "only where the zero point is 15$",
    OWN.but(first=Layer(zeros=lambda z: unpack(z).clamp_max(14))),
    group_size=[-1],
)
faulty(
    "code_15", "only where the code is 15$", IN_BF16.layers(codes=lambda q: unpack(q).clamp_max(14)), group_size=[64]
)
faulty("scales_without_sign", "drops the sign of the scales", IN_F16.layers(scales=torch.abs))

faulty = shelf.of_kind("narrow")
faulty(
    "weights_in_bfloat16",
    "rounds the top-k weights to bfloat16",
    Moe().given(topk_weights=s.to_bf16),
    on="float16",
    legal_under=BFLOAT,
)
faulty("silu_overflows", says.OVERFLOW, Moe(gate=lambda g: g * g.exp() / (1 + g.exp())))
faulty("hidden_in_float16", says.OVERFLOW, IN_BF16.but(hidden=s.to_f16))
faulty("float16_accumulator", says.HALF_ACCUMULATOR, IN_F16.layers(dot=sums.running(16, s.to_f16)))
faulty("bfloat16_accumulator", says.ACCUMULATOR, IN_BF16.layers(dot=sums.running(8, s.to_bf16)))
faulty("undeclared_bfloat16", "rounds its stages to bfloat16", IN_F16.but(stage=BF16), legal_under=BFLOAT)
faulty("scales_through_bfloat16", "rounds the scales to bfloat16", IN_F16.layers(scales=s.to_bf16), legal_under=BFLOAT)
faulty(
    "magic_number_in_bfloat16",
    "adds 128 to the codes in bfloat16",
    both(Layer(decode=lambda q, zero, scale: ((q + 128) * scale).to(BF16) - ((zero + 128) * scale).to(BF16).float())),
    on="bfloat16",
    numerics=BFLOAT,
)
faulty(
    "gate_read_from_bfloat16",
    "rounds the gate to bfloat16",
    Moe(gate=lambda g: silu(g.to(BF16).float())),
    on="float16",
    legal_under=BFLOAT,
    numerics=HALF,
)
faulty(
    "sigmoid_by_a_coarse_table",
    "approximates the sigmoid",
    IN_F16.but(gate=lambda g: g * torch.sigmoid((g * 16).round() / 16)),
)

faulty = shelf.of_kind("scale")
faulty(
    "scales_floored", "floors the weights' scales", IN_BF16.layers(scales=lambda d: d.sign() * d.abs().clamp_min(1e-4))
)

faulty = shelf.of_kind("factor")
faulty("renormalizes", "renormalizes the top-k weights", Moe().given(topk_weights=lambda p: p / p.sum(1, keepdim=True)))
faulty("weights_twice", "applies the top-k weights twice", IN_F16.given(topk_weights=torch.square), group_size=[-1])
faulty(
    "no_weight_for_top_1",
    "ignores the top-k weights",
    Moe().given(topk_weights=lambda p: torch.ones_like(p) if p.shape[1] == 1 else p),
)
faulty("small_weights_skipped", r"skips top-k weights under 0\.001$", OWN.given(topk_weights=s.flush(1e-3)))
faulty("one_percent_high", r"output is 1\.(0099|01|010\d+)×", IN_BF16.then(lambda y: (y.float() * 1.01).to(y.dtype)))
faulty("gelu", "uses GELU in place of SiLU", OWN.but(gate=gelu))
faulty(
    "quick_sigmoid", "uses a hard sigmoid", IN_BF16.but(gate=lambda g: g * (g / 6 + 0.5).clamp(0, 1)), group_size=[64]
)
faulty("weights_sorted", "sorts the top-k weights", OWN.given(topk_weights=lambda p: p.sort(descending=True).values))
faulty("weights_clamped_to_one", "clamps the top-k weights at 1$", IN_F16.given(topk_weights=s.at_most(1)))
faulty("gate_of_swiglu_oai", r"scales the gate by 1\.05 in", IN_BF16.but(gate=lambda g: g * torch.sigmoid(1.05 * g)))
faulty(
    "mean_of_the_slots",
    "the wrong part of output is 2×",
    IN_F16.but(combine=lambda slots: slots.sum(1) * (slots.shape[1] / slots.any(-1).sum(1, keepdim=True).clamp_min(1))),
)
faulty(
    "scale_before_the_zero_point",
    "only where the scale is negative",
    IN_BF16.layers(decode=lambda q, zero, scale: q * scale - zero * scale.abs()),
)
faulty("weights_floored", "floors the top-k weights", IN_F16.given(topk_weights=s.at_least(1e-4)))
faulty("weight_before_the_gate", "applies the top-k weight to the input", IN_F16.rewired(weight_before_the_gate))

shelf.record(
    undiagnosed="""hidden_saturates large_gates_pass_a_table hidden_clamped_at_100 exponent_clamped_at_minus_5
        lone_token_dropped faint_hidden_skipped truncates_in_bfloat16 int8_hidden_truncated negative_gates_dropped
        zero_point_of_zero zero_point_15 code_15 bfloat16_accumulator magic_number_in_bfloat16 sigmoid_by_a_coarse_table
        scales_floored no_weight_for_top_1 small_weights_skipped quick_sigmoid gate_of_swiglu_oai
        scale_before_the_zero_point weights_floored""",
    misdiagnosed="bfloat16_accumulator",
)
