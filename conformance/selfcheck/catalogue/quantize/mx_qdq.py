"""The MX round trip."""

from dataclasses import replace
from typing import Any

import torch

from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH
from conformance.selfcheck.catalogue.kit import F16, Shelf, ix, s, says, w
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0


def qdq(**steps: Any) -> MxQdq:
    """With these steps in its quantizer."""
    return MxQdq(MxQuant(**steps))


shelf = Shelf("mx_qdq")
shelf.legal("plain", MxQdq())
shelf.legal("reciprocal", qdq(divide=s.by_reciprocal), on="mxfp4 even")
shelf.legal(
    "flushing",
    MxQdq(MxQuant(load=s.flush_f32), MxDequant(multiply=lambda q, scale: s.flush_f32(q * scale))),
    on="rceil",
    numerics=FLUSH,
)

faulty = shelf.of_kind("saturation")
faulty("no_saturation", says.UNSATURATED, qdq(clamp=torch.clamp_max), on="mxfp4 floor")
faulty(
    "negative_maximum",
    "saturates at -24,",
    qdq(clamp=lambda t, most: t.clamp(-24, most)),
    on="mxfp6_e3m2 floor float16",
)
faulty("top_rounds_to_480", says.UNSATURATED, qdq(clamp=s.clamp_at(480)), on="mxfp8_e4m3 even")
faulty(
    "results_clamped_to_float16",
    "saturates at -?655(04|36)$",
    MxQdq(dequantize=MxDequant(store=lambda x, dtype: x.clamp(-65504, 65504).to(dtype))),
    on="mxfp6_e2m3 bfloat16",
)
faulty(
    "never_over_the_input",
    "clamps the result at the row's amax",
    lambda x, format, scale_rule: MxQdq()(x, format, scale_rule).minimum(x.abs().amax(1, keepdim=True)),
    on="even",
)

faulty = shelf.of_kind("zero")
faulty(
    "zero_block_is_nan",
    "only where amax is 0$",
    qdq(bounded=lambda e: torch.where(e < -500, 128, e.clamp(-127, 127))),
    on="mxfp6_e3m2 bfloat16",
)
faulty(
    "constant_blocks_passed_through",
    "only in constant blocks",
    lambda x, format, scale_rule: torch.where(
        (x.unflatten(1, (-1, 32)).diff() == 0).all(-1).repeat_interleave(32, 1), x, MxQdq()(x, format, scale_rule)
    ),
    where="m > 0",
)
faulty(
    "faint_blocks_passed_through",
    "leaves values under 1e-07 unquantized",
    lambda x, format, scale_rule: torch.where(x.abs() < 1e-7, x, MxQdq()(x, format, scale_rule)),
    on="float32",
)

faulty = shelf.of_kind("rounding")
faulty("ties_up", "rounds ties up", qdq(rounding=s.ties_up), on="mxfp6_e2m3 even float16")
faulty(
    "ties_away_in_bfloat16",
    says.TIES_AWAY,
    qdq(rounding=s.ties_away),
    on="mxfp4",
    numerics=BFLOAT,
    legal_under=replace(BFLOAT, ties="away"),
)
faulty(
    "five_rounds_up",
    "magnitude is 5$",
    qdq(clamp=lambda t, most: torch.where(t.abs() == 5, 1.2 * t, t).clamp(-most, most)),
    on="mxfp4 rceil bfloat16",
)
faulty(
    "subnormal_inputs", "flushes subnormal inputs", qdq(load=s.flush_f16), on="mxfp4 ceil float16", legal_under=FLUSH
)
faulty("input_through_bfloat16", says.TWICE_BF16, qdq(load=s.to_bf16), on="mxfp6_e3m2 float16")
faulty(
    "small_negatives_round_down",
    "rounds small negative values down",
    qdq(rounding=lambda t: torch.where((t < 0) & (t > -0.5), -1.0, t.round())),
    on="mxfp8_e5m2",
)

faulty = shelf.of_kind("narrow")
faulty(
    "scale_in_float16",
    "rounds the scale to float16",
    MxQdq(dequantize=MxDequant(scale=lambda c: e8m0(c).to(F16).float())),
    on="float16",
)

faulty = shelf.of_kind("scale")
faulty("even_for_floor", "matches scale rule even", MxQdq().given(scale_rule=lambda _: "even"), on="mxfp8_e5m2 floor")
faulty("amax_without_abs", says.SIGNED_AMAX, qdq(magnitude=torch.relu), on="mxfp8_e4m3 ceil")
faulty("epsilon_in_amax", "floors amax at 1e-12", qdq(magnitude=lambda x: x.abs().clamp_min(1e-12)), on="mxfp4")
faulty(
    "lane_31",
    "amax over only the first 31 of a block",
    qdq(magnitude=s.abs_without(31, 32)),
    on="mxfp6_e2m3 rceil bfloat16",
    where="k % 64 == 0",
)
faulty(
    "negative_blocks_unscaled",
    "only in blocks that are all negative",
    qdq(magnitude=lambda x: torch.where((x < 0).all(-1, keepdim=True), x.abs().amin(-1, True), x.abs())),
)
faulty(
    "applied_twice",
    "rounds twice, first to e4m3fn",
    lambda x, format, scale_rule: MxQdq()(MxQdq()(x, "mxfp8_e4m3", "rceil"), format, scale_rule),
    on="mxfp6_e2m3 float32",
)
faulty("amax_by_its_high_byte", "matches scale rule floor", qdq(amax=s.to_bits(3, torch.trunc)), on="mxfp6_e2m3 even")

faulty = shelf.of_kind("packing")
faulty(
    "sign_restored_from_the_block",
    "only columns 31 mod 32$",
    MxQdq().then(s.edited(slice(31, None, 32), torch.abs)),
    on="ceil",
)

faulty = shelf.of_kind("tails")
faulty("last_rows_unwritten", says.UNWRITTEN, MxQdq().then(w.unwritten_tail(0, 4)), on="mxfp4 even bfloat16")
faulty("last_row_repeats", "only the last row$", MxQdq().given(x=ix.repeated(0, -1)), on="mxfp8_e4m3 rceil")
faulty(
    "lane_16_of_amax",
    "leaves lane 16 out of amax",
    qdq(magnitude=lambda x: ix.repeated(2, 16)(x.abs())),
    on="mxfp6_e3m2 ceil float16",
)

shelf.faulty("rows_past_255", "index", "only the last (3|774) rows", MxQdq().given(x=ix.wrapped(0, 256)))

shelf.faulty("unaligned", "strides", says.UNALIGNED, MxQdq().given(x=w.aligned_down), on="even")

shelf.faulty("in_place", "memory", "changed its input x$", w.scribbling(MxQdq(), "x"))

shelf.record(
    undiagnosed="""results_clamped_to_float16 never_over_the_input constant_blocks_passed_through
        faint_blocks_passed_through input_through_bfloat16 small_negatives_round_down scale_in_float16
        even_for_floor epsilon_in_amax negative_blocks_unscaled applied_twice lane_16_of_amax"""
)
