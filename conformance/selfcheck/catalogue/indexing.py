"""Faults of index arithmetic: the wrong neighbour, the wrong extent, a remainder taken by the wrong divisor."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, both
from conformance.selfcheck.catalogue.gguf import Q8_1, Q8_K, bytes_changed, int8, reading
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.awq import Layer, Moe, unpack
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0
from conformance.selfcheck.kernels.steps import put
from conformance.selfcheck.shelf import Shelf


def clamped(axis: int, last: int) -> s.Step:
    """As if the index along an axis stopped at `last`."""
    return lambda x: x.index_select(axis, torch.arange(x.shape[axis]).clamp_max(last))


def repeated(axis: int, index: int) -> s.Step:
    """One place along an axis takes what stands before it."""

    def step(x: Tensor) -> Tensor:
        places = torch.arange(x.shape[axis])
        return (
            x.index_select(axis, places - (places == index % max(len(places), 1)).long() * (places > 0))
            if index < len(places)
            else x
        )

    return step


def square_transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous() if x.shape[-1] == x.shape[-2] else x


def of_the_first_sequence(**arguments: Any) -> Any:
    """The log-sum-exp is stored at a token's place in its sequence, not in the batch."""
    starts = arguments["cu_seqlens"]
    places = torch.arange(int(starts[-1])) - starts[:-1].repeat_interleave(starts.diff())
    return w.then(FLASH, lambda lse: put(torch.zeros_like(lse), places, lse), 1)(**arguments)


fp8 = Shelf("fp8_quant")
fp8.faulty(
    "square_scales_transposed",
    "strides",
    "transposed",
    w.then(Fp8Quant(), square_transposed, 1),
    granularity=["block"],
)
fp8.faulty(
    "last_group_takes_the_one_before",
    "tails",
    "last \\d+ columns",
    Fp8Quant(applied=repeated(1, -1)),
    granularity=["group"],
    format=["e5m2"],
    dtype=["float32"],
)
fp8.faulty(
    "rows_stop_at_1023", "index", "last \\d+ scale rows", w.given(Fp8Quant(), x=clamped(0, 1023)), granularity=["token"]
)
fp8.faulty(
    "padding_before_the_rows",
    "tails",
    "row",
    w.then(Fp8Quant(), lambda q: q.view(torch.uint8).roll(int(len(q) == 17), 0).view(q.dtype)),
    granularity=["token"],
    where="m < 17",
)
fp8.faulty(
    "last_column_stale",
    "tails",
    says.UNWRITTEN,
    w.then(Fp8Quant(), w.unwritten_tail(1, 2)),
    format=["e4m3fnuz"],
    granularity=["block"],
    dtype=["bfloat16"],
)

mx = Shelf("mx_quant")
mx.faulty(
    "block_32_of_a_row",
    "index",
    "block 32",
    MxQuant(bounded=lambda e: repeated(1, 32)(e.clamp(-127, 127))),
    format=["mxfp8_e4m3"],
)
mx.faulty(
    "last_code_repeats",
    "packing",
    "last column",
    MxQuant(codes=repeated(1, -1)),
    format=["mxfp6_e2m3"],
    scale_rule=["ceil"],
    dtype=["float32"],
)
mx.faulty(
    "square_scales_transposed", "strides", "transposed", w.then(MxQuant(), square_transposed, 1), format=["mxfp4"]
)

dequant = Shelf("mx_dequant")
dequant.faulty("row_256", "index", "row 256", w.given(MxDequant(), scale=repeated(0, 256)), format=["mxfp6_e3m2"])
dequant.faulty(
    "scales_stop_at_127",
    "index",
    "last 32 columns",
    MxDequant(scale=lambda code: e8m0(clamped(1, 127)(code))),
    format=["mxfp8_e5m2"],
)

qdq = Shelf("mx_qdq")
qdq.faulty(
    "last_row_repeats",
    "tails",
    "last row",
    w.given(MxQdq(), x=repeated(0, -1)),
    format=["mxfp8_e4m3"],
    scale_rule=["rceil"],
)
qdq.faulty(
    "lane_16_of_amax",
    "tails",
    "amax",
    MxQdq(MxQuant(magnitude=lambda x: repeated(2, 16)(x.abs()))),
    format=["mxfp6_e3m2"],
    scale_rule=["ceil"],
    dtype=["float16"],
)

decode = Shelf("gguf_dequant")
decode.faulty(
    "seventh_sub_scale", "packing", "columns", reading(sub=repeated(1, 7)), qtype=["IQ2_XXS"], out_dtype=["float32"]
)
decode.faulty("row_256", "index", "row 256", w.given(reading(), blocks=repeated(0, 256)), qtype=["Q5_K"])
decode.faulty(
    "last_byte_unread",
    "packing",
    "15 mod 16",
    bytes_changed(slice(16, 17), lambda b: b * 0),
    qtype=["MXFP4"],
    out_dtype=["bfloat16"],
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "activation_2048", "index", "the weight W", w.given(int8(), x=repeated(1, 2048)), numerics=Q8_1, qtype=["Q5_1"]
)
matvec.faulty(
    "rows_stop_at_255",
    "index",
    "last \\d+ columns",
    w.given(int8(), blocks=clamped(0, 255)),
    numerics=Q8_1,
    qtype=["IQ4_NL"],
)
matvec.faulty(
    "fifth_minimum",
    "packing",
    "the weight W",
    Product(reading(low=repeated(1, 4)), Int8Blocks(256)),
    numerics=Q8_K,
    qtype=["Q5_K"],
    dtype=["float32"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "square_output_transposed",
    "strides",
    "transposed",
    w.then(int8(), square_transposed),
    numerics=Q8_1,
    qtype=["Q8_0"],
)
matmul.faulty("token_256", "index", "row 256", w.given(int8(), x=repeated(0, 256)), numerics=Q8_1, qtype=["IQ1_S"])
matmul.faulty(
    "one_activation_of_4096", "index", "the weight W", w.given(Product(), x=repeated(1, 4095)), qtype=["TQ2_0"]
)

moe = Shelf("awq_moe")
moe.faulty("sixth_weight", "index", "slot|weights", w.given(NARROW, topk_weights=repeated(1, 5)), **HALF)
moe.faulty(
    "last_zero_points",
    "tails",
    "last 8 columns",
    Moe(second=Layer(zeros=lambda z: unpack(repeated(1, -1)(z))), stage="own"),
    **BFLOAT,
)
moe.faulty("experts_stop_at_255", "index", "expert", replace(NARROW, source=lambda e: min(e, 255)), **BFLOAT)
moe.faulty("hidden_unit_1024", "index", "of N", replace(NARROW, hidden=repeated(1, 1024)), **HALF)
moe.faulty(
    "token_64_of_an_expert", "index", "row|expert", both(Layer(activations=repeated(0, 64)), stage="own"), **HALF
)

mla = Shelf("mla_prefill")
mla.faulty("lse_by_place_in_sequence", "index", "lse|sequence", of_the_first_sequence, **BF16_P)
mla.faulty("value_512", "index", "tokens", w.given(FP8, v=repeated(0, 512)), **FP8_P)
mla.faulty("channel_128_of_keys", "packing", "channel", w.given(CAST, k=repeated(2, 128)), **CASTING)
mla.faulty("heads_stop_at_63", "index", "heads", w.given(FLASH, q=clamped(1, 63)), **BF16_P)
