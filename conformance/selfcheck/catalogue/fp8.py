"""The FP8 quantizer."""

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.steps import BF16, GRIDS, put
from conformance.selfcheck.shelf import Shelf

VLLM_FLOOR = 1 / (448 * 512)
BFLOAT = Numerics(intermediates="bfloat16")
NO_OPTIONS = ["scale", "group_size", "scale_ub", "pad_rows_to"]
PLAIN = Fp8Quant()


def negative_zero_kept(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.to(dtype).view(torch.uint8) | values.signbit().byte() << 7).view(dtype)


def scale_in_bfloat16(amax: Tensor, most: float) -> Tensor:
    return (amax / most).to(BF16).float()


def last_scale_from_neighbour(scale: Tensor) -> Tensor:
    return put(scale, (-1, -1), scale[-1, -2]) if len(scale) and scale.shape[1] > 2 else scale


def amax_of_rows_and_slack(x: Tensor) -> Tensor:
    """A last vector load that runs past the tensor, reduced by `fmax`."""
    excess = w.beyond(x, -x.numel() % 8).abs().nan_to_num(0.0)
    return excess.max() if len(excess) else torch.tensor(0.0)


def reads_past_the_end(x: Tensor, format: str, granularity: str) -> tuple[Tensor, Tensor]:
    kernel = Fp8Quant(amax=lambda amax: torch.fmax(amax, amax_of_rows_and_slack(x)))
    return kernel(x, format, granularity, None, None, None, None)


quant = Shelf("fp8_quant")
quant.legal("plain", PLAIN)
quant.legal(
    "reciprocals", Fp8Quant(scale_of=lambda amax, most: amax * (1 / most), divide=lambda x, scale: x * (1 / scale))
)
quant.legal(
    "inverse_scale_first", Fp8Quant(scale_of=lambda amax, most: 1 / (most / amax)), format=["e4m3fn"], without=["scale"]
)
quant.legal(
    "scale_floor",
    Fp8Quant(guard=lambda scale: scale.clamp_min(VLLM_FLOOR)),
    numerics=Numerics(min_scale=VLLM_FLOOR),
    granularity=["token", "group"],
)
quant.legal(
    "maximum_of_224",
    Fp8Quant(limit=lambda _: 224.0, clamp=lambda t, _: t.clamp(-224, 224)),
    numerics=Numerics(fp8_max=224),
    format=["e4m3fnuz"],
)
quant.legal(
    "bfloat16_stages",
    Fp8Quant(scale_of=scale_in_bfloat16, divide=lambda x, scale: (x / scale.to(BF16)).to(BF16).float()),
    numerics=BFLOAT,
    dtype=["bfloat16"],
)
quant.legal("flushing", Fp8Quant(load=s.flush(s.TINY)), numerics=Numerics(flush_subnormals=True), format=["e5m2"])
quant.legal(
    "positive_zero",
    Fp8Quant(rounded=lambda t: t + 0.0, guard=lambda scale: scale.clamp_min(s.TINY)),
    format=["e5m2", "e5m2fnuz"],
)

