"""The FP8 quantizer: its legal kernels, and the faults of its codes."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import AWAY, BFLOAT, FLUSH, HALF, MAX_224
from conformance.selfcheck.catalogue.kit import BF16, F16, Numerics, Shelf, s, says, w
from conformance.selfcheck.kernels.fp8 import Fp8Quant

VLLM_FLOOR = 1 / (448 * 512)
UNCLAMPED = Fp8Quant(clamp=lambda t, _: t)
FLOORED = Fp8Quant(guard=s.at_least(VLLM_FLOOR))
UP_TO_224 = Fp8Quant(limit=lambda _: 224.0, clamp=s.clamp_at(224))
NO_OPTIONS = ["scale", "group_size", "scale_ub", "pad_rows_to"]


def scale_in_bfloat16(amax: Tensor, most: float) -> Tensor:
    return (amax / most).to(BF16).float()


def negative_zero_kept(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.to(dtype).view(torch.uint8) | values.signbit().byte() << 7).view(dtype)


shelf = Shelf("fp8_quant")
shelf.legal("plain", Fp8Quant())
shelf.legal("reciprocals", Fp8Quant(scale_of=lambda amax, most: amax * (1 / most), divide=s.by_reciprocal))
shelf.legal(
    "inverse_scale_first", Fp8Quant(scale_of=lambda amax, most: 1 / (most / amax)), on="e4m3fn", without=["scale"]
)
shelf.legal("scale_floor", FLOORED, on="token group", numerics=Numerics(min_scale=VLLM_FLOOR))
shelf.legal("maximum_of_224", UP_TO_224, on="e4m3fnuz", numerics=MAX_224)
shelf.legal(
    "bfloat16_stages",
    Fp8Quant(scale_of=scale_in_bfloat16, divide=lambda x, scale: (x / scale.to(BF16)).to(BF16).float()),
    on="bfloat16",
    numerics=BFLOAT,
)
shelf.legal("flushing", Fp8Quant(load=s.flush_f32), on="e5m2", numerics=FLUSH)
shelf.legal("positive_zero", Fp8Quant(rounded=lambda t: t + 0.0, guard=s.at_least(s.TINY)), on="e5m2 e5m2fnuz")

faulty = shelf.of_kind("saturation")
faulty("no_saturation", says.UNSATURATED, UNCLAMPED, on="e5m2")
faulty("no_negative_saturation", says.UNSATURATED, Fp8Quant(clamp=torch.clamp_max), on="e4m3fnuz token bfloat16")
faulty("no_saturation_under_bound", says.UNSATURATED, UNCLAMPED, on="e5m2fnuz", without=["scale"])
faulty(
    "low_negative_clamp",
    "saturates at -384,",
    Fp8Quant(clamp=lambda t, most: t.clamp(-most * 6 / 7, most)),
    on="e4m3fn",
)
faulty(
    "unit_scale_skips_the_clamp",
    says.UNSATURATED,
    Fp8Quant().unless(lambda a: a["scale"] is not None and (a["scale"] == 1).all(), UNCLAMPED),
    on="e5m2",
)
faulty("clamps_before_scaling", "clamps x at ±65504$", Fp8Quant(load=s.saturated(65504)), on="bfloat16")
faulty(
    "bound_taken_for_amax",
    "takes scale_ub for amax",
    Fp8Quant(bounded=lambda amax, bound: amax * 0 + bound),
    on="group",
)
faulty(
    "clamp_of_the_other_sign",
    says.UNSATURATED,
    Fp8Quant(clamp=lambda t, most: torch.where(t < -2 * most, most, t.clamp(-most, most))),
    on="e4m3fnuz float32",
)
faulty(
    "one_step_under_the_maximum",
    "saturates at -?49152,",
    Fp8Quant(clamp=lambda t, most: t.clamp(-most * 0.9, most * 0.9)),
    on="e5m2fnuz group",
)

faulty = shelf.of_kind("zero")
faulty("zero_group", says.ZERO_SCALE, Fp8Quant(guard=s.same), on="e4m3fn group bfloat16")
faulty("zero_tensor", says.ZERO_SCALE, Fp8Quant(guard=s.same), on="tensor float16", without=NO_OPTIONS)
faulty(
    "reciprocal_overflows",
    "in a zero or tiny group is NaN or Inf",
    Fp8Quant(guard=s.replaced(0, 1.0), divide=s.by_reciprocal),
    on="token",
)
faulty("no_rows", "raises .* on an empty input", Fp8Quant(load=lambda x: x + 0 * x.nan_to_num().max()), on="token")

faulty = shelf.of_kind("rounding")
faulty("ties_away", says.TIES_AWAY, Fp8Quant(rounding=s.ties_away), legal_under=AWAY)
faulty(
    "ties_away_dynamic",
    says.TIES_AWAY,
    Fp8Quant(rounding=s.ties_away),
    on="e5m2 block bfloat16",
    without=["scale"],
    legal_under=AWAY,
)
faulty(
    "ties_away_in_bfloat16",
    says.TIES_AWAY,
    Fp8Quant(rounding=s.ties_away),
    on="e4m3fn token",
    numerics=BFLOAT,
    legal_under=replace(BFLOAT, ties="away"),
)
faulty("truncates", says.TRUNCATES, Fp8Quant(rounding=torch.trunc), on="e5m2fnuz", numerics=BFLOAT)
faulty(
    "through_float16",
    says.TWICE_F16,
    Fp8Quant(divide=s.quotient_through(F16)),
    on="e4m3fn",
    legal_under=HALF,
    without=NO_OPTIONS,
)
faulty("flushes", says.SUBNORMALS, Fp8Quant(rounded=s.flush_f16), on="e5m2 group", legal_under=FLUSH, without=["scale"])
faulty(
    "ties_toward_zero_if_negative",
    "rounds ties up",
    Fp8Quant(rounding=s.ties_up),
    on="e4m3fnuz group float32",
    numerics=HALF,
)
faulty("no_carry", says.NO_CARRY, Fp8Quant(clamp=s.no_carry), on="e4m3fn block float16", numerics=BFLOAT)
faulty(
    "coarse_reciprocal",
    "rounds the reciprocal to 15 bits",
    Fp8Quant(divide=lambda x, scale: x * s.to_bits(15)(1 / scale)),
    on="e4m3fn token bfloat16",
)
faulty(
    "one_row_truncates",
    says.TRUNCATES,
    Fp8Quant().unless(w.tokens(lambda m: m == 1), Fp8Quant(rounding=torch.trunc)),
    on="group",
)
faulty(
    "quotient_in_the_inputs_type",
    says.TWICE_BF16,
    Fp8Quant(divide=s.quotient_through(BF16)),
    on="e5m2fnuz bfloat16",
    legal_under=BFLOAT,
)
faulty(
    "nonzero_never_becomes_zero",
    r"magnitude is from \S+ to 0\.00097\d*$",
    Fp8Quant(rounding=lambda t: torch.where(t.abs() < 1, t.sign(), t.round())),
    on="token bfloat16",
)
faulty(
    "rounding_by_adding_half",
    "wrong only on ties|rounds ties away",
    Fp8Quant(rounding=lambda t: torch.where(t.abs() < 4, s.ties_away(t), t.round())),
    on="e4m3fn block",
)

faulty = shelf.of_kind("codes")
faulty(
    "least_code",
    r"magnitude is from 0\.00097\d* to 0\.00195\d*$",
    Fp8Quant(clamp=lambda t, most: s.flush(2.0**-9)(t).clamp(-most, most)),
    on="e4m3fn float16",
)
faulty(
    "one_input",
    r"only where x is 0\.0123456$",
    Fp8Quant(load=s.replaced(0.0123456, 0.0)),
    on="e4m3fn tensor float32",
    profile="full",
    where="m == 1024",
)

faulty = shelf.of_kind("fnuz")
faulty("undeclared_224", "saturates at -?224,", UP_TO_224, on="e4m3fnuz", legal_under=MAX_224)
faulty("clamps_fn_at_240", "saturates at -?240,", Fp8Quant(clamp=s.clamp_at(240)), on="e4m3fn")
faulty(
    "negative_zero_is_nan",
    "writes negative zero as 0x80",
    Fp8Quant(store=negative_zero_kept),
    on="e5m2fnuz",
    without=NO_OPTIONS,
)
faulty(
    "clamps_224_at_240",
    "does not saturate at 224$",
    Fp8Quant(limit=lambda _: 224.0, clamp=lambda t, _: t.clamp(-224, 448)),
    on="e4m3fnuz",
    numerics=MAX_224,
)
faulty("maximum_of_e5m2_fnuz", "saturates at -?49152,", Fp8Quant(clamp=s.clamp_at(49152)), on="e5m2fnuz group float16")
faulty(
    "least_subnormal_of_fn",
    r"magnitude is from 0\.0004[89]\d* to 0\.015\d*$",
    Fp8Quant(rounded=lambda t: torch.where(t.abs() < 2.0**-6, s.GRIDS["e4m3fn"].snap(t), t)),
    on="e4m3fnuz",
)

faulty = shelf.of_kind("narrow")
faulty(
    "scale_in_bfloat16",
    "rounds the scale to bfloat16",
    Fp8Quant(scale_of=scale_in_bfloat16),
    on="group",
    legal_under=BFLOAT,
)
faulty("amax_in_float16", "rounds amax to float16", Fp8Quant(amax=s.to_f16), on="e5m2 tensor bfloat16")
faulty(
    "reciprocal_in_float16",
    "rounds the reciprocal to float16",
    Fp8Quant(divide=lambda x, scale: x * s.GRIDS["float16"].snap(1 / scale)),
    on="e5m2 block",
    legal_under=HALF,
)

shelf.record(
    undiagnosed="""low_negative_clamp clamps_before_scaling bound_taken_for_amax no_rows no_carry coarse_reciprocal
        clamps_224_at_240 amax_in_float16 reciprocal_in_float16""",
)
