"""The FP8 quantizer: its legal kernels, and the faults of its codes."""

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH, HALF
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.steps import BF16, F16, GRIDS, no_carry
from conformance.selfcheck.shelf import Shelf

VLLM_FLOOR = 1 / (448 * 512)
UNCLAMPED = Fp8Quant(clamp=lambda t, _: t)
FLOORED = Fp8Quant(guard=lambda scale: scale.clamp_min(VLLM_FLOOR))
UP_TO_224 = Fp8Quant(limit=lambda _: 224.0, clamp=lambda t, _: t.clamp(-224, 224))
NO_OPTIONS = ["scale", "group_size", "scale_ub", "pad_rows_to"]


def scale_in_bfloat16(amax: Tensor, most: float) -> Tensor:
    return (amax / most).to(BF16).float()


def negative_zero_kept(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.to(dtype).view(torch.uint8) | values.signbit().byte() << 7).view(dtype)


shelf = Shelf("fp8_quant")
shelf.legal("plain", Fp8Quant())
shelf.legal("reciprocals", Fp8Quant(scale_of=lambda amax, most: amax * (1 / most), divide=s.by_reciprocal))
shelf.legal(
    "inverse_scale_first", Fp8Quant(scale_of=lambda amax, most: 1 / (most / amax)), format=["e4m3fn"], without=["scale"]
)
shelf.legal("scale_floor", FLOORED, numerics=Numerics(min_scale=VLLM_FLOOR), granularity=["token", "group"])
shelf.legal("maximum_of_224", UP_TO_224, numerics=Numerics(fp8_max=224), format=["e4m3fnuz"])
shelf.legal(
    "bfloat16_stages",
    Fp8Quant(scale_of=scale_in_bfloat16, divide=lambda x, scale: (x / scale.to(BF16)).to(BF16).float()),
    numerics=BFLOAT,
    dtype=["bfloat16"],
)
shelf.legal("flushing", Fp8Quant(load=s.flush(s.TINY)), numerics=FLUSH, format=["e5m2"])
shelf.legal(
    "positive_zero",
    Fp8Quant(rounded=lambda t: t + 0.0, guard=lambda scale: scale.clamp_min(s.TINY)),
    format=["e5m2", "e5m2fnuz"],
)

faulty = shelf.of_kind("saturation")
faulty("no_saturation", "saturate", UNCLAMPED, format=["e5m2"])
faulty(
    "no_negative_saturation",
    "saturate",
    Fp8Quant(clamp=torch.clamp_max),
    format=["e4m3fnuz"],
    granularity=["token"],
    dtype=["bfloat16"],
)
faulty("no_saturation_under_bound", "saturate", UNCLAMPED, format=["e5m2fnuz"], without=["scale"])
faulty(
    "low_negative_clamp",
    "saturates at -",
    Fp8Quant(clamp=lambda t, most: t.clamp(-most * 6 / 7, most)),
    format=["e4m3fn"],
)
faulty(
    "unit_scale_skips_the_clamp",
    "saturate",
    w.only_if(lambda a: a["scale"] is not None and (a["scale"] == 1).all(), UNCLAMPED, Fp8Quant()),
    format=["e5m2"],
)
faulty("clamps_before_scaling", "scale|saturates", Fp8Quant(load=s.saturated(65504)), dtype=["bfloat16"])
faulty(
    "bound_taken_for_amax", "scale_ub", Fp8Quant(bounded=lambda amax, bound: amax * 0 + bound), granularity=["group"]
)
faulty(
    "clamp_of_the_other_sign",
    "saturate",
    Fp8Quant(clamp=lambda t, most: torch.where(t < -2 * most, most, t.clamp(-most, most))),
    format=["e4m3fnuz"],
    dtype=["float32"],
)
faulty(
    "one_step_under_the_maximum",
    "saturates at",
    Fp8Quant(clamp=lambda t, most: t.clamp(-most * 0.9, most * 0.9)),
    format=["e5m2fnuz"],
    granularity=["group"],
)

faulty = shelf.of_kind("zero")
faulty(
    "zero_group",
    "NaN or Inf|scale of zero",
    Fp8Quant(guard=s.same),
    granularity=["group"],
    format=["e4m3fn"],
    dtype=["bfloat16"],
)
faulty(
    "zero_tensor",
    "NaN or Inf|scale of zero",
    Fp8Quant(guard=s.same),
    granularity=["tensor"],
    dtype=["float16"],
    without=NO_OPTIONS,
)
faulty(
    "reciprocal_overflows",
    "NaN or Inf|small|subnormal",
    Fp8Quant(guard=lambda scale: torch.where(scale == 0, 1.0, scale), divide=s.by_reciprocal),
    granularity=["token"],
)
faulty("no_rows", "raises", Fp8Quant(load=lambda x: x + 0 * x.nan_to_num().max()), granularity=["token"])