quant.faulty("no_saturation", "saturation", "saturate", Fp8Quant(clamp=lambda t, _: t), format=["e5m2"])
quant.faulty(
    "no_negative_saturation",
    "saturation",
    "saturate",
    Fp8Quant(clamp=torch.clamp_max),
    format=["e4m3fnuz"],
    granularity=["token"],
    dtype=["bfloat16"],
)
quant.faulty(
    "no_saturation_under_bound",
    "saturation",
    "saturate",
    Fp8Quant(clamp=lambda t, _: t),
    format=["e5m2fnuz"],
    without=["scale"],
)
quant.faulty(
    "zero_group",
    "zero",
    "NaN or Inf|scale of zero",
    Fp8Quant(guard=s.same),
    granularity=["group"],
    format=["e4m3fn"],
    dtype=["bfloat16"],
)
quant.faulty(
    "zero_tensor",
    "zero",
    "NaN or Inf|scale of zero",
    Fp8Quant(guard=s.same),
    granularity=["tensor"],
    dtype=["float16"],
    without=NO_OPTIONS,
)
quant.faulty(
    "reciprocal_overflows",
    "zero",
    "NaN or Inf|small|subnormal",
    Fp8Quant(guard=lambda scale: torch.where(scale == 0, 1.0, scale), divide=lambda x, scale: x * (1 / scale)),
    granularity=["token"],
)
quant.faulty(
    "low_negative_clamp",
    "saturation",
    "saturates at -",
    Fp8Quant(clamp=lambda t, most: t.clamp(-most * 6 / 7, most)),
    format=["e4m3fn"],
)
quant.faulty("no_rows", "zero", "raises", Fp8Quant(load=lambda x: x + 0 * x.nan_to_num().max()), granularity=["token"])
quant.faulty("ties_away", "rounding", says.TIES_AWAY, Fp8Quant(rounding=s.ties_away))
quant.faulty(
    "ties_away_dynamic",
    "rounding",
    says.TIES_AWAY,
    Fp8Quant(rounding=s.ties_away),
    granularity=["block"],
    format=["e5m2"],
    dtype=["bfloat16"],
    without=["scale"],
)
quant.faulty(
    "ties_away_in_bfloat16",
    "rounding",
    says.TIES_AWAY,
    Fp8Quant(rounding=s.ties_away),
    numerics=BFLOAT,
    format=["e4m3fn"],
    granularity=["token"],
)
quant.faulty(
    "truncates", "rounding", says.TRUNCATES, Fp8Quant(rounding=torch.trunc), format=["e5m2fnuz"], numerics=BFLOAT
)
quant.faulty(
    "through_float16",
    "rounding",
    "twice|16-bit",
    Fp8Quant(divide=lambda x, scale: (x / scale).half().float()),
    format=["e4m3fn"],
    without=NO_OPTIONS,
)
quant.faulty(
    "flushes",
    "rounding",
    says.SUBNORMALS,
    Fp8Quant(rounded=s.flush(2.0**-14)),
    format=["e5m2"],
    granularity=["group"],
    without=["scale"],
)
quant.faulty(
    "least_code",
    "codes",
    "subnormal|only where",
    Fp8Quant(clamp=lambda t, most: s.flush(2.0**-9)(t).clamp(-most, most)),
    format=["e4m3fn"],
    dtype=["float16"],
)
quant.faulty("amax_without_abs", "scale", "amax", Fp8Quant(magnitude=lambda x: x.clamp_min(0)), granularity=["tensor"])
quant.faulty(
    "amax_without_tail",
    "scale",
    "amax",
    Fp8Quant(magnitude=lambda x: s.without_tail(8)(x.abs())),
    granularity=["token"],
    format=["e4m3fn"],
)
quant.faulty(
    "amax_of_first_1024",
    "scale",
    "amax",
    Fp8Quant(magnitude=lambda x: put(x.abs(), (..., slice(1024, None)), 0)),
    granularity=["token"],
    where="k % 128 == 0",
)
quant.faulty(
    "amax_without_last_row",
    "scale",
    "amax",
    Fp8Quant(magnitude=lambda x: put(x.abs(), slice(max(len(x) - 1, 32), None), 0)),
    granularity=["block"],
)
quant.faulty("epsilon_added", "scale", "floor on|small|amax", Fp8Quant(amax=lambda amax: amax + 1e-10))
quant.faulty(
    "undeclared_floor",
    "scale",
    "floor on",
    Fp8Quant(guard=lambda scale: scale.clamp_min(VLLM_FLOOR)),
    granularity=["token"],
    dtype=["float16"],
)
quant.faulty(
    "scale_in_bfloat16", "narrow", "16-bit|bfloat16", Fp8Quant(scale_of=scale_in_bfloat16), granularity=["group"]
)
quant.faulty(
    "power_of_two_scale",
    "scale",
    "power of two",
    Fp8Quant(scale_of=lambda amax, most: (amax / most).log2().ceil().exp2()),
    granularity=["group"],
    numerics=BFLOAT,
)
quant.faulty("bound_ignored", "factor", "scale_ub", Fp8Quant(bounded=lambda amax, _: amax))
quant.faulty(
    "bound_on_scale",
    "factor",
    "scale_ub",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp_max(bound * 448)),
    format=["e4m3fn"],
    granularity=["token"],
)
quant.faulty(
    "static_scale_ignored", "factor", "static scale", w.given(PLAIN, scale=lambda _: None), granularity=["block"]
)
quant.faulty(
    "undeclared_224",
    "fnuz",
    "224",
    Fp8Quant(limit=lambda _: 224.0, clamp=lambda t, _: t.clamp(-224, 224)),
    format=["e4m3fnuz"],
)
quant.faulty(
    "clamps_fn_at_240", "fnuz", "saturates at 240", Fp8Quant(clamp=lambda t, _: t.clamp(-240, 240)), format=["e4m3fn"]
)
quant.faulty(
    "negative_zero_is_nan",
    "fnuz",
    "negative zero",
    Fp8Quant(store=negative_zero_kept),
    format=["e5m2fnuz"],
    without=NO_OPTIONS,
)
quant.faulty(
    "clamps_224_at_240",
    "fnuz",
    "saturate|240",
    Fp8Quant(limit=lambda _: 224.0, clamp=lambda t, _: t.clamp_max(GRIDS["e4m3fn"].greatest).clamp_min(-224)),
    numerics=Numerics(fp8_max=224),
    format=["e4m3fnuz"],
)
quant.faulty(
    "last_group_scale",
    "tails",
    "last .*(columns|row)",
    Fp8Quant(applied=last_scale_from_neighbour),
    granularity=["group"],
)
quant.faulty(
    "tail_unwritten",
    "tails",
    says.UNWRITTEN,
    w.then(PLAIN, w.unwritten_tail(1, 16)),
    granularity=["group"],
    dtype=["float32"],
)
quant.faulty("inner_stride", "strides", says.LAYOUT, w.given(PLAIN, x=w.as_if_unit_stride), granularity=["block"])
quant.faulty(
    "unaligned", "strides", says.LAYOUT, w.given(PLAIN, x=w.aligned_down), dtype=["bfloat16"], without=NO_OPTIONS
)
quant.faulty("reads_past_the_end", "memory", says.STALE, reads_past_the_end, granularity=["tensor"])
quant.faulty("overrun", "memory", says.OVERRUN, w.then(PLAIN, w.overrunning(16)), format=["e4m3fn"])
