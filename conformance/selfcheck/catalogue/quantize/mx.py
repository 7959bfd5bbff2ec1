"""The MX quantizer."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import AWAY, BFLOAT, FLUSH, HALF, NO_LEAST_SCALE
from conformance.selfcheck.catalogue.kit import BF16, F16, Numerics, Shelf, ix, s, says, w
from conformance.selfcheck.kernels.mx import MxQuant, floor_log2, shared_exponent


def by_float_log2(amax: Tensor, grid: s.Grid, rule: str) -> Tensor:
    return torch.log2(amax).floor().clamp(-300, 300).int() - floor_log2(torch.tensor(grid.greatest))


def even_with_fp4_mantissa(amax: Tensor, grid: s.Grid, rule: str) -> Tensor:
    return shared_exponent(amax, s.Grid(1, grid.least_exponent, grid.greatest), rule)


def just_above(amax: Tensor) -> Tensor:
    return amax.nextafter(amax * 2)


def without_sticky_bits(amax: Tensor) -> Tensor:
    """Under `ceil`, looks at the ten highest bits of the mantissa alone."""
    return s.to_bits(11, torch.trunc)(amax)


def by_exponent_field(amax: Tensor) -> Tensor:
    """Reads the exponent field of a float16 amax, which is 0 for all its subnormals."""
    return torch.where((amax > 0) & (floor_log2(amax) < -14), 2.0**-15, amax)


shelf = Shelf("mx_quant")
shelf.legal("plain", MxQuant())
shelf.legal("reciprocal", MxQuant(divide=s.by_reciprocal), on="mxfp4 mxfp6_e3m2")
shelf.legal("positive_zero", MxQuant(rounded=lambda t: t + 0.0), on="even rceil")
shelf.legal(
    "unit_scale_for_zeros", MxQuant(bounded=lambda e: torch.where(e < -500, 0, e.clamp(-127, 127))), on="mxfp8_e4m3"
)
shelf.legal("least_scale_code_1", MxQuant(bounded=lambda e: e.clamp(-126, 127)), on="mxfp4", numerics=NO_LEAST_SCALE)
shelf.legal("amax_in_one_bit", MxQuant(exponent=even_with_fp4_mantissa), on="even", numerics=Numerics(amax_bits=1))
shelf.legal("flushing", MxQuant(load=s.flush_f32), on="floor", numerics=FLUSH)
shelf.legal("divides_in_bfloat16", MxQuant(divide=s.quotient_through(BF16)), on="bfloat16", numerics=BFLOAT)

faulty = shelf.of_kind("saturation")
faulty("wraps", says.UNSATURATED, MxQuant(clamp=lambda t, most: t), on="mxfp6_e2m3")
faulty("e3m2_clamped_at_24", "saturates at -?24,", MxQuant(clamp=s.clamp_at(24)), on="mxfp6_e3m2 even")
faulty(
    "sign_lost_on_saturation",
    says.UNSATURATED,
    MxQuant(clamp=lambda t, most: torch.where(t.abs() > most, most, t)),
    on="mxfp8_e5m2 floor",
)

faulty = shelf.of_kind("zero")
faulty(
    "exponent_wraps",
    "exponent is 255 too high",
    MxQuant(bounded=lambda e: torch.where(e < -127, 128, e.clamp_max(127))),
)
faulty("amax_floored", "floors amax at 1e-12", MxQuant(amax=s.at_least(1e-12)), on="mxfp8_e4m3 bfloat16")

faulty = shelf.of_kind("rounding")
faulty("ties_away", says.TIES_AWAY, MxQuant(rounding=s.ties_away), on="mxfp4", legal_under=AWAY)
faulty(
    "ties_toward_zero", "rounds ties toward zero", MxQuant(rounding=s.ties_toward_zero), on="mxfp6_e3m2 rceil bfloat16"
)
faulty(
    "quarter_rounds_up",
    r"magnitude is 0\.25$",
    MxQuant(clamp=lambda t, most: torch.where(t.abs() == 0.25, t * 2, t).clamp(-most, most)),
    on="mxfp4 even",
)
faulty("through_float16", says.TWICE_F16, MxQuant(divide=s.quotient_through(F16)), on="mxfp8_e4m3", legal_under=HALF)
faulty("flushes_elements", says.SUBNORMALS, MxQuant(rounded=s.flush_f16), on="mxfp8_e5m2", legal_under=FLUSH)
faulty(
    "least_element_flushed",
    r"magnitude is from 0\.031\d* to 0\.093\d*$",
    MxQuant(rounded=s.flush(0.07)),
    on="mxfp6_e3m2 rceil float32",
)
faulty("no_carry", says.NO_CARRY, MxQuant(clamp=s.no_carry), on="mxfp8_e4m3 ceil bfloat16")
faulty(
    "rounds_through_e4m3",
    "rounds twice, first to e4m3fn",
    MxQuant(clamp=lambda t, most: s.to_e4m3(t.clamp(-most, most))),
    on="mxfp4 bfloat16",
)
faulty("rounds_before_scaling", "rounds x to float16", MxQuant(load=s.to_f16), on="mxfp8_e4m3 bfloat16")

faulty = shelf.of_kind("codes")
faulty(
    "exponent_floor_126",
    r"amax is from \S+ to 4\.[0-6]\d*e-38",
    MxQuant(bounded=lambda e: e.clamp(-126, 127)),
    on="bfloat16",
    legal_under=NO_LEAST_SCALE,
)
faulty(
    "exponent_capped",
    r"amax is from 8\.5\d*e\+37 to 3\.[34]\d*e\+38",
    MxQuant(bounded=lambda e: e.clamp(-127, 124)),
    on="mxfp4 ceil bfloat16",
)
faulty(
    "sign_of_rounded_up_subnormal",
    r"magnitude is from 0\.062\d* to 0\.18[67]\d*$",
    MxQuant(rounded=s.replaced(-0.125, 0.125)),
    on="mxfp6_e2m3 ceil",
)
faulty(
    "bias_added_before_the_clamp",
    r"amax is (from 2\d\S* to )?(2\d|3[01])(\.\d+)?$",
    MxQuant(bounded=lambda e: e.clamp(-127, 127).masked_fill(e == 0, 1)),
    on="mxfp6_e3m2 floor bfloat16",
)
faulty(
    "reciprocal_of_the_top_scale",
    r"amax is from (7\.9|8\.0)\d*e\+36 to 3\.[34]\d*e\+38",
    MxQuant(divide=lambda x, scale: x * s.flush(2.0**-120)(1 / scale)),
    on="mxfp4 rceil",
)

shelf.faulty("clamps_at_240", "fnuz", "saturates at -?240,", MxQuant(clamp=s.clamp_at(240)), on="mxfp8_e4m3")

faulty = shelf.of_kind("scale")
faulty("float_log2", r"mantissa is 1\.99999\d+$", MxQuant(exponent=by_float_log2), on="floor")
faulty("ceil_for_rceil", "matches scale rule ceil", MxQuant().given(scale_rule=lambda _: "ceil"), on="rceil")
faulty(
    "floor_for_even",
    "matches scale rule floor",
    MxQuant().given(scale_rule=lambda _: "floor"),
    on="mxfp8_e4m3 even",
    numerics=BFLOAT,
)
faulty(
    "even_with_fp4_mantissa",
    r"mantissa is from 1\.(7[5-9]|8)\d* to 1\.9[23]\d*$",
    MxQuant(exponent=even_with_fp4_mantissa),
    on="even",
    legal_under=Numerics(amax_bits=1),
)
faulty("ceil_of_exact_power", "mantissa is 1$", MxQuant(amax=just_above), on="ceil float16")
faulty("rceil_of_exact_maximum", r"mantissa is 1\.875$", MxQuant(amax=just_above), on="mxfp6_e2m3 rceil bfloat16")
faulty(
    "even_tie_down", r"mantissa is 1\.875$", MxQuant(amax=lambda amax: amax.nextafter(amax / 2)), on="mxfp8_e5m2 even"
)
faulty(
    "amax_in_bfloat16",
    r"mantissa is from 1\.99[6-9]\d* to 1\.999\d*$",
    MxQuant(magnitude=lambda x: x.abs().to(BF16).float()),
    on="floor float16",
    numerics=BFLOAT,
)
faulty(
    "amax_misses_last_lane",
    "amax over only the first 31 of a block",
    MxQuant(magnitude=s.abs_without(31)),
    on="mxfp6_e3m2",
)
faulty(
    "emax_of_e4m3",
    "exponent is 1 too high",
    MxQuant(exponent=lambda amax, grid, rule: shared_exponent(amax, replace(grid, greatest=240.0), rule)),
    on="mxfp8_e4m3 floor float32",
)
faulty(
    "even_threshold",
    r"mantissa is from 1\.875 to 1\.8[78]\d*$",
    MxQuant(amax=lambda amax: amax * 0.99),
    on="mxfp6_e3m2 even float16",
)
faulty(
    "amax_of_half_a_block",
    "amax over only the first 16 of a block",
    MxQuant(magnitude=s.abs_without(16)),
    on="mxfp4 rceil float32",
)
faulty("ceil_of_ten_bits", r"mantissa is (from \S+ to )?1\.000\d+$", MxQuant(amax=without_sticky_bits), on="ceil")
faulty("subnormal_amax", r"amax is from \S+ to 3\.0\d*e-05", MxQuant(amax=by_exponent_field), on="float16")
faulty(
    "blocks_of_64",
    "takes amax over 64 elements",
    MxQuant(amax=lambda amax: torch.maximum(amax, amax.roll(-1, 1))),
    on="mxfp8_e5m2 rceil",
)
faulty("rules_swapped", "matches scale rule rceil", MxQuant().given(scale_rule=lambda _: "rceil"), on="mxfp8_e5m2 even")
faulty(
    "exponent_within_float16",
    "clamps the exponent at -24$",
    MxQuant(bounded=lambda e: e.clamp(-24, 15)),
    on="mxfp8_e5m2 float16",
)
faulty(
    "headroom_at_the_maximum",
    r"mantissa is 1\.75$",
    MxQuant(amax=lambda amax: amax.double().mul(1 + 2.0**-20).float()),
    on="mxfp6_e3m2 rceil bfloat16",
)
faulty(
    "exponent_of_the_even_row",
    says.ODD_ROWS,
    MxQuant(bounded=lambda e: ix.evens(0)(e.clamp(-127, 127))),
    on="mxfp6_e2m3 float32",
)

faulty = shelf.of_kind("packing")
faulty("nibbles_swapped", says.NIBBLES, MxQuant(codes=s.swap_pairs), on="mxfp4")
faulty(
    "third_code_loses_a_bit",
    "only columns 2 mod 4$",
    MxQuant(codes=s.edited(slice(2, None, 4), lambda c: c & 47)),
    on="mxfp6_e2m3 float32",
)
faulty("last_code_repeats", says.LAST_COLUMN, MxQuant(codes=ix.repeated(1, -1)), on="mxfp6_e2m3 ceil float32")

faulty = shelf.of_kind("tails")
faulty("odd_block_unwritten", says.UNWRITTEN, MxQuant().then(w.unwritten_tail(1, 2), output=1), on="mxfp8_e5m2")

faulty = shelf.of_kind("index")
faulty("blocks_past_64", "only the last 65 blocks", MxQuant().given(x=ix.wrapped(1, 2048)), on="mxfp8_e4m3")
faulty("long_rows_wrap", "only the last (block|32 columns)$", MxQuant().given(x=ix.wrapped(1, 4096)), on="mxfp6_e3m2")
faulty(
    "block_32_of_a_row",
    "only block 32$",
    MxQuant(bounded=lambda e: ix.repeated(1, 32)(e.clamp(-127, 127))),
    on="mxfp8_e4m3",
)

faulty = shelf.of_kind("strides")
faulty("row_stride", says.ROW_STRIDE, MxQuant().given(x=w.as_if_dense_rows), on="mxfp6_e2m3")
faulty("square_scales_transposed", "exponent is stored transposed", MxQuant().then(ix.square_transposed, 1), on="mxfp4")

shelf.faulty("scale_overrun", "memory", says.OVERRUN, MxQuant().then(w.overrunning(4), output=1), where="k % 64 == 0")

shelf.record(
    undiagnosed="""amax_floored no_carry rounds_before_scaling sign_of_rounded_up_subnormal subnormal_amax
        blocks_of_64 exponent_within_float16 block_32_of_a_row"""
)
