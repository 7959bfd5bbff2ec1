"""Faults that were thought up from kernels' code, with no regard to what the cases hold."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.api import Numerics
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, both
from conformance.selfcheck.catalogue.gguf import INT8, Q8_1, Q8_K, bytes_changed, int8, reading, replaced
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.awq import Layer, Moe, unpack
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Decoder, Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf


def wrapped(x: Tensor, axis: int, period: int) -> Tensor:
    """As if the index along an axis were kept in too few bits."""
    return x.index_select(axis, torch.arange(x.shape[axis]) % period)


def transposed_in_place(x: Tensor) -> Tensor:
    """Column-major data in a row-major shape."""
    return x.T.reshape(x.shape)


def saturated(most: float) -> s.Step:
    return lambda x: x.clamp(-most, most)


def key_offsets_from_queries(arguments: dict[str, Any]) -> dict[str, Any]:
    """The second sequence's keys are taken to start where its queries do."""
    keys = arguments["cu_seqlens_k"]
    return {} if keys is None or len(keys) < 3 else {"cu_seqlens_k": put(keys, 1, arguments["cu_seqlens"][1])}


fp8 = Shelf("fp8_quant")
fp8.faulty(
    "scales_column_major",
    "packing",
    "transposed",
    w.then(Fp8Quant(), transposed_in_place, output=1),
    granularity=["block"],
    dtype=["float16"],
    format=["e4m3fnuz"],
)
fp8.faulty(
    "amax_in_float16",
    "narrow",
    "16-bit|amax|NaN or Inf",
    Fp8Quant(amax=s.through(F16)),
    dtype=["bfloat16"],
    granularity=["tensor"],
    format=["e5m2"],
)
fp8.faulty(
    "scale_of_even_group",
    "factor",
    "amax|column",
    Fp8Quant(applied=lambda scale: scale[:, torch.arange(scale.shape[1]) // 2 * 2]),
    granularity=["group"],
    group_size=[64],
)
fp8.faulty(
    "scale_of_row_0",
    "factor",
    "row",
    Fp8Quant(applied=lambda scale: scale[:1].expand_as(scale)),
    granularity=["token"],
    dtype=["float32"],
    where="m > 8",
)
fp8.faulty(
    "coarse_reciprocal",
    "rounding",
    "16-bit|only where",
    Fp8Quant(divide=lambda x, scale: x * s.Grid(14, -126, 0).snap(1 / scale)),
    format=["e4m3fn"],
    granularity=["token"],
    dtype=["bfloat16"],
)
fp8.faulty(
    "bound_in_16_bits",
    "factor",
    "scale_ub|scale is",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp_max(torch.tensor(bound).to(BF16).item())),
)

mx_quant = Shelf("mx_quant")
mx_quant.faulty(
    "sign_of_rounded_up_subnormal",
    "codes",
    "-1×|only where",
    MxQuant(rounded=lambda t: torch.where(t == -0.125, 0.125, t)),
    format=["mxfp6_e2m3"],
    scale_rule=["ceil"],
)
mx_quant.faulty(
    "blocks_past_64",
    "index",
    "last \\d+ blocks",
    w.given(MxQuant(), x=lambda x: wrapped(x, 1, 2048)),
    format=["mxfp8_e4m3"],
)
mx_quant.faulty(
    "amax_of_half_a_block",
    "scale",
    "amax",
    MxQuant(magnitude=lambda x: x[..., :16].abs()),
    scale_rule=["rceil"],
    dtype=["float32"],
    format=["mxfp4"],
)

mx_dequant = Shelf("mx_dequant")
mx_dequant.faulty(
    "inf_code_is_a_number",
    "codes",
    "code",
    MxDequant(table=lambda t: torch.where(t.isinf(), t.sign() * 65536, t)),
    format=["mxfp8_e5m2"],
    out_dtype=["float32"],
)
mx_dequant.faulty(
    "scale_as_int8",
    "codes",
    "scale code",
    MxDequant(scale=lambda c: e8m0(torch.where(c > 200, c - 128, c))),
    format=["mxfp6_e2m3"],
    out_dtype=["bfloat16"],
)

mx_qdq = Shelf("mx_qdq")
mx_qdq.faulty("rows_past_255", "index", "last \\d+ rows", w.given(MxQdq(), x=lambda x: wrapped(x, 0, 256)))
mx_qdq.faulty(
    "input_through_bfloat16",
    "rounding",
    "twice|16-bit|exponent",
    MxQdq(MxQuant(load=s.through(BF16))),
    dtype=["float16"],
    format=["mxfp6_e3m2"],
)

gguf_dequant = Shelf("gguf_dequant")
gguf_dequant.faulty(
    "parity_bit",
    "codes",
    "mod 8",
    reading(codes=lambda q: put(q, (..., slice(7, None, 8)), q[:, 7::8].abs())),
    qtype=["IQ2_XXS"],
    out_dtype=["float32"],
)
gguf_dequant.faulty(
    "rows_past_64", "index", "last \\d+ rows", w.given(Decoder(), blocks=lambda b: wrapped(b, 0, 64)), qtype=["Q4_K"]
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "activation_scale_flushed",
    "rounding",
    "subnormal|small|zero where",
    int8(activations=replace(INT8, stored_scale=s.flush(2.0**-14))),
    numerics=Q8_1,
    qtype=["Q4_0"],
)
matvec.faulty(
    "block_sums_saturated",
    "narrow",
    "overflow|saturat",
    int8(block_sums=saturated(2048)),
    numerics=Q8_1,
    qtype=["Q4_K"],
    dtype=["bfloat16"],
)
matvec.faulty(
    "greatest_sub_scale",
    "codes",
    "sub-scale|the weight W",
    Product(reading(sub=replaced(63, 62)), Int8Blocks(256)),
    numerics=Q8_K,
    qtype=["Q5_K"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "columns_past_128",
    "index",
    "last \\d+ columns",
    w.given(Product(), blocks=lambda b: wrapped(b, 0, 128)),
    qtype=["Q5_K"],
)
matmul.faulty(
    "small_batch_path",
    "tails",
    "last 32",
    w.only_if(lambda a: 1 < len(a["x"]) <= 4, Product(weights=lambda m: put(m, (..., slice(-32, None)), 0)), Product()),
    qtype=["IQ4_NL"],
)
matmul.faulty(
    "high_bits_of_last_run",
    "packing",
    "the weight W",
    int8(bytes_changed(slice(191, 192), lambda b: b & 63)),
    numerics=Q8_1,
    qtype=["Q6_K"],
    dtype=["bfloat16"],
)

moe = Shelf("awq_moe")
moe.faulty(
    "signed_top_nibble",
    "packing",
    "mod 8|sign",
    both(Layer(codes=lambda q: put(unpack(q), (..., slice(7, None, 8)), (q >> 28).float())), stage="own"),
    **BFLOAT,
)
moe.faulty(
    "groups_past_8",
    "index",
    "group",
    Moe(second=Layer(group=lambda row, size: row // size % 8), stage="own"),
    group_size=[32],
    **HALF,
)
moe.faulty(
    "negative_gates_dropped", "rounding", "gate|zero where", Moe(gate=lambda g: silu(g) * (g > -8), stage="own"), **HALF
)
moe.faulty("ids_in_int8", "index", "expert", w.given(NARROW, topk_ids=lambda ids: ids.char().int()), **HALF)
moe.faulty("scales_through_bfloat16", "narrow", "16-bit", both(Layer(scales=s.through(BF16)), stage="own"), **HALF)

mla = Shelf("mla_prefill")
mla.faulty("key_offsets_from_queries", "mask", "sequence", w.rewired(FP8, key_offsets_from_queries), **FP8_P)
mla.faulty(
    "lse_offset",
    "factor",
    "lse",
    w.then(Attention(), lambda lse: lse + 0.01, output=1),
    numerics=Numerics(probabilities="bfloat16"),
    dtype=["float16"],
)
mla.faulty(
    "epsilon_in_denominator",
    "factor",
    "first \\d+ tokens",
    replace(CAST, tile=1 << 20, total=lambda total: total + 0.01),
    **CASTING,
)
mla.faulty(
    "logits_in_float16",
    "narrow",
    "16-bit|overflow",
    replace(FLASH, qk=lambda a, b: sums.plain(a, b).half().float()),
    **BF16_P,
)
