"""The MX decoder."""

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH, HALF, NO_LEAST_SCALE
from conformance.selfcheck.catalogue.kit import BF16, Shelf, ix, put, s, says, w
from conformance.selfcheck.kernels.mx import MxDequant, e8m0


def by_shifting(scale: Tensor) -> Tensor:
    """E8M0 moved into float32's exponent field, which gives 0 for 2^-127."""
    return torch.where(scale == 255, torch.nan, (scale.int() << 23).view(torch.float32))


shelf = Shelf("mx_dequant")
shelf.legal("plain", MxDequant())
shelf.legal("in_float64", MxDequant(multiply=lambda q, scale: (q.double() * scale).float()))
shelf.legal("in_bfloat16", MxDequant(multiply=s.product_in_bfloat16), on="bfloat16", numerics=BFLOAT)
shelf.legal("scale_by_shifting", MxDequant(scale=by_shifting), on="mxfp4", numerics=NO_LEAST_SCALE)
shelf.legal("flushing", MxDequant(store=s.cast_flushing), numerics=FLUSH)

shelf.faulty("saturates", "saturation", says.NO_INFINITY, MxDequant(store=s.cast_saturating), on="float16")

faulty = shelf.of_kind("rounding")
faulty("truncates", says.TRUNCATES, MxDequant(store=s.cast_truncating), on="float16")
faulty("flushes", says.SUBNORMALS, MxDequant(store=s.cast_flushing), on="mxfp8_e5m2 bfloat16", legal_under=FLUSH)
faulty("ties_away", says.TIES_AWAY, MxDequant(store=s.cast_with(s.ties_away)), on="mxfp4 float16")
faulty(
    "through_bfloat16_subnormals",
    says.TWICE_BF16,
    MxDequant(store=s.cast_through(BF16)),
    on="float32",
    legal_under=BFLOAT,
)
faulty("ties_away_into_subnormals", says.TIES_AWAY, MxDequant(store=s.cast_with(s.ties_away)), on="mxfp4 float16")

faulty = shelf.of_kind("codes")
faulty(
    "least_scale_is_zero",
    "takes scale code 0 for zero",
    MxDequant(scale=by_shifting),
    on="mxfp4",
    legal_under=NO_LEAST_SCALE,
)
faulty("nan_scale_is_a_number", "scale code is 255$", MxDequant().given(scale=s.at_most(254)), on="mxfp6_e2m3")
faulty("one_code", "the code is 33$", MxDequant(table=lambda t: put(t, 33, t[1])), on="mxfp6_e3m2 bfloat16")
faulty(
    "top_binade_is_nan",
    "without its sign, is from 120 to 126$",
    MxDequant(table=lambda t: torch.where(t.abs() >= 256, torch.nan, t)),
    on="mxfp8_e4m3",
)
faulty(
    "subnormal_code",
    "without its sign, is 1$",
    MxDequant(table=lambda t: torch.where(t.abs() == 0.5, t * 1.5, t)),
    on="mxfp4",
    numerics=BFLOAT,
)
faulty("greatest_scale", "scale code is 254$", MxDequant().given(scale=s.replaced(254, 255)), on="mxfp6_e3m2 float32")
faulty(
    "inf_code_is_a_number",
    "without its sign, is 124$",
    MxDequant(table=lambda t: torch.where(t.isinf(), t.sign() * 65536, t)),
    on="mxfp8_e5m2 float32",
)
faulty(
    "scale_as_int8",
    "scale code is from 201 to 255$",
    MxDequant(scale=lambda c: e8m0(torch.where(c > 200, c - 128, c))),
    on="mxfp6_e2m3 bfloat16",
)
faulty(
    "exponents_added",
    "only where the code is 0$",
    MxDequant(multiply=lambda v, scale: torch.where((v == 0) & (scale > 2.0**100), scale * 2.0**-127, v * scale)),
)
faulty(
    "unit_scale_reuses_the_last",
    f"scale code is 127$|{says.SCALE_INDEX}",
    MxDequant(scale=lambda code: e8m0(torch.where(code == 127, code.roll(1, 1), code))),
    on="mxfp6_e2m3",
)
faulty(
    "nan_scale_gives_zero", "scale code is 255$", MxDequant(scale=lambda code: e8m0(code).nan_to_num()), on="mxfp6_e3m2"
)
faulty("scale_kept_normal", "scale code is 0$", MxDequant().given(scale=s.at_least(1)), on="mxfp6_e2m3 bfloat16")

faulty = shelf.of_kind("fnuz")
faulty(
    "nan_code_of_fnuz", "the code is 128$", MxDequant(table=lambda values: put(values, 128, torch.nan)), on="mxfp8_e4m3"
)
faulty(
    "formats_swapped",
    "decodes as mxfp6_e3m2",
    MxDequant().given(format=lambda _: "mxfp6_e3m2"),
    on="mxfp6_e2m3 float32",
)

faulty = shelf.of_kind("narrow")
faulty(
    "scale_in_float16",
    "rounds the scale to float16",
    MxDequant(scale=lambda c: e8m0(c).half().float()),
    on="float16",
    numerics=HALF,
)
faulty(
    "scale_saturates_in_float16",
    "scale code is from 143 to 254$",
    MxDequant(scale=lambda c: e8m0(c).clamp_max(65504)),
    on="mxfp8_e5m2 float16",
)

shelf.faulty("bias_128", "scale", r"^output is 0\.5×", MxDequant(scale=lambda c: e8m0(c) / 2), on="mxfp6_e3m2")

faulty = shelf.of_kind("packing")
faulty("nibbles_swapped", says.NIBBLES, MxDequant(codes=s.swap_pairs), on="mxfp4", where="k % 128 == 0")
faulty(
    "scale_of_the_even_row",
    f"{says.ODD_ROWS}|{says.SCALE_INDEX}",
    MxDequant().given(scale=ix.evens(0)),
    on="mxfp8_e5m2 float32",
)

faulty = shelf.of_kind("tails")
faulty("odd_block_scale", f"{says.LAST_BLOCK}|{says.SCALE_INDEX}", MxDequant().given(scale=ix.lone_last_repeated(2)))
faulty(
    "last_scale_of_row",
    f"{says.LAST_BLOCK}|{says.SCALE_INDEX}",
    MxDequant().given(scale=ix.repeated(-1, -1)),
    on="mxfp8_e4m3 float32",
    where="k % 256 == 0",
)
faulty("scales_in_fours", f"{says.LAST_BLOCK}|{says.SCALE_INDEX}", MxDequant().given(scale=ix.lone_last_repeated(4)))

faulty = shelf.of_kind("index")
faulty("row_256", f"only row 256$|{says.SCALE_INDEX}", MxDequant().given(scale=ix.repeated(0, 256)), on="mxfp6_e3m2")
faulty(
    "scales_stop_at_127",
    f"{says.LAST_BLOCK}|{says.SCALE_INDEX}",
    MxDequant().given(scale=ix.clamped(1, 127)),
    on="mxfp8_e5m2",
)

shelf.faulty("scale_stride", "strides", says.STRIDES, MxDequant().given(scale=w.as_if_contiguous))

shelf.faulty("scales_of_the_last_call", "memory", says.EARLIER_CALL, MxDequant().remembering("scale"), on="mxfp4")

shelf.record(
    undiagnosed="""through_bfloat16_subnormals exponents_added scale_in_float16 scale_saturates_in_float16
        scales_of_the_last_call"""
)
