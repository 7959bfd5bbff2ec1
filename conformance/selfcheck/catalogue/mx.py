"""The MX quantizer, decoder and round trip."""

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0, floor_log2, shared_exponent
from conformance.selfcheck.kernels.steps import BF16, F16, Grid, put
from conformance.selfcheck.shelf import Shelf

BFLOAT, FLUSH = Numerics(intermediates="bfloat16"), Numerics(flush_subnormals=True)


def by_float_log2(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    return torch.log2(amax).floor().clamp(-300, 300).int() - floor_log2(torch.tensor(grid.greatest))


def even_with_fp4_mantissa(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    return shared_exponent(amax, Grid(1, grid.least_exponent, grid.greatest), rule)


def just_above(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    return shared_exponent(amax.nextafter(amax * 2), grid, rule)


def just_below(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    return shared_exponent(amax.nextafter(amax / 2), grid, rule)


def by_shifting(scale: Tensor) -> Tensor:
    """E8M0 moved into float32's exponent field, which gives 0 for 2^-127."""
    return torch.where(scale == 255, torch.nan, (scale.int() << 23).view(torch.float32))


def previous_scale_for_odd_block(scale: Tensor) -> Tensor:
    return put(scale, (..., -1), scale[..., -2]) if scale.shape[1] % 2 and scale.shape[1] > 1 else scale


quant = Shelf("mx_quant")
quant.legal("plain", MxQuant())
quant.legal("reciprocal", MxQuant(divide=lambda x, scale: x * (1 / scale)), format=["mxfp4", "mxfp6_e3m2"])
quant.legal("positive_zero", MxQuant(rounded=lambda t: t + 0.0), scale_rule=["even", "rceil"])
quant.legal(
    "unit_scale_for_zeros",
    MxQuant(bounded=lambda e: torch.where(e < -500, 0, e.clamp(-127, 127))),
    format=["mxfp8_e4m3"],
)
quant.legal("flushing", MxQuant(load=s.flush(s.TINY)), numerics=FLUSH, scale_rule=["floor"])
quant.legal(
    "divides_in_bfloat16",
    MxQuant(divide=lambda x, scale: (x / scale).to(BF16).float()),
    numerics=BFLOAT,
    dtype=["bfloat16"],
)
quant.faulty("ties_away", "rounding", says.TIES_AWAY, MxQuant(rounding=s.ties_away), format=["mxfp4"])
quant.faulty(
    "ties_toward_zero",
    "rounding",
    "ties toward zero",
    MxQuant(rounding=s.ties_toward_zero),
    format=["mxfp6_e3m2"],
    dtype=["bfloat16"],
    scale_rule=["rceil"],
)
quant.faulty(
    "quarter_rounds_up",
    "rounding",
    "ties|only where",
    MxQuant(clamp=lambda t, most: torch.where(t.abs() == 0.25, t * 2, t).clamp(-most, most)),
    format=["mxfp4"],
    scale_rule=["even"],
)
quant.faulty(
    "through_float16",
    "rounding",
    "twice|16-bit",
    MxQuant(divide=lambda x, scale: (x / scale).half().float()),
    format=["mxfp8_e4m3"],
)
quant.faulty("flushes_elements", "rounding", says.SUBNORMALS, MxQuant(rounded=s.flush(2.0**-14)), format=["mxfp8_e5m2"])
quant.faulty("wraps", "saturation", "saturate", MxQuant(clamp=lambda t, most: t), format=["mxfp6_e2m3"])
quant.faulty(
    "clamps_at_240",
    "fnuz",
    "saturates at 240",
    MxQuant(clamp=lambda t, most: t.clamp(-240, 240)),
    format=["mxfp8_e4m3"],
)
quant.faulty("float_log2", "scale", "exponent is 1 too high", MxQuant(exponent=by_float_log2), scale_rule=["floor"])
quant.faulty(
    "ceil_for_rceil", "scale", "scale rule ceil", w.given(MxQuant(), scale_rule=lambda _: "ceil"), scale_rule=["rceil"]
)
quant.faulty(
    "floor_for_even",
    "scale",
    "scale rule floor",
    w.given(MxQuant(), scale_rule=lambda _: "floor"),
    scale_rule=["even"],
    format=["mxfp8_e4m3"],
    numerics=BFLOAT,
)
quant.faulty(
    "even_with_fp4_mantissa",
    "scale",
    "exponent is 1 too high",
    MxQuant(exponent=even_with_fp4_mantissa),
    scale_rule=["even"],
)
quant.faulty(
    "ceil_of_exact_power",
    "scale",
    "exponent is 1 too high",
    MxQuant(exponent=just_above),
    scale_rule=["ceil"],
    dtype=["float16"],
)
quant.faulty(
    "rceil_of_exact_maximum",
    "scale",
    "exponent is 1 too high",
    MxQuant(exponent=just_above),
    scale_rule=["rceil"],
    format=["mxfp6_e2m3"],
    dtype=["bfloat16"],
)
quant.faulty(
    "even_tie_down",
    "scale",
    "exponent is 1 too low",
    MxQuant(exponent=just_below),
    scale_rule=["even"],
    format=["mxfp8_e5m2"],
)
quant.faulty(
    "amax_in_bfloat16",
    "scale",
    "exponent is 1 too high|amax .*bfloat16",
    MxQuant(magnitude=lambda x: x.abs().to(BF16).float()),
    scale_rule=["floor"],
    dtype=["float16"],
    numerics=BFLOAT,
)
quant.faulty(
    "amax_misses_last_lane", "scale", "amax", MxQuant(magnitude=lambda x: x[..., :31].abs()), format=["mxfp6_e3m2"]
)
quant.faulty(
    "exponent_wraps",
    "zero",
    "only where amax is",
    MxQuant(bounded=lambda e: torch.where(e < -127, 128, e.clamp_max(127))),
)
quant.faulty(
    "exponent_floor_126",
    "codes",
    "exponent is 1 too high|-126",
    MxQuant(bounded=lambda e: e.clamp(-126, 127)),
    dtype=["bfloat16"],
)
quant.faulty("nibbles_swapped", "packing", "nibbles swapped", MxQuant(codes=s.swap_pairs), format=["mxfp4"])
quant.faulty(
    "odd_block_unwritten",
    "tails",
    says.UNWRITTEN,
    w.then(MxQuant(), w.unwritten_tail(1, 2), output=1),
    format=["mxfp8_e5m2"],
)
quant.faulty("row_stride", "strides", says.LAYOUT, w.given(MxQuant(), x=w.as_if_dense_rows), format=["mxfp6_e2m3"])
quant.faulty(
    "scale_overrun", "memory", says.OVERRUN, w.then(MxQuant(), w.overrunning(4), output=1), where="k % 64 == 0"
)

dequant = Shelf("mx_dequant")
dequant.legal("plain", MxDequant())
dequant.legal("in_float64", MxDequant(multiply=lambda q, scale: (q.double() * scale).float()))
dequant.legal(
    "in_bfloat16",
    MxDequant(multiply=lambda q, scale: (q.to(BF16) * scale.to(BF16)).float()),
    numerics=BFLOAT,
    out_dtype=["bfloat16"],
)
dequant.legal("flushing", MxDequant(store=s.cast_flushing), numerics=FLUSH)
dequant.faulty("least_scale_is_zero", "codes", "scale code 0", MxDequant(scale=by_shifting), format=["mxfp4"])
dequant.faulty(
    "nan_scale_is_a_number",
    "codes",
    "reference is NaN|scale code 255",
    MxDequant(scale=lambda c: e8m0(c.clamp_max(254))),
    format=["mxfp6_e2m3"],
)
dequant.faulty("bias_128", "scale", "0.5×", MxDequant(scale=lambda c: e8m0(c) / 2), format=["mxfp6_e3m2"])
dequant.faulty(
    "scale_in_float16",
    "narrow",
    "scale code|scale .*float16",
    MxDequant(scale=lambda c: e8m0(c).half().float()),
    out_dtype=["float16"],
    numerics=Numerics(intermediates="float16"),
)
dequant.faulty(
    "one_code",
    "codes",
    "code is 33",
    MxDequant(table=lambda t: put(t, 33, t[1])),
    format=["mxfp6_e3m2"],
    out_dtype=["bfloat16"],
)
dequant.faulty(
    "top_binade_is_nan",
    "codes",
    "from 120 to 126",
    MxDequant(table=lambda t: torch.where(t.abs() >= 256, torch.nan, t)),
    format=["mxfp8_e4m3"],
)
dequant.faulty(
    "subnormal_code",
    "codes",
    "its sign, is 1",
    MxDequant(table=lambda t: torch.where(t.abs() == 0.5, t * 1.5, t)),
    format=["mxfp4"],
    numerics=BFLOAT,
)
dequant.faulty("saturates", "saturation", "saturates where", MxDequant(store=s.cast_saturating), out_dtype=["float16"])
dequant.faulty(
    "truncates", "rounding", says.TRUNCATES, MxDequant(store=s.cast_with(torch.trunc)), out_dtype=["float16"]
)
dequant.faulty(
    "flushes",
    "rounding",
    says.SUBNORMALS,
    MxDequant(store=s.cast_flushing),
    out_dtype=["bfloat16"],
    format=["mxfp8_e5m2"],
)
dequant.faulty(
    "nibbles_swapped",
    "packing",
    "nibbles swapped",
    MxDequant(codes=s.swap_pairs),
    format=["mxfp4"],
    where="k % 128 == 0",
)
dequant.faulty("odd_block_scale", "tails", "last 32 columns", w.given(MxDequant(), scale=previous_scale_for_odd_block))
dequant.faulty("scale_stride", "strides", says.LAYOUT, w.given(MxDequant(), scale=w.as_if_contiguous))

qdq = Shelf("mx_qdq")
qdq.legal("plain", MxQdq())
qdq.legal("reciprocal", MxQdq(MxQuant(divide=lambda x, scale: x * (1 / scale))), format=["mxfp4"], scale_rule=["even"])
qdq.legal(
    "flushing",
    MxQdq(MxQuant(load=s.flush(s.TINY)), MxDequant(multiply=lambda q, scale: s.flush(s.TINY)(q * scale))),
    numerics=FLUSH,
    scale_rule=["rceil"],
)
qdq.faulty(
    "ties_up",
    "rounding",
    "ties up",
    MxQdq(MxQuant(rounding=s.ties_up)),
    format=["mxfp6_e2m3"],
    scale_rule=["even"],
    dtype=["float16"],
)
qdq.faulty(
    "ties_away_in_bfloat16",
    "rounding",
    says.TIES_AWAY,
    MxQdq(MxQuant(rounding=s.ties_away)),
    format=["mxfp4"],
    numerics=BFLOAT,
)
qdq.faulty(
    "even_for_floor",
    "scale",
    "scale rule even",
    w.given(MxQdq(), scale_rule=lambda _: "even"),
    scale_rule=["floor"],
    format=["mxfp8_e5m2"],
)
qdq.faulty(
    "amax_without_abs",
    "scale",
    "amax",
    MxQdq(MxQuant(magnitude=lambda x: x.clamp_min(0))),
    format=["mxfp8_e4m3"],
    scale_rule=["ceil"],
)
qdq.faulty(
    "no_saturation",
    "saturation",
    "saturate",
    MxQdq(MxQuant(clamp=lambda t, most: t.clamp_max(most))),
    scale_rule=["floor"],
    format=["mxfp4"],
)
qdq.faulty(
    "zero_block_is_nan",
    "zero",
    "NaN or Inf|zeros",
    MxQdq(MxQuant(bounded=lambda e: torch.where(e < -500, 128, e.clamp(-127, 127)))),
    format=["mxfp6_e3m2"],
    dtype=["bfloat16"],
)
qdq.faulty(
    "scale_in_float16",
    "narrow",
    "zero where|small|subnormal",
    MxQdq(dequantize=MxDequant(scale=lambda c: e8m0(c).to(F16).float())),
    dtype=["float16"],
)
qdq.faulty(
    "epsilon_in_amax",
    "scale",
    "only where amax is",
    MxQdq(MxQuant(magnitude=lambda x: x.abs().clamp_min(1e-12))),
    format=["mxfp4"],
)
qdq.faulty(
    "last_rows_unwritten",
    "tails",
    says.UNWRITTEN,
    w.then(MxQdq(), w.unwritten_tail(0, 4)),
    format=["mxfp4"],
    scale_rule=["even"],
    dtype=["bfloat16"],
)
qdq.faulty("unaligned", "strides", says.LAYOUT, w.given(MxQdq(), x=w.aligned_down), scale_rule=["even"])
qdq.faulty("in_place", "memory", "changed its input", w.scribbling(MxQdq(), "x"))
