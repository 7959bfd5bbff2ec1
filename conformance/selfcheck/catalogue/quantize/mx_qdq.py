"""The MX round trip."""

import torch

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf

shelf = Shelf("mx_qdq")
shelf.legal("plain", MxQdq())
shelf.legal("reciprocal", MxQdq(MxQuant(divide=s.by_reciprocal)), format=["mxfp4"], scale_rule=["even"])
shelf.legal(
    "flushing",
    MxQdq(MxQuant(load=s.flush(s.TINY)), MxDequant(multiply=lambda q, scale: s.flush(s.TINY)(q * scale))),
    numerics=FLUSH,
    scale_rule=["rceil"],
)

faulty = shelf.of_kind("saturation")
faulty(
    "no_saturation",
    "saturate",
    MxQdq(MxQuant(clamp=lambda t, most: t.clamp_max(most))),
    scale_rule=["floor"],
    format=["mxfp4"],
)
faulty(
    "negative_maximum",
    "only where|saturates",
    MxQdq(MxQuant(clamp=lambda t, most: t.clamp(-24, most))),
    format=["mxfp6_e3m2"],
    scale_rule=["floor"],
    dtype=["float16"],
)
faulty(
    "top_rounds_to_480",
    "saturate",
    MxQdq(MxQuant(clamp=lambda t, _: t.clamp(-480, 480))),
    format=["mxfp8_e4m3"],
    scale_rule=["even"],
)
faulty(
    "results_clamped_to_float16",
    "amax is from",
    MxQdq(dequantize=MxDequant(store=lambda x, dtype: x.clamp(-65504, 65504).to(dtype))),
    dtype=["bfloat16"],
    format=["mxfp6_e2m3"],
)
faulty(
    "never_over_the_input",
    "mantissa|magnitude",
    lambda x, format, scale_rule: MxQdq()(x, format, scale_rule).minimum(x.abs().amax(1, keepdim=True)),
    scale_rule=["even"],
)

faulty = shelf.of_kind("zero")
faulty(
    "zero_block_is_nan",
    "NaN or Inf|zeros",
    MxQdq(MxQuant(bounded=lambda e: torch.where(e < -500, 128, e.clamp(-127, 127)))),
    format=["mxfp6_e3m2"],
    dtype=["bfloat16"],
)
faulty(
    "constant_blocks_passed_through",
    "amax",
    lambda x, format, scale_rule: torch.where(
        (x.unflatten(1, (-1, 32)).diff() == 0).all(-1).repeat_interleave(32, 1), x, MxQdq()(x, format, scale_rule)
    ),
    where="m > 0",
)
faulty(
    "faint_blocks_passed_through",
    "amax",
    lambda x, format, scale_rule: torch.where(x.abs() < 1e-7, x, MxQdq()(x, format, scale_rule)),
    dtype=["float32"],
)

faulty = shelf.of_kind("rounding")
faulty(
    "ties_up",
    "ties up",
    MxQdq(MxQuant(rounding=s.ties_up)),
    format=["mxfp6_e2m3"],
    scale_rule=["even"],
    dtype=["float16"],
)
faulty("ties_away_in_bfloat16", says.TIES_AWAY, MxQdq(MxQuant(rounding=s.ties_away)), format=["mxfp4"], numerics=BFLOAT)
faulty(
    "five_rounds_up",
    "ties|only where",
    MxQdq(MxQuant(clamp=lambda t, most: torch.where(t.abs() == 5, 1.2 * t, t).clamp(-most, most))),
    format=["mxfp4"],
    scale_rule=["rceil"],
    dtype=["bfloat16"],
)
faulty(
    "subnormal_inputs",
    "subnormal|only where amax",
    MxQdq(MxQuant(load=s.flush(2.0**-14))),
    format=["mxfp4"],
    scale_rule=["ceil"],
    dtype=["float16"],
)
faulty(
    "input_through_bfloat16",
    "twice|16-bit|exponent",
    MxQdq(MxQuant(load=s.through(BF16))),
    dtype=["float16"],
    format=["mxfp6_e3m2"],
)
faulty(
    "small_negatives_round_down",
    "magnitude|rounds down",
    MxQdq(MxQuant(rounding=lambda t: torch.where((t < 0) & (t > -0.5), -1.0, t.round()))),
    format=["mxfp8_e5m2"],
)

