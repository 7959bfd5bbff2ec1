"""Slips of one constant, one comparison or one index."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P, HOPPER
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, OWN, both
from conformance.selfcheck.catalogue.gguf import INT8, Q8_1, Q8_K, bytes_changed, int8, reading, replaced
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

BFLOAT_STAGES = Numerics(intermediates="bfloat16")


def no_carry(t: Tensor, most: float) -> Tensor:
    """A mantissa that rounds up to the next binade stays in its own."""
    fraction, exponent = torch.frexp(t.clamp(-most, most))
    return torch.ldexp(fraction.clamp(-0.9375, 0.9375), exponent)


def one_term_twice(a: Tensor, b: Tensor) -> Tensor:
    """Two halves of K that overlap by one."""
    middle = a.shape[-1] // 2
    return sums.plain(a[..., : middle + 1], b[..., : middle + 1]) + sums.plain(a[..., middle:], b[..., middle:])


def last_from_before(x: Tensor) -> Tensor:
    return put(x, (..., -1), x[..., -2]) if x.shape[-1] > 1 else x


fp8 = Shelf("fp8_quant")
fp8.faulty(
    "no_carry",
    "rounding",
    "only where|truncates",
    Fp8Quant(clamp=no_carry),
    format=["e4m3fn"],
    granularity=["block"],
    dtype=["float16"],
    numerics=BFLOAT_STAGES,
)
fp8.faulty(
    "maximum_of_447",
    "scale",
    "scale is",
    Fp8Quant(limit=lambda _: 447.0),
    format=["e4m3fn"],
    granularity=["tensor"],
    dtype=["float32"],
)
fp8.faulty(
    "floor_on_amax",
    "scale",
    "only where amax|scale is",
    Fp8Quant(amax=lambda amax: amax.clamp_min(1e-6)),
    numerics=Numerics(min_scale=1e-6),
    granularity=["group"],
    format=["e5m2"],
)
fp8.faulty(
    "bound_in_groups",
    "factor",
    "scale_ub",
    w.given(Fp8Quant(), scale_ub=lambda _: None),
    granularity=["group"],
    format=["e4m3fnuz"],
    dtype=["bfloat16"],
)
fp8.faulty(
    "tail_rounds_down",
    "tails",
    "last \\d+ columns|truncates",
    Fp8Quant(
        rounding=lambda t: put(
            t.round(), (..., slice(s.whole(t.shape[-1], 4), None)), t[..., s.whole(t.shape[-1], 4) :].trunc()
        )
    ),
    format=["e5m2fnuz"],
    granularity=["token"],
)

mx_quant = Shelf("mx_quant")
mx_quant.faulty(
    "even_threshold",
    "scale",
    "exponent is 1 too",
    MxQuant(exponent=lambda amax, grid, rule: shared_exponent(amax * 0.99, grid, rule)),
    format=["mxfp6_e3m2"],
    scale_rule=["even"],
    dtype=["float16"],
)
mx_quant.faulty(
    "no_carry",
    "rounding",
    "only where|truncates",
    MxQuant(clamp=no_carry),
    format=["mxfp8_e4m3"],
    scale_rule=["ceil"],
    dtype=["bfloat16"],
)
mx_quant.faulty(
    "third_code_loses_a_bit",
    "packing",
    "mod 4",
    MxQuant(codes=lambda c: put(c, (..., slice(2, None, 4)), c[..., 2::4] & 47)),
    format=["mxfp6_e2m3"],
    dtype=["float32"],
)

mx_dequant = Shelf("mx_dequant")
mx_dequant.faulty(
    "last_scale_of_row",
    "tails",
    "last 32 columns",
    w.given(MxDequant(), scale=last_from_before),
    format=["mxfp8_e4m3"],
    out_dtype=["float32"],
    where="k % 256 == 0",
)
mx_dequant.faulty(
    "scale_saturates_in_float16",
    "narrow",
    "scale code",
    MxDequant(scale=lambda c: e8m0(c).clamp_max(65504)),
    format=["mxfp8_e5m2"],
    out_dtype=["float16"],
)

mx_qdq = Shelf("mx_qdq")
mx_qdq.faulty(
    "negative_maximum",
    "saturation",
    "only where|saturates",
    MxQdq(MxQuant(clamp=lambda t, most: t.clamp(-24, most))),
    format=["mxfp6_e3m2"],
    scale_rule=["floor"],
    dtype=["float16"],
)
mx_qdq.faulty(
    "subnormal_inputs",
    "rounding",
    "subnormal|only where amax",
    MxQdq(MxQuant(load=s.flush(2.0**-14))),
    format=["mxfp4"],
    scale_rule=["ceil"],
    dtype=["float16"],
)

gguf_dequant = Shelf("gguf_dequant")
gguf_dequant.faulty(
    "third_high_bits",
    "packing",
    "mod 256",
    bytes_changed(slice(106, 107), lambda b: b & 207),
    qtype=["Q3_K"],
    out_dtype=["float32"],
)
gguf_dequant.faulty(
    "minimum_slightly_high",
    "narrow",
    "16-bit",
    reading(low=lambda m: m * (1 + 2.0**-11)),
    qtype=["Q4_K"],
    out_dtype=["bfloat16"],
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "one_term_twice",
    "tails",
    "the weight W",
    Product(activations=Int8Blocks(256), dot=one_term_twice),
    numerics=Q8_K,
    qtype=["Q2_K"],
    dtype=["bfloat16"],
)
matvec.faulty(
    "activation_minus_127",
    "saturation",
    "activation",
    int8(activations=replace(INT8, codes=lambda q: q.clamp_min(-126))),
    numerics=Q8_1,
    qtype=["Q8_0"],
)
matvec.faulty(
    "last_row_repeats",
    "tails",
    "last column",
    w.then(int8(), last_from_before),
    numerics=Q8_1,
    qtype=["TQ2_0"],
    dtype=["float32"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "one_term_twice",
    "tails",
    "the weight W",
    Product(Decoder(stage="own"), dot=one_term_twice),
    numerics=BFLOAT_STAGES,
    qtype=["IQ3_XXS"],
    where="k >= 512",
)
matmul.faulty(
    "table_entry",
    "codes",
    "code|weight",
    Product(replace(reading(codes=replaced(12, 8)), stage="own")),
    numerics=BFLOAT_STAGES,
    qtype=["MXFP4"],
    dtype=["bfloat16"],
)
matmul.faulty(
    "tile_overrun", "memory", says.OVERRUN, w.then(Product(), w.overrunning(8)), qtype=["Q5_K"], dtype=["bfloat16"]
)

moe = Shelf("awq_moe")
moe.faulty(
    "one_term_twice",
    "tails",
    "rows? \\d+",
    Moe(second=Layer(dot=one_term_twice), stage="own"),
    group_size=[128],
    **BFLOAT,
)
moe.faulty(
    "last_column_scale", "tails", "last column", w.given(NARROW, w2_scales=last_from_before), group_size=[-1], **HALF
)
moe.faulty(
    "weights_sorted", "factor", "weights", w.given(NARROW, topk_weights=lambda p: p.sort(descending=True).values), **OWN
)
moe.faulty(
    "int8_hidden_truncated",
    "rounding",
    "truncat|0\\.9",
    Moe(second=Layer(activations=Int8Blocks(rounding=torch.trunc))),
    numerics=Numerics(activation_block=32),
)
moe.faulty(
    "code_15",
    "codes",
    "code|row",
    both(Layer(codes=lambda q: unpack(q).clamp_max(14)), stage="own"),
    group_size=[64],
    **BFLOAT,
)

mla = Shelf("mla_prefill")
mla.faulty(
    "log2_e_of_three_digits",
    "factor",
    "softmax_scale|16-bit",
    Attention(exp=lambda x: torch.exp2(x * 1.44), probabilities=s.through(F16)),
    numerics=Numerics(probabilities="float16"),
    dtype=["float16"],
)
mla.faulty(
    "key_64_counted_twice",
    "mask",
    "last \\d+ tokens",
    replace(FP8, logits=lambda x: put(x, (..., slice(64, 65)), x[..., 64:65] + math.log(2))),
    **HOPPER,
)
mla.faulty("last_value_column", "tails", "last column", w.given(CAST, v=last_from_before), **CASTING)
mla.faulty(
    "v_scale_in_bfloat16",
    "narrow",
    "v_scale|16-bit|×",
    w.given(FP8, v_scale=lambda x: torch.tensor(x).to(BF16).item()),
    **FP8_P,
)
mla.faulty(
    "extra_keys_off_by_one",
    "mask",
    "own key",
    replace(FLASH, visible=lambda q, k, more: k <= q + max(more - 1, 0)),
    **BF16_P,
)
