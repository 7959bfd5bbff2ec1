"""Faults of kernels that were tuned: a step skipped, fused, hoisted out of a loop or shared between lanes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FP8, FP8_P
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW
from conformance.selfcheck.catalogue.gguf import INT8, Q8_1, Q8_K, int8, reading
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.awq import Layer, Moe
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Decoder, Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0, shared_exponent
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf


def of_the_even_row(x: Tensor) -> Tensor:
    return x[torch.arange(len(x)) // 2 * 2]


def second_pass_on_the_tail(x: Tensor) -> Tensor:
    """The last vector is moved back to end with the row, and the terms that it overlaps count twice."""
    k = x.shape[-1]
    overlap = slice(k - 128, s.whole(k, 128))
    return put(x, (..., overlap), 2 * x[..., overlap]) if k > 128 else x


def first_slot_overwritten(slots: Tensor) -> Tensor:
    """Slot 0 stores where the others add, so a token that skips it adds to what was there."""
    return slots.sum(1) + torch.where(slots[:, 0].eq(0).all(-1, keepdim=True), torch.empty_like(slots[:, 0]), 0)


def skips_faint_tiles(logits: Tensor) -> Tensor:
    """Leaves out a tile of weights that are all under 1/256."""
    return logits * (logits.amax(-1, keepdim=True) > 2.0**-8)


def v_scale_folded(arguments: dict[str, Any]) -> dict[str, Any]:
    v = arguments["v"]
    return {"v": (v.float() * (arguments["v_scale"] or 1.0)).to(v.dtype), "v_scale": None}


fp8 = Shelf("fp8_quant")
fp8.faulty(
    "amax_of_every_other",
    "tails",
    "out of amax",
    Fp8Quant(magnitude=lambda x: put(x.abs(), (..., slice(1, None, 2)), 0)),
    granularity=["group"],
    dtype=["float32"],
)
fp8.faulty(
    "scale_shared_by_two_rows",
    "scale",
    "rows 1 mod 2|scale",
    Fp8Quant(applied=of_the_even_row),
    granularity=["token"],
    format=["e5m2fnuz"],
)
fp8.faulty(
    "rounding_by_adding_half",
    "rounding",
    "ties",
    Fp8Quant(rounding=lambda t: torch.where(t.abs() < 4, s.ties_away(t), t.round())),
    format=["e4m3fn"],
    granularity=["block"],
)
fp8.faulty(
    "margin_on_amax", "scale", "scale is", Fp8Quant(amax=lambda amax: amax * (1 + 2.0**-16)), granularity=["tensor"]
)
fp8.faulty(
    "static_scale_returned_inverted",
    "factor",
    "reciprocal",
    w.only_if(lambda a: a["scale"] is not None, w.then(Fp8Quant(), torch.reciprocal, 1), Fp8Quant()),
    granularity=["group"],
)

mx = Shelf("mx_quant")
mx.faulty(
    "exponent_of_the_even_row",
    "scale",
    "rows 1 mod 2",
    MxQuant(bounded=lambda e: of_the_even_row(e.clamp(-127, 127))),
    format=["mxfp6_e2m3"],
    dtype=["float32"],
)
mx.faulty(
    "reciprocal_of_the_top_scale",
    "codes",
    "amax|zero",
    MxQuant(divide=lambda x, scale: x * s.flush(2.0**-120)(1 / scale)),
    format=["mxfp4"],
    scale_rule=["rceil"],
)
mx.faulty(
    "sign_lost_on_saturation",
    "saturation",
    "saturate",
    MxQuant(clamp=lambda t, most: torch.where(t.abs() > most, most, t)),
    format=["mxfp8_e5m2"],
    scale_rule=["floor"],
)

dequant = Shelf("mx_dequant")
dequant.faulty(
    "scale_of_the_even_row",
    "packing",
    "rows 1 mod 2",
    MxDequant(scale=lambda code: e8m0(of_the_even_row(code))),
    format=["mxfp8_e5m2"],
    out_dtype=["float32"],
)
dequant.faulty(
    "ties_away_into_subnormals",
    "rounding",
    says.TIES_AWAY,
    MxDequant(store=s.cast_with(s.ties_away)),
    format=["mxfp4"],
    out_dtype=["float16"],
)

qdq = Shelf("mx_qdq")
qdq.faulty(
    "faint_blocks_passed_through",
    "zero",
    "amax",
    lambda x, format, scale_rule: torch.where(x.abs() < 1e-7, x, MxQdq()(x, format, scale_rule)),
    dtype=["float32"],
)
qdq.faulty(
    "amax_by_its_high_byte",
    "scale",
    "rule floor",
    MxQdq(
        MxQuant(exponent=lambda amax, *rest: shared_exponent(s.Grid(2, -126, torch.inf).snap(amax, torch.trunc), *rest))
    ),
    format=["mxfp6_e2m3"],
    scale_rule=["even"],
)

decode = Shelf("gguf_dequant")
decode.faulty(
    "sub_scale_hoisted", "packing", "mod 32", reading(sub=lambda sub: of_the_even_row(sub.T).T), qtype=["Q3_K"]
)
decode.faulty(
    "minimum_fused_in_bfloat16",
    "narrow",
    "intermediates",
    Decoder(stage=BF16),
    qtype=["Q5_1"],
    numerics=Numerics(intermediates="float16"),
)
decode.faulty(
    "last_block_of_a_pair",
    "tails",
    "last 256 columns|last row",
    reading(d=lambda d: put(d, slice(s.whole(len(d), 2), None), d[:1])),
    qtype=["IQ3_XXS"],
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "tail_overlaps",
    "tails",
    "the weight W",
    int8(activations=lambda x: second_pass_on_the_tail(INT8(x))),
    numerics=Q8_1,
    qtype=["MXFP4"],
)
matvec.faulty(
    "one_activation_scale",
    "narrow",
    "int8|activation",
    int8(activations=Int8Blocks(1024)),
    numerics=Q8_K,
    qtype=["TQ2_0"],
)
matvec.faulty(
    "warps_joined_in_bfloat16",
    "narrow",
    "intermediates|partial",
    Product(dot=sums.split_k(4, s.through(BF16))),
    qtype=["IQ1_S"],
    dtype=["bfloat16"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "codes_of_the_even_token",
    "packing",
    "rows 1 mod 2",
    int8(activations=lambda x: put(INT8(x), (..., -1), of_the_even_row(INT8(x))[:, -1])),
    numerics=Q8_1,
    qtype=["Q4_1"],
)
matmul.faulty(
    "small_results_flushed",
    "rounding",
    says.SUBNORMALS,
    Product(store=s.cast_flushing),
    qtype=["Q4_0"],
    dtype=["float16"],
)
matmul.faulty(
    "three_stages_of_k",
    "tails",
    "of K|the weight W",
    Product(dot=lambda a, b: sums.plain(put(a, (..., slice(768, 800)), 0), b)),
    qtype=["Q5_K"],
    dtype=["float16"],
)

moe = Shelf("awq_moe")
moe.faulty("first_slot_stores", "memory", says.STALE, replace(NARROW, combine=first_slot_overwritten), **BFLOAT)
moe.faulty(
    "weight_before_the_gate",
    "factor",
    "to the input",
    w.only_if(
        lambda a: a["topk_ids"].shape[1] == 1,
        w.rewired(
            NARROW,
            lambda a: {
                "x": (a["x"] * a["topk_weights"]).to(a["x"].dtype),
                "topk_weights": torch.ones_like(a["topk_weights"]),
            },
        ),
        NARROW,
    ),
    **HALF,
)
moe.faulty(
    "sigmoid_by_a_coarse_table",
    "narrow",
    "SiLU",
    replace(NARROW, gate=lambda g: g * torch.sigmoid((g * 16).round() / 16)),
    **HALF,
)
moe.faulty(
    "scales_prefetched_late",
    "packing",
    "rows 24 to 31 mod 32",
    Moe(first=Layer(group=lambda row, size: (row - 8) // size), stage="own"),
    **BFLOAT,
)
moe.faulty("faint_hidden_skipped", "zero", "zero", Moe(hidden=s.flush(2.0**-10), gate=silu), dtype=["float16"])

mla = Shelf("mla_prefill")
mla.faulty(
    "faint_tiles_skipped",
    "narrow",
    "probabilities|tokens",
    Attention(tile=64, probabilities=lambda p: s.through(BF16)(skips_faint_tiles(p))),
    **BF16_P,
)
mla.faulty("v_scale_folded_into_fp8", "narrow", "v_scale|operands", w.rewired(FP8, v_scale_folded), **FP8_P)
mla.faulty(
    "scaled_q_in_fp8", "narrow", "intermediates|operands", replace(CAST, scaled_q=s.through_fp8("e4m3fn")), **CASTING
)
mla.faulty(
    "total_not_rescaled_in_float16",
    "narrow",
    "intermediates|tokens",
    Attention(tile=16, total=s.through(F16), rescale=s.through(BF16)),
    dtype=["float16"],
)
