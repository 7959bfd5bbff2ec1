"""The MX decoder."""

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH, HALF
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.mx import MxDequant, e8m0
from conformance.selfcheck.kernels.steps import BF16, put
from conformance.selfcheck.shelf import Shelf


def by_shifting(scale: Tensor) -> Tensor:
    """E8M0 moved into float32's exponent field, which gives 0 for 2^-127."""
    return torch.where(scale == 255, torch.nan, (scale.int() << 23).view(torch.float32))


shelf = Shelf("mx_dequant")
shelf.legal("plain", MxDequant())
shelf.legal("in_float64", MxDequant(multiply=lambda q, scale: (q.double() * scale).float()))
shelf.legal("in_bfloat16", MxDequant(multiply=s.product_in_bfloat16), numerics=BFLOAT, out_dtype=["bfloat16"])
shelf.legal("flushing", MxDequant(store=s.cast_flushing), numerics=FLUSH)

faulty = shelf.of_kind("saturation")
faulty("saturates", "saturates where", MxDequant(store=s.cast_saturating), out_dtype=["float16"])

faulty = shelf.of_kind("rounding")
faulty("truncates", says.TRUNCATES, MxDequant(store=s.cast_with(torch.trunc)), out_dtype=["float16"])
faulty("flushes", says.SUBNORMALS, MxDequant(store=s.cast_flushing), out_dtype=["bfloat16"], format=["mxfp8_e5m2"])
faulty("ties_away", says.TIES_AWAY, MxDequant(store=s.cast_with(s.ties_away)), format=["mxfp4"], out_dtype=["float16"])
faulty(
    "through_bfloat16_subnormals",
    "twice|subnormal|magnitude",
    MxDequant(store=lambda x, dtype: x.to(BF16).to(dtype)),
    out_dtype=["float32"],
)
faulty(
    "ties_away_into_subnormals",
    says.TIES_AWAY,
    MxDequant(store=s.cast_with(s.ties_away)),
    format=["mxfp4"],
    out_dtype=["float16"],
)

faulty = shelf.of_kind("codes")
faulty("least_scale_is_zero", "scale code 0", MxDequant(scale=by_shifting), format=["mxfp4"])
faulty(
    "nan_scale_is_a_number",
    "reference is NaN|scale code 255",
    MxDequant(scale=lambda c: e8m0(c.clamp_max(254))),
    format=["mxfp6_e2m3"],
)
faulty(
    "one_code", "code is 33", MxDequant(table=lambda t: put(t, 33, t[1])), format=["mxfp6_e3m2"], out_dtype=["bfloat16"]
)
faulty(
    "top_binade_is_nan",
    "from 120 to 126",
    MxDequant(table=lambda t: torch.where(t.abs() >= 256, torch.nan, t)),
    format=["mxfp8_e4m3"],
)
faulty(
    "subnormal_code",
    "its sign, is 1",
    MxDequant(table=lambda t: torch.where(t.abs() == 0.5, t * 1.5, t)),
    format=["mxfp4"],
    numerics=BFLOAT,
)
faulty(
    "greatest_scale",
    "scale code is 254|NaN",
    MxDequant(scale=lambda c: e8m0(torch.where(c == 254, 255, c))),
    format=["mxfp6_e3m2"],
    out_dtype=["float32"],
)
faulty(
    "inf_code_is_a_number",
    "code",
    MxDequant(table=lambda t: torch.where(t.isinf(), t.sign() * 65536, t)),
    format=["mxfp8_e5m2"],
    out_dtype=["float32"],
)
faulty(
    "scale_as_int8",
    "scale code",
    MxDequant(scale=lambda c: e8m0(torch.where(c > 200, c - 128, c))),
    format=["mxfp6_e2m3"],
    out_dtype=["bfloat16"],
)
faulty(
    "exponents_added",
    "scale|code",
    MxDequant(multiply=lambda v, scale: torch.where((v == 0) & (scale > 2.0**100), scale * 2.0**-127, v * scale)),
)
faulty(
    "unit_scale_reuses_the_last",
    "scale",
    MxDequant(scale=lambda code: e8m0(torch.where(code == 127, code.roll(1, 1), code))),
    format=["mxfp6_e2m3"],
)
faulty("nan_scale_gives_zero", "NaN", MxDequant(scale=lambda code: e8m0(code).nan_to_num()), format=["mxfp6_e3m2"])
faulty(
    "scale_kept_normal",
    "scale code is 0",
    MxDequant(scale=lambda code: e8m0(code.clamp_min(1))),
    format=["mxfp6_e2m3"],
    out_dtype=["bfloat16"],
)

faulty = shelf.of_kind("fnuz")
faulty("nan_code_of_fnuz", "NaN", MxDequant(table=lambda values: put(values, 128, torch.nan)), format=["mxfp8_e4m3"])
faulty(
    "formats_swapped",
    "e3m2",
    w.given(MxDequant(), format=lambda _: "mxfp6_e3m2"),
    format=["mxfp6_e2m3"],
    out_dtype=["float32"],
)

faulty = shelf.of_kind("narrow")
faulty(
    "scale_in_float16",
    "scale code|scale .*float16",
    MxDequant(scale=lambda c: e8m0(c).half().float()),
    out_dtype=["float16"],
    numerics=HALF,
)
faulty(
    "scale_saturates_in_float16",
    "scale code",
    MxDequant(scale=lambda c: e8m0(c).clamp_max(65504)),
    format=["mxfp8_e5m2"],
    out_dtype=["float16"],
)

faulty = shelf.of_kind("scale")
faulty("bias_128", "0.5×", MxDequant(scale=lambda c: e8m0(c) / 2), format=["mxfp6_e3m2"])

faulty = shelf.of_kind("packing")
faulty("nibbles_swapped", "nibbles swapped", MxDequant(codes=s.swap_pairs), format=["mxfp4"], where="k % 128 == 0")
faulty(
    "scale_of_the_even_row",
    "rows 1 mod 2",
    MxDequant(scale=lambda code: e8m0(ix.evens(0)(code))),
    format=["mxfp8_e5m2"],
    out_dtype=["float32"],
)

faulty = shelf.of_kind("tails")
faulty("odd_block_scale", "last 32 columns", w.given(MxDequant(), scale=ix.lone_last_repeated(2)))
faulty(
    "last_scale_of_row",
    "last 32 columns",
    w.given(MxDequant(), scale=ix.repeated(-1, -1)),
    format=["mxfp8_e4m3"],
    out_dtype=["float32"],
    where="k % 256 == 0",
)
faulty("scales_in_fours", "last 32 columns", MxDequant(scale=lambda c: ix.lone_last_repeated(4)(e8m0(c))))

faulty = shelf.of_kind("index")
faulty("row_256", "row 256", w.given(MxDequant(), scale=ix.repeated(0, 256)), format=["mxfp6_e3m2"])
faulty(
    "scales_stop_at_127",
    "last 32 columns",
    MxDequant(scale=lambda code: e8m0(ix.clamped(1, 127)(code))),
    format=["mxfp8_e5m2"],
)

faulty = shelf.of_kind("strides")
faulty("scale_stride", says.LAYOUT, w.given(MxDequant(), scale=w.as_if_contiguous))

faulty = shelf.of_kind("memory")
faulty("scales_of_the_last_call", "permuted|row", w.remembering(MxDequant(), "scale"), format=["mxfp4"])