faulty = shelf.of_kind("rounding")
faulty("ties_away", says.TIES_AWAY, Fp8Quant(rounding=s.ties_away))
faulty(
    "ties_away_dynamic",
    says.TIES_AWAY,
    Fp8Quant(rounding=s.ties_away),
    granularity=["block"],
    format=["e5m2"],
    dtype=["bfloat16"],
    without=["scale"],
)
faulty(
    "ties_away_in_bfloat16",
    says.TIES_AWAY,
    Fp8Quant(rounding=s.ties_away),
    numerics=BFLOAT,
    format=["e4m3fn"],
    granularity=["token"],
)
faulty("truncates", says.TRUNCATES, Fp8Quant(rounding=torch.trunc), format=["e5m2fnuz"], numerics=BFLOAT)
faulty(
    "through_float16", "twice|16-bit", Fp8Quant(divide=s.quotient_through(F16)), format=["e4m3fn"], without=NO_OPTIONS
)
faulty(
    "flushes",
    says.SUBNORMALS,
    Fp8Quant(rounded=s.flush(2.0**-14)),
    format=["e5m2"],
    granularity=["group"],
    without=["scale"],
)
faulty(
    "ties_toward_zero_if_negative",
    "ties",
    Fp8Quant(rounding=s.ties_up),
    format=["e4m3fnuz"],
    granularity=["group"],
    dtype=["float32"],
    numerics=HALF,
)
faulty(
    "no_carry",
    "only where|truncates",
    Fp8Quant(clamp=no_carry),
    format=["e4m3fn"],
    granularity=["block"],
    dtype=["float16"],
    numerics=BFLOAT,
)
faulty(
    "coarse_reciprocal",
    "16-bit|only where",
    Fp8Quant(divide=lambda x, scale: x * s.Grid(14, -126, 0).snap(1 / scale)),
    format=["e4m3fn"],
    granularity=["token"],
    dtype=["bfloat16"],
)
faulty(
    "one_row_truncates",
    "truncates",
    w.only_if(w.shape_is("x", 0, lambda m: m == 1), Fp8Quant(rounding=torch.trunc), Fp8Quant()),
    granularity=["group"],
)
faulty(
    "quotient_in_the_inputs_type",
    "twice|intermediates",
    Fp8Quant(divide=s.quotient_through(BF16)),
    format=["e5m2fnuz"],
    dtype=["bfloat16"],
)
faulty(
    "nonzero_never_becomes_zero",
    "magnitude",
    Fp8Quant(rounding=lambda t: torch.where(t.abs() < 1, t.sign(), t.round())),
    dtype=["bfloat16"],
    granularity=["token"],
)
faulty(
    "rounding_by_adding_half",
    "ties",
    Fp8Quant(rounding=lambda t: torch.where(t.abs() < 4, s.ties_away(t), t.round())),
    format=["e4m3fn"],
    granularity=["block"],
)

faulty = shelf.of_kind("codes")
faulty(
    "least_code",
    "subnormal|only where",
    Fp8Quant(clamp=lambda t, most: s.flush(2.0**-9)(t).clamp(-most, most)),
    format=["e4m3fn"],
    dtype=["float16"],
)
faulty(
    "one_input",
    "zero where",
    Fp8Quant(load=lambda x: torch.where(x == 0.0123456, 0.0, x)),
    profile="full",
    granularity=["tensor"],
    dtype=["float32"],
    where="m == 1024",
    format=["e4m3fn"],
)

faulty = shelf.of_kind("fnuz")
faulty("undeclared_224", "224", UP_TO_224, format=["e4m3fnuz"])
faulty("clamps_fn_at_240", "saturates at 240", Fp8Quant(clamp=lambda t, _: t.clamp(-240, 240)), format=["e4m3fn"])
faulty(
    "negative_zero_is_nan", "negative zero", Fp8Quant(store=negative_zero_kept), format=["e5m2fnuz"], without=NO_OPTIONS
)
faulty(
    "clamps_224_at_240",
    "saturate|240",
    Fp8Quant(limit=lambda _: 224.0, clamp=lambda t, _: t.clamp_max(GRIDS["e4m3fn"].greatest).clamp_min(-224)),
    numerics=Numerics(fp8_max=224),
    format=["e4m3fnuz"],
)
faulty(
    "maximum_of_e5m2_fnuz",
    "saturates at|scale",
    Fp8Quant(clamp=lambda t, _: t.clamp(-49152, 49152)),
    format=["e5m2fnuz"],
    granularity=["group"],
    dtype=["float16"],
)
faulty(
    "least_subnormal_of_fn",
    "magnitude is from .* to 0\\.01",
    Fp8Quant(rounded=lambda t: torch.where(t.abs() < 2.0**-6, s.GRIDS["e4m3fn"].snap(t), t)),
    format=["e4m3fnuz"],
)

faulty = shelf.of_kind("narrow")
faulty("scale_in_bfloat16", "16-bit|bfloat16", Fp8Quant(scale_of=scale_in_bfloat16), granularity=["group"])
faulty(
    "amax_in_float16",
    "16-bit|amax|NaN or Inf",
    Fp8Quant(amax=s.through(F16)),
    dtype=["bfloat16"],
    granularity=["tensor"],
    format=["e5m2"],
)
faulty(
    "reciprocal_in_float16",
    "intermediates",
    Fp8Quant(divide=lambda x, scale: x * s.GRIDS["float16"].snap(1 / scale)),
    format=["e5m2"],
    granularity=["block"],
)
