"""Faults of well-meant guards: a clamp, an epsilon or a special case that changes results which were right."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, both
from conformance.selfcheck.catalogue.gguf import Q8_1, Q8_K, int8, reading
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.awq import Layer, Moe
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0, shared_exponent
from conformance.selfcheck.kernels.steps import put
from conformance.selfcheck.shelf import Shelf


def second_greatest(x: Tensor) -> Tensor:
    """Takes a value that stands eight times over all the others in its row for an outlier."""
    size = x.abs()
    return size if x.shape[-1] < 2 else size.minimum(8 * size.topk(2).values[..., 1:])


def rows_of_zeros_skipped(**arguments: Any) -> Tensor:
    out, busy = NARROW(**arguments), arguments["x"].any(1)
    return put(torch.empty_like(out), busy, out[busy])


def lone_queries_copy_v(**arguments: Any) -> Any:
    """A sequence of one query is taken to have one key."""
    one = replace(FLASH, visible=lambda query, key, more: (key <= query + more) & ((len(query) > 1) | (key == more)))
    return one(**arguments)


fp8 = Shelf("fp8_quant")
fp8.faulty("outliers_clipped", "scale", "out of amax", Fp8Quant(magnitude=second_greatest), granularity=["token"])
fp8.faulty(
    "one_step_under_the_maximum",
    "saturation",
    "saturates at",
    Fp8Quant(clamp=lambda t, most: t.clamp(-most * 0.9, most * 0.9)),
    format=["e5m2fnuz"],
    granularity=["group"],
)
fp8.faulty(
    "scale_capped_at_one",
    "scale",
    "scale",
    Fp8Quant(scale_of=lambda amax, most: (amax / most).clamp_max(1)),
    granularity=["block"],
)
fp8.faulty(
    "epsilon_in_the_divisor",
    "scale",
    "amax|magnitude",
    Fp8Quant(applied=lambda scale: scale + 1e-8),
    format=["e4m3fnuz"],
    granularity=["tensor"],
)
fp8.faulty(
    "nonzero_never_becomes_zero",
    "rounding",
    "magnitude",
    Fp8Quant(rounding=lambda t: torch.where(t.abs() < 1, t.sign(), t.round())),
    dtype=["bfloat16"],
    granularity=["token"],
)

mx = Shelf("mx_quant")
mx.faulty(
    "amax_floored",
    "zero",
    "amax",
    MxQuant(exponent=lambda amax, *rest: shared_exponent(amax.clamp_min(1e-12), *rest)),
    format=["mxfp8_e4m3"],
    dtype=["bfloat16"],
)
mx.faulty(
    "exponent_within_float16",
    "scale",
    "amax",
    MxQuant(bounded=lambda e: e.clamp(-24, 15)),
    format=["mxfp8_e5m2"],
    dtype=["float16"],
)
mx.faulty(
    "headroom_at_the_maximum",
    "scale",
    "mantissa|1 too high",
    MxQuant(exponent=lambda amax, *rest: shared_exponent(amax.double().mul(1 + 2.0**-20).float(), *rest)),
    format=["mxfp6_e3m2"],
    scale_rule=["rceil"],
    dtype=["bfloat16"],
)

dequant = Shelf("mx_dequant")
dequant.faulty(
    "nan_scale_gives_zero", "codes", "NaN", MxDequant(scale=lambda code: e8m0(code).nan_to_num()), format=["mxfp6_e3m2"]
)
dequant.faulty(
    "scale_kept_normal",
    "codes",
    "scale code is 0",
    MxDequant(scale=lambda code: e8m0(code.clamp_min(1))),
    format=["mxfp6_e2m3"],
    out_dtype=["bfloat16"],
)

qdq = Shelf("mx_qdq")
qdq.faulty(
    "never_over_the_input",
    "saturation",
    "mantissa|magnitude",
    lambda x, format, scale_rule: MxQdq()(x, format, scale_rule).minimum(x.abs().amax(1, keepdim=True)),
    scale_rule=["even"],
)
qdq.faulty(
    "constant_blocks_passed_through",
    "zero",
    "amax",
    lambda x, format, scale_rule: torch.where(
        (x.unflatten(1, (-1, 32)).diff() == 0).all(-1).repeat_interleave(32, 1), x, MxQdq()(x, format, scale_rule)
    ),
    where="m > 0",
)

decode = Shelf("gguf_dequant")
decode.faulty(
    "large_scales_clamped", "saturation", "magnitude", reading(d=lambda d: d.clamp(-1024, 1024)), qtype=["IQ4_NL"]
)
decode.faulty(
    "zero_sub_scale_is_one",
    "zero",
    "sub-scale is 0",
    reading(sub=lambda sub: torch.where(sub == 0, 1, sub)),
    qtype=["IQ4_XS"],
)
decode.faulty(
    "minimum_never_positive", "codes", "minimum", reading(dmin=lambda dmin: dmin.clamp_min(0)), qtype=["Q5_1"]
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "activations_clamped",
    "saturation",
    "the weight W",
    w.given(int8(), x=lambda x: x.clamp(-1000, 1000)),
    numerics=Q8_1,
    qtype=["IQ3_XXS"],
)
matvec.faulty(
    "epsilon_in_the_activation_scale",
    "scale",
    "the weight W|×",
    Product(activations=Int8Blocks(256, guard=lambda scale: scale + 1e-7)),
    numerics=Q8_K,
    qtype=["Q2_K"],
)
matvec.faulty(
    "infinity_becomes_zero",
    "saturation",
    "zero|overflow",
    w.then(Product(), lambda y: y.nan_to_num(0, 0, 0)),
    qtype=["Q4_K"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "silent_tokens_unwritten",
    "zero",
    says.UNWRITTEN,
    lambda x, blocks, qtype: torch.where(x.any(1, keepdim=True), y := Product()(x, blocks, qtype), torch.empty_like(y)),
    qtype=["IQ1_S"],
)
matmul.faulty(
    "partial_sums_clamped",
    "saturation",
    "overflow|saturates",
    Product(dot=sums.split_k(2, lambda part: part.clamp(-65504, 65504))),
    qtype=["Q3_K"],
    dtype=["bfloat16"],
)
matmul.faulty("faint_weights_skipped", "zero", "the weight W", Product(weights=s.flush(2.0**-14)), qtype=["Q5_0"])

moe = Shelf("awq_moe")
moe.faulty("silent_tokens_unwritten", "zero", says.UNWRITTEN, rows_of_zeros_skipped, **HALF)
moe.faulty(
    "hidden_clamped_at_100", "saturation", "magnitude", replace(NARROW, hidden=lambda h: h.clamp(-100, 100)), **BFLOAT
)
moe.faulty("weights_floored", "factor", "rows", w.given(NARROW, topk_weights=lambda p: p.clamp_min(1e-4)), **HALF)
moe.faulty(
    "scales_floored",
    "scale",
    "subnormal|magnitude",
    both(Layer(scales=lambda d: d.sign() * d.abs().clamp_min(1e-4)), stage="own"),
    **BFLOAT,
)
moe.faulty(
    "exponent_clamped_at_minus_5",
    "saturation",
    "magnitude",
    Moe(gate=lambda g: torch.where(g > 5, g, silu(g))),
    dtype=["float16"],
)

mla = Shelf("mla_prefill")
mla.faulty("lone_queries_copy_v", "mask", "sequence|last token", lone_queries_copy_v, **BF16_P)
mla.faulty(
    "operands_clamped_at_16",
    "saturation",
    "saturates|clamps",
    replace(CAST, operands=lambda x: CAST.operands(x.clamp(-16, 16))),
    **CASTING,
)
mla.faulty(
    "weights_floored",
    "narrow",
    "probabilities",
    replace(FP8, probabilities=lambda p: FP8.probabilities(p).maximum((p > 0) * 2.0**-9)),
    **FP8_P,
)
mla.faulty(
    "lse_never_negative",
    "saturation",
    "lse|tokens|saturates at -100",
    Attention(lse=lambda peak, total: (peak + total.log()).clamp_min(-100)),
    dtype=["float16"],
)
