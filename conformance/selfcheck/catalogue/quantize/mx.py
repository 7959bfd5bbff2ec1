"""The MX quantizer."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.mx import MxQuant, floor_log2, shared_exponent
from conformance.selfcheck.kernels.steps import BF16, F16, Grid, no_carry, put
from conformance.selfcheck.shelf import Shelf


def by_float_log2(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    return torch.log2(amax).floor().clamp(-300, 300).int() - floor_log2(torch.tensor(grid.greatest))


def even_with_fp4_mantissa(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    return shared_exponent(amax, Grid(1, grid.least_exponent, grid.greatest), rule)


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
shelf.legal("reciprocal", MxQuant(divide=s.by_reciprocal), format=["mxfp4", "mxfp6_e3m2"])
shelf.legal("positive_zero", MxQuant(rounded=lambda t: t + 0.0), scale_rule=["even", "rceil"])
shelf.legal(
    "unit_scale_for_zeros",
    MxQuant(bounded=lambda e: torch.where(e < -500, 0, e.clamp(-127, 127))),
    format=["mxfp8_e4m3"],
)
shelf.legal("flushing", MxQuant(load=s.flush(s.TINY)), numerics=FLUSH, scale_rule=["floor"])
shelf.legal("divides_in_bfloat16", MxQuant(divide=s.quotient_through(BF16)), numerics=BFLOAT, dtype=["bfloat16"])

faulty = shelf.of_kind("saturation")
faulty("wraps", "saturate", MxQuant(clamp=lambda t, most: t), format=["mxfp6_e2m3"])
faulty(
    "e3m2_clamped_at_24",
    "saturates at 24",
    MxQuant(clamp=lambda t, _: t.clamp(-24, 24)),
    format=["mxfp6_e3m2"],
    scale_rule=["even"],
)
faulty(
    "sign_lost_on_saturation",
    "saturate",
    MxQuant(clamp=lambda t, most: torch.where(t.abs() > most, most, t)),
    format=["mxfp8_e5m2"],
    scale_rule=["floor"],
)

faulty = shelf.of_kind("zero")
faulty("exponent_wraps", "only where amax is", MxQuant(bounded=lambda e: torch.where(e < -127, 128, e.clamp_max(127))))
faulty(
    "amax_floored", "amax", MxQuant(amax=lambda amax: amax.clamp_min(1e-12)), format=["mxfp8_e4m3"], dtype=["bfloat16"]
)

faulty = shelf.of_kind("rounding")
faulty("ties_away", says.TIES_AWAY, MxQuant(rounding=s.ties_away), format=["mxfp4"])
faulty(
    "ties_toward_zero",
    "ties toward zero",
    MxQuant(rounding=s.ties_toward_zero),
    format=["mxfp6_e3m2"],
    dtype=["bfloat16"],
    scale_rule=["rceil"],
)
faulty(
    "quarter_rounds_up",
    "ties|only where",
    MxQuant(clamp=lambda t, most: torch.where(t.abs() == 0.25, t * 2, t).clamp(-most, most)),
    format=["mxfp4"],
    scale_rule=["even"],
)
faulty("through_float16", "twice|16-bit", MxQuant(divide=s.quotient_through(F16)), format=["mxfp8_e4m3"])
faulty("flushes_elements", says.SUBNORMALS, MxQuant(rounded=s.flush(2.0**-14)), format=["mxfp8_e5m2"])
faulty(
    "least_element_flushed",
    "subnormal|zero where",
    MxQuant(rounded=s.flush(0.07)),
    format=["mxfp6_e3m2"],
    scale_rule=["rceil"],
    dtype=["float32"],
)
faulty(
    "no_carry",
    "only where|truncates",
    MxQuant(clamp=no_carry),
    format=["mxfp8_e4m3"],
    scale_rule=["ceil"],
    dtype=["bfloat16"],
)
faulty(
    "rounds_through_e4m3",
    "twice|ties|magnitude",
    MxQuant(clamp=lambda t, most: s.through_fp8("e4m3fn")(t.clamp(-most, most))),
    format=["mxfp4"],
    dtype=["bfloat16"],
)
faulty(
    "rounds_before_scaling", "twice|magnitude", MxQuant(load=s.through(F16)), format=["mxfp8_e4m3"], dtype=["bfloat16"]
)

faulty = shelf.of_kind("codes")
faulty(
    "exponent_floor_126",
    "exponent is 1 too high|-126",
    MxQuant(bounded=lambda e: e.clamp(-126, 127)),
    dtype=["bfloat16"],
)
faulty(
    "exponent_capped",
    "amax is from",
    MxQuant(bounded=lambda e: e.clamp(-127, 124)),
    format=["mxfp4"],
    scale_rule=["ceil"],
    dtype=["bfloat16"],
)
faulty(
    "sign_of_rounded_up_subnormal",
    "-1×|only where",
    MxQuant(rounded=lambda t: torch.where(t == -0.125, 0.125, t)),
    format=["mxfp6_e2m3"],
    scale_rule=["ceil"],
)
faulty(
    "bias_added_before_the_clamp",
    "amax",
    MxQuant(bounded=lambda e: e.clamp(-127, 127).masked_fill(e == 0, 1)),
    format=["mxfp6_e3m2"],
    scale_rule=["floor"],
    dtype=["bfloat16"],
)
faulty(
    "reciprocal_of_the_top_scale",
    "amax|zero",
    MxQuant(divide=lambda x, scale: x * s.flush(2.0**-120)(1 / scale)),
    format=["mxfp4"],
    scale_rule=["rceil"],
)

faulty = shelf.of_kind("fnuz")
faulty("clamps_at_240", "saturates at 240", MxQuant(clamp=lambda t, most: t.clamp(-240, 240)), format=["mxfp8_e4m3"])

faulty = shelf.of_kind("scale")
faulty("float_log2", "exponent is 1 too high", MxQuant(exponent=by_float_log2), scale_rule=["floor"])
faulty("ceil_for_rceil", "scale rule ceil", w.given(MxQuant(), scale_rule=lambda _: "ceil"), scale_rule=["rceil"])
faulty(
    "floor_for_even",
    "scale rule floor",
    w.given(MxQuant(), scale_rule=lambda _: "floor"),
    scale_rule=["even"],
    format=["mxfp8_e4m3"],
    numerics=BFLOAT,
)
faulty(
    "even_with_fp4_mantissa", "exponent is 1 too high", MxQuant(exponent=even_with_fp4_mantissa), scale_rule=["even"]
)
faulty(
    "ceil_of_exact_power", "exponent is 1 too high", MxQuant(amax=just_above), scale_rule=["ceil"], dtype=["float16"]
)
faulty(
    "rceil_of_exact_maximum",
    "exponent is 1 too high",
    MxQuant(amax=just_above),
    scale_rule=["rceil"],
    format=["mxfp6_e2m3"],
    dtype=["bfloat16"],
)
faulty(
    "even_tie_down",
    "exponent is 1 too low",
    MxQuant(amax=lambda amax: amax.nextafter(amax / 2)),
    scale_rule=["even"],
    format=["mxfp8_e5m2"],
)
faulty(
    "amax_in_bfloat16",
    "exponent is 1 too high|amax .*bfloat16",
    MxQuant(magnitude=lambda x: x.abs().to(BF16).float()),
    scale_rule=["floor"],
    dtype=["float16"],
    numerics=BFLOAT,
)
faulty("amax_misses_last_lane", "amax", MxQuant(magnitude=lambda x: x[..., :31].abs()), format=["mxfp6_e3m2"])
faulty(
    "emax_of_e4m3",
    "exponent is 1 too high",
    MxQuant(exponent=lambda amax, grid, rule: shared_exponent(amax, replace(grid, greatest=240.0), rule)),
    format=["mxfp8_e4m3"],
    scale_rule=["floor"],
    dtype=["float32"],
)
faulty(
    "even_threshold",
    "exponent is 1 too",
    MxQuant(amax=lambda amax: amax * 0.99),
    format=["mxfp6_e3m2"],
    scale_rule=["even"],
    dtype=["float16"],
)
faulty(
    "amax_of_half_a_block",
    "amax",
    MxQuant(magnitude=lambda x: x[..., :16].abs()),
    scale_rule=["rceil"],
    dtype=["float32"],
    format=["mxfp4"],
)
faulty("ceil_of_ten_bits", "exponent|scale", MxQuant(amax=without_sticky_bits), scale_rule=["ceil"])
faulty("subnormal_amax", "exponent|scale", MxQuant(amax=by_exponent_field), dtype=["float16"])
faulty(
    "blocks_of_64",
    "exponent",
    MxQuant(amax=lambda amax: torch.maximum(amax, amax.roll(-1, 1))),
    format=["mxfp8_e5m2"],
    scale_rule=["rceil"],
)
faulty(
    "rules_swapped",
    "rule rceil",
    w.given(MxQuant(), scale_rule=lambda _: "rceil"),
    scale_rule=["even"],
    format=["mxfp8_e5m2"],
)
faulty(
    "exponent_within_float16",
    "amax",
    MxQuant(bounded=lambda e: e.clamp(-24, 15)),
    format=["mxfp8_e5m2"],
    dtype=["float16"],
)
faulty(
    "headroom_at_the_maximum",
    "mantissa|1 too high",
    MxQuant(amax=lambda amax: amax.double().mul(1 + 2.0**-20).float()),
    format=["mxfp6_e3m2"],
    scale_rule=["rceil"],
    dtype=["bfloat16"],
)
faulty(
    "exponent_of_the_even_row",
    "rows 1 mod 2",
    MxQuant(bounded=lambda e: ix.evens(0)(e.clamp(-127, 127))),
    format=["mxfp6_e2m3"],
    dtype=["float32"],
)

faulty = shelf.of_kind("packing")
faulty("nibbles_swapped", "nibbles swapped", MxQuant(codes=s.swap_pairs), format=["mxfp4"])
faulty(
    "third_code_loses_a_bit",
    "mod 4",
    MxQuant(codes=lambda c: put(c, (..., slice(2, None, 4)), c[..., 2::4] & 47)),
    format=["mxfp6_e2m3"],
    dtype=["float32"],
)
faulty(
    "last_code_repeats",
    "last column",
    MxQuant(codes=ix.repeated(1, -1)),
    format=["mxfp6_e2m3"],
    scale_rule=["ceil"],
    dtype=["float32"],
)

faulty = shelf.of_kind("tails")
faulty(
    "odd_block_unwritten", says.UNWRITTEN, w.then(MxQuant(), w.unwritten_tail(1, 2), output=1), format=["mxfp8_e5m2"]
)

faulty = shelf.of_kind("index")
faulty("blocks_past_64", "last \\d+ blocks", w.given(MxQuant(), x=ix.wrapped(1, 2048)), format=["mxfp8_e4m3"])
faulty("long_rows_wrap", "column", w.given(MxQuant(), x=ix.wrapped(1, 4096)), format=["mxfp6_e3m2"])
faulty(
    "block_32_of_a_row",
    "block 32",
    MxQuant(bounded=lambda e: ix.repeated(1, 32)(e.clamp(-127, 127))),
    format=["mxfp8_e4m3"],
)

faulty = shelf.of_kind("strides")
faulty("row_stride", says.LAYOUT, w.given(MxQuant(), x=w.as_if_dense_rows), format=["mxfp6_e2m3"])
faulty("square_scales_transposed", "transposed", w.then(MxQuant(), ix.square_transposed, 1), format=["mxfp4"])

faulty = shelf.of_kind("memory")
faulty("scale_overrun", says.OVERRUN, w.then(MxQuant(), w.overrunning(4), output=1), where="k % 64 == 0")