faulty = shelf.of_kind("narrow")
faulty(
    "scale_in_float16",
    "zero where|small|subnormal",
    MxQdq(dequantize=MxDequant(scale=lambda c: e8m0(c).to(F16).float())),
    dtype=["float16"],
)

faulty = shelf.of_kind("scale")
faulty(
    "even_for_floor",
    "scale rule even",
    w.given(MxQdq(), scale_rule=lambda _: "even"),
    scale_rule=["floor"],
    format=["mxfp8_e5m2"],
)
faulty("amax_without_abs", "amax", MxQdq(MxQuant(magnitude=torch.relu)), format=["mxfp8_e4m3"], scale_rule=["ceil"])
faulty(
    "epsilon_in_amax",
    "only where amax is",
    MxQdq(MxQuant(magnitude=lambda x: x.abs().clamp_min(1e-12))),
    format=["mxfp4"],
)
faulty(
    "lane_31",
    "amax",
    MxQdq(MxQuant(magnitude=s.abs_without(31, 32))),
    format=["mxfp6_e2m3"],
    scale_rule=["rceil"],
    dtype=["bfloat16"],
    where="k % 64 == 0",
)
faulty(
    "negative_blocks_unscaled",
    "abs|scale",
    MxQdq(MxQuant(magnitude=lambda x: torch.where((x < 0).all(-1, keepdim=True), x.abs().amin(-1, True), x.abs()))),
)
faulty(
    "applied_twice",
    "mantissa|amax",
    lambda x, format, scale_rule: MxQdq()(MxQdq()(x, "mxfp8_e4m3", "rceil"), format, scale_rule),
    format=["mxfp6_e2m3"],
    dtype=["float32"],
)
faulty(
    "amax_by_its_high_byte",
    "rule floor",
    MxQdq(MxQuant(amax=s.to_bits(3, torch.trunc))),
    format=["mxfp6_e2m3"],
    scale_rule=["even"],
)

faulty = shelf.of_kind("packing")
faulty(
    "sign_restored_from_the_block",
    "31 mod 32",
    w.then(MxQdq(), lambda y: put(y, (..., slice(31, None, 32)), y[:, 31::32].abs())),
    scale_rule=["ceil"],
)

faulty = shelf.of_kind("tails")
faulty(
    "last_rows_unwritten",
    says.UNWRITTEN,
    w.then(MxQdq(), w.unwritten_tail(0, 4)),
    format=["mxfp4"],
    scale_rule=["even"],
    dtype=["bfloat16"],
)
faulty(
    "last_row_repeats", "last row", w.given(MxQdq(), x=ix.repeated(0, -1)), format=["mxfp8_e4m3"], scale_rule=["rceil"]
)
faulty(
    "lane_16_of_amax",
    "amax",
    MxQdq(MxQuant(magnitude=lambda x: ix.repeated(2, 16)(x.abs()))),
    format=["mxfp6_e3m2"],
    scale_rule=["ceil"],
    dtype=["float16"],
)

faulty = shelf.of_kind("index")
faulty("rows_past_255", "last \\d+ rows", w.given(MxQdq(), x=ix.wrapped(0, 256)))

faulty = shelf.of_kind("strides")
faulty("unaligned", says.LAYOUT, w.given(MxQdq(), x=w.aligned_down), scale_rule=["even"])

faulty = shelf.of_kind("memory")
faulty("in_place", "changed its input", w.scribbling(MxQdq(), "x"))
