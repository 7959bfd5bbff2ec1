"""Faults on the special paths that real kernels have: for one shape, one type or one range of values."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P, HOPPER
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, OWN, both
from conformance.selfcheck.catalogue.gguf import INT8, Q8_1, Q8_K, int8, reading
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.awq import Layer, Moe, unpack
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Decoder, Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0, shared_exponent
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf

HALF_STAGES: dict[str, Any] = {"numerics": Numerics(intermediates="float16")}


def one_lane_short(x: Tensor) -> Tensor:
    """A reduction over a warp that misses lane 31."""
    return put(x.abs(), (..., slice(31, None, 32)), 0)


def remainder_dropped(a: Tensor, b: Tensor) -> Tensor:
    """Split-K in four, whose parts round down to whole blocks."""
    k = s.whole(a.shape[-1], 128) or a.shape[-1]
    return sums.plain(a[..., :k], b[..., :k])


def row_from_tile_before(x: Tensor) -> Tensor:
    return put(x, 128, x[127]) if len(x) > 128 else x


fp8 = Shelf("fp8_quant")
fp8.faulty(
    "lane_31",
    "scale",
    "amax",
    Fp8Quant(magnitude=one_lane_short),
    granularity=["group"],
    group_size=[128],
    format=["e4m3fnuz"],
    dtype=["bfloat16"],
    where="k % 128 == 0",
)
fp8.faulty(
    "maximum_of_e5m2_fnuz",
    "fnuz",
    "saturates at|scale",
    Fp8Quant(clamp=lambda t, _: t.clamp(-49152, 49152)),
    format=["e5m2fnuz"],
    granularity=["group"],
    dtype=["float16"],
)
fp8.faulty(
    "static_scale_floored",
    "scale",
    "only where|row",
    Fp8Quant(applied=lambda scale: scale.clamp_min(1e-4)),
    granularity=["tensor"],
    dtype=["bfloat16"],
    format=["e4m3fn"],
    numerics=Numerics(min_scale=1e-4),
)
fp8.faulty(
    "ties_toward_zero_if_negative",
    "rounding",
    "ties",
    Fp8Quant(rounding=s.ties_up),
    format=["e4m3fnuz"],
    granularity=["group"],
    dtype=["float32"],
    **HALF_STAGES,
)
fp8.faulty(
    "row_128", "tails", "row 128", w.given(Fp8Quant(), x=row_from_tile_before), granularity=["token"], format=["e5m2"]
)

mx_quant = Shelf("mx_quant")
mx_quant.faulty(
    "least_element_flushed",
    "rounding",
    "subnormal|zero where",
    MxQuant(rounded=s.flush(0.07)),
    format=["mxfp6_e3m2"],
    scale_rule=["rceil"],
    dtype=["float32"],
)
mx_quant.faulty(
    "exponent_capped",
    "codes",
    "amax is from",
    MxQuant(bounded=lambda e: e.clamp(-127, 124)),
    format=["mxfp4"],
    scale_rule=["ceil"],
    dtype=["bfloat16"],
)
mx_quant.faulty(
    "emax_of_e4m3",
    "scale",
    "exponent is 1 too high",
    MxQuant(exponent=lambda amax, grid, rule: shared_exponent(amax, replace(grid, greatest=240.0), rule)),
    format=["mxfp8_e4m3"],
    scale_rule=["floor"],
    dtype=["float32"],
)

mx_dequant = Shelf("mx_dequant")
mx_dequant.faulty(
    "greatest_scale",
    "codes",
    "scale code is 254|NaN",
    MxDequant(scale=lambda c: e8m0(torch.where(c == 254, 255, c))),
    format=["mxfp6_e3m2"],
    out_dtype=["float32"],
)
mx_dequant.faulty(
    "ties_away",
    "rounding",
    says.TIES_AWAY,
    MxDequant(store=s.cast_with(s.ties_away)),
    format=["mxfp4"],
    out_dtype=["float16"],
)

mx_qdq = Shelf("mx_qdq")
mx_qdq.faulty(
    "lane_31",
    "scale",
    "amax",
    MxQdq(MxQuant(magnitude=one_lane_short)),
    format=["mxfp6_e2m3"],
    scale_rule=["rceil"],
    dtype=["bfloat16"],
    where="k % 64 == 0",
)
mx_qdq.faulty(
    "five_rounds_up",
    "rounding",
    "ties|only where",
    MxQdq(MxQuant(clamp=lambda t, most: torch.where(t.abs() == 5, 1.2 * t, t).clamp(-most, most))),
    format=["mxfp4"],
    scale_rule=["rceil"],
    dtype=["bfloat16"],
)

gguf_dequant = Shelf("gguf_dequant")
gguf_dequant.faulty(
    "minimum_without_sign",
    "codes",
    "minimum|sign",
    reading(dmin=torch.abs),
    qtype=["Q2_K"],
    out_dtype=["bfloat16"],
    numerics=Numerics(intermediates="bfloat16"),
)
gguf_dequant.faulty(
    "scale_through_bfloat16",
    "narrow",
    "16-bit",
    reading(d=s.through(BF16)),
    qtype=["IQ1_S"],
    out_dtype=["float16"],
    **HALF_STAGES,
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "split_k_remainder",
    "tails",
    "last \\d+ of K",
    int8(dot=remainder_dropped),
    numerics=Q8_1,
    qtype=["Q5_0"],
    dtype=["float16"],
)
matvec.faulty(
    "last_sub_block_unsigned",
    "codes",
    "sub-scale|the weight W",
    Product(reading(sub=lambda sub: put(sub, (..., -1), sub[:, -1].abs())), Int8Blocks(256)),
    numerics=Q8_K,
    qtype=["IQ4_XS"],
    dtype=["float32"],
)
matvec.faulty(
    "activations_round_down",
    "rounding",
    "activations",
    int8(activations=replace(INT8, rounding=torch.floor)),
    numerics=Q8_1,
    qtype=["Q3_K"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "row_128",
    "tails",
    "row 128",
    w.given(int8(), x=row_from_tile_before),
    numerics=Q8_1,
    qtype=["IQ1_S"],
    dtype=["float16"],
)
matmul.faulty(
    "result_through_float16",
    "narrow",
    "overflow|16-bit|twice",
    Product(store=lambda y, dtype: y.to(F16).to(dtype)),
    qtype=["Q4_1"],
    dtype=["bfloat16"],
)
matmul.faulty(
    "weights_in_fp8",
    "narrow",
    "FP8|weight",
    Product(Decoder(stage="own"), weights=s.through_fp8("e4m3fn")),
    numerics=Numerics(intermediates="bfloat16"),
    qtype=["Q8_0"],
)

moe = Shelf("awq_moe")
moe.faulty(
    "last_expert_skipped",
    "tails",
    "expert",
    w.rewired(
        NARROW,
        lambda a: {
            "topk_ids": torch.where((a["topk_ids"] == len(a["w2"]) - 1) & (len(a["w2"]) > 8), -1, a["topk_ids"])
        },
    ),
    group_size=[128],
    without=["expert_map"],
    **BFLOAT,
)
moe.faulty(
    "zero_point_15",
    "codes",
    "zero point",
    Moe(first=Layer(zeros=lambda z: unpack(z).clamp_max(14)), stage="own"),
    group_size=[-1],
    **OWN,
)
moe.faulty(
    "quick_sigmoid",
    "factor",
    "SiLU",
    Moe(gate=lambda g: g * (g / 6 + 0.5).clamp(0, 1), stage="own"),
    group_size=[64],
    **BFLOAT,
)
moe.faulty(
    "hidden_saturates",
    "saturation",
    "saturat|row",
    Moe(hidden=lambda h: h.clamp(-448, 448), gate=silu, stage="own"),
    group_size=[32],
    **HALF,
)
moe.faulty(
    "split_k_remainder",
    "tails",
    "last \\d+ of",
    both(Layer(dot=remainder_dropped), stage="own"),
    group_size=[32],
    **BFLOAT,
)

mla = Shelf("mla_prefill")
mla.faulty(
    "diagonal_tile_unmasked",
    "mask",
    "token|mod",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) | ((q + more >= 384) & (k // 16 == (q + more) // 16))),
    **HOPPER,
)
mla.faulty(
    "last_two_heads_swapped",
    "packing",
    "head",
    w.given(CAST, k=lambda k: put(k, (slice(None), slice(14, 16)), k[:, 14:16].flip(1))),
    where="heads == 16",
    **CASTING,
)
mla.faulty(
    "lse_total_saturates",
    "mask",
    "saturates|last \\d+ tokens",
    Attention(lse=lambda peak, total: peak + total.clamp_max(100).log()),
    dtype=["float8_e4m3fnuz"],
)
mla.faulty(
    "partial_outputs_in_fp8",
    "narrow",
    "last \\d+ tokens|FP8",
    replace(FP8, chunk=128, partial=s.through_fp8("e4m3fn")),
    **FP8_P,
)
mla.faulty(
    "first_key_of_long_sequences",
    "mask",
    "last \\d+ tokens|token",
    replace(FLASH, visible=lambda q, k, more: (k <= q + more) & ((k > 0) | (q < 192))),
    **BF16_P,
)
