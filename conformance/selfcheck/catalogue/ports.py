"""Faults that come from porting a kernel: a constant, a width or a habit of another format or card."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.api import Numerics
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, both
from conformance.selfcheck.catalogue.gguf import Q8_1, Q8_K, bytes_changed, int8, reading, replaced
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.awq import Layer, Moe, unpack
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Decoder, Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0, shared_exponent
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf


def half_a_wave(x: Tensor) -> Tensor:
    """A reduction written for 32 lanes, on a wave of 64 that each hold eight elements."""
    return x.abs() * (torch.arange(x.shape[-1]) % 512 < 256)


def tails_in_the_next_group(scale: Tensor) -> Tensor:
    return put(scale, (..., -1), scale[..., -2]) if scale.shape[-1] % 4 == 1 and scale.shape[-1] > 1 else scale


def pairs_in_float16(a: Tensor, b: Tensor) -> Tensor:
    """Products are formed in packed float16, and only then widened."""
    return (a.unsqueeze(-2) * b.unsqueeze(-3)).to(F16).float().sum(-1)


def keys_of_the_longest(**arguments: Any) -> Any:
    """The mask is aligned by the batch's greatest excess of keys, not by each sequence's own."""
    starts, keys = arguments["cu_seqlens"], arguments["cu_seqlens_k"]
    most = 0 if keys is None else int((keys.diff() - starts.diff()).max())
    return replace(FLASH, visible=lambda query, key, _: key <= query + most)(**arguments)


fp8 = Shelf("fp8_quant")
fp8.faulty("amax_of_half_a_wave", "tails", "out of amax", Fp8Quant(magnitude=half_a_wave), granularity=["token"])
fp8.faulty(
    "least_subnormal_of_fn",
    "fnuz",
    "magnitude is from .* to 0\\.01",
    Fp8Quant(rounded=lambda t: torch.where(t.abs() < 2.0**-6, s.GRIDS["e4m3fn"].snap(t), t)),
    format=["e4m3fnuz"],
)
fp8.faulty(
    "clamps_before_scaling",
    "saturation",
    "scale|saturates",
    Fp8Quant(load=lambda x: x.clamp(-65504, 65504)),
    dtype=["bfloat16"],
)
fp8.faulty(
    "reciprocal_in_float16",
    "narrow",
    "intermediates",
    Fp8Quant(divide=lambda x, scale: x * s.GRIDS["float16"].snap(1 / scale)),
    format=["e5m2"],
    granularity=["block"],
)
fp8.faulty(
    "bound_as_a_floor_too",
    "scale",
    "scale",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp(bound / 448, bound)),
    granularity=["token"],
)

mx = Shelf("mx_quant")
mx.faulty(
    "blocks_of_64",
    "scale",
    "exponent",
    MxQuant(exponent=lambda amax, *rest: shared_exponent(torch.maximum(amax, amax.roll(-1, 1)), *rest)),
    format=["mxfp8_e5m2"],
    scale_rule=["rceil"],
)
mx.faulty(
    "e3m2_clamped_at_24",
    "saturation",
    "saturates at 24",
    MxQuant(clamp=lambda t, _: t.clamp(-24, 24)),
    format=["mxfp6_e3m2"],
    scale_rule=["even"],
)
mx.faulty(
    "rounds_through_e4m3",
    "rounding",
    "twice|ties|magnitude",
    MxQuant(clamp=lambda t, most: s.through_fp8("e4m3fn")(t.clamp(-most, most))),
    format=["mxfp4"],
    dtype=["bfloat16"],
)

dequant = Shelf("mx_dequant")
dequant.faulty(
    "scales_in_fours", "tails", "last 32 columns", MxDequant(scale=lambda c: tails_in_the_next_group(e8m0(c)))
)
dequant.faulty(
    "through_bfloat16_subnormals",
    "rounding",
    "twice|subnormal|magnitude",
    MxDequant(store=lambda x, dtype: x.to(BF16).to(dtype)),
    out_dtype=["float32"],
)
dequant.faulty(
    "nan_code_of_fnuz",
    "fnuz",
    "NaN",
    MxDequant(table=lambda values: put(values, 128, torch.nan)),
    format=["mxfp8_e4m3"],
)

qdq = Shelf("mx_qdq")
qdq.faulty(
    "results_clamped_to_float16",
    "saturation",
    "amax is from",
    MxQdq(dequantize=MxDequant(store=lambda x, dtype: x.clamp(-65504, 65504).to(dtype))),
    dtype=["bfloat16"],
    format=["mxfp6_e2m3"],
)
qdq.faulty(
    "small_negatives_round_down",
    "rounding",
    "magnitude|rounds down",
    MxQdq(MxQuant(rounding=lambda t: torch.where((t < 0) & (t > -0.5), -1.0, t.round()))),
    format=["mxfp8_e5m2"],
)

decode = Shelf("gguf_dequant")
decode.faulty("halved_elements", "codes", "code", reading(codes=replaced(-1, 0)), qtype=["MXFP4"])
decode.faulty("fifth_bits_big_endian", "packing", "column", bytes_changed(slice(4, 6), s.swap_pairs), qtype=["Q5_0"])
decode.faulty(
    "scale_as_bfloat16",
    "narrow",
    "truncates",
    reading(d=lambda d: s.GRIDS["bfloat16"].snap(d, torch.trunc)),
    qtype=["TQ2_0"],
    out_dtype=["bfloat16"],
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "levels_of_int7",
    "narrow",
    "activation|int8",
    int8(activations=Int8Blocks(levels=63)),
    numerics=Q8_1,
    qtype=["Q4_1"],
)
matvec.faulty(
    "products_in_float16",
    "narrow",
    "intermediates|overflow",
    Product(dot=pairs_in_float16),
    qtype=["IQ2_XXS"],
    dtype=["float16"],
)
matvec.faulty(
    "activation_scale_in_bfloat16",
    "narrow",
    "intermediates|the weight W",
    Product(activations=Int8Blocks(256, stored_scale=s.through(BF16))),
    numerics=Q8_K,
    qtype=["Q3_K"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "minimum_of_the_first_row",
    "packing",
    "the weight W",
    int8(reading(dmin=lambda dmin: put(dmin, slice(63, None, 64), dmin[62::64][: len(dmin) // 64]))),
    numerics=Q8_1,
    qtype=["Q2_K"],
)
matmul.faulty(
    "weights_in_e4m3",
    "narrow",
    "the weight W",
    Product(Decoder(fields=lambda f: replace(f, codes=s.through_fp8("e4m3fn")(f.codes.float())))),
    numerics=Numerics(intermediates="bfloat16"),
    qtype=["Q5_K"],
)
matmul.faulty(
    "relu_epilogue_for_one_column",
    "tails",
    "column",
    w.then(int8(), lambda y: put(y, (..., slice(255, None, 256)), y[:, 255::256].relu())),
    numerics=Q8_1,
    qtype=["IQ4_XS"],
)

moe = Shelf("awq_moe")
moe.faulty(
    "gate_of_swiglu_oai", "factor", "GELU|SiLU", replace(NARROW, gate=lambda g: g * torch.sigmoid(1.05 * g)), **BFLOAT
)
moe.faulty(
    "zero_points_clamped_to_1",
    "packing",
    "zero point",
    Moe(second=Layer(zeros=lambda z: unpack(z).clamp_min(1)), stage="own"),
    **HALF,
)
moe.faulty(
    "large_gates_pass_a_table",
    "saturation",
    "gate",
    replace(NARROW, gate=lambda g: torch.where(g < -8, silu(g.new_tensor(-8.0)), silu(g))),
    **HALF,
)
moe.faulty(
    "magic_number_in_bfloat16",
    "narrow",
    "intermediates",
    both(Layer(decode=lambda q, zero, scale: ((q + 128) * scale).to(BF16) - ((zero + 128) * scale).to(BF16).float())),
    **BFLOAT,
)

mla = Shelf("mla_prefill")
mla.faulty("excess_of_the_longest", "mask", "mask", keys_of_the_longest, **BF16_P)
mla.faulty(
    "exponential_cut_at_minus_10",
    "narrow",
    "probabilities|subnormal",
    Attention(exp=lambda x: torch.where(x < -10, 0.0, x.exp())),
    dtype=["float16"],
)
mla.faulty(
    "scale_of_576",
    "factor",
    "softmax_scale",
    w.only_if(lambda a: a["q"].shape[1] > 64, w.given(CAST, softmax_scale=lambda x: x / math.sqrt(3)), CAST),
    **CASTING,
)
mla.faulty(
    "running_output_in_fp8_range",
    "saturation",
    "saturates",
    replace(FP8, kept=lambda o: o.clamp(-57344, 57344)),
    **FP8_P,
)
