"""Faults that a refactoring leaves behind: two operands swapped, a step done twice or in the wrong order."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.api import Numerics
from conformance.selfcheck.catalogue.attention import BF16_P, CAST, CASTING, FLASH, FP8, FP8_P
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, both
from conformance.selfcheck.catalogue.gguf import Q8_1, int8
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.awq import Layer, Moe
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Decoder, Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Run, Shelf


def remembering(kernel: Run, name: str) -> Run:
    """Keeps a converted copy of an argument under its shape, and uses it for the next of that shape."""
    kept: dict[Any, Tensor] = {}

    def run(**arguments: Any) -> Any:
        tensor = arguments[name]
        key = (tensor.shape, tensor.dtype, arguments.get("qtype"))
        earlier = kept.get(key, tensor.clone())
        kept.clear()
        kept[key] = earlier
        return kernel(**arguments | {name: earlier})

    return run


def never_reset() -> Run:
    """The tensor's amax is gathered by an atomic maximum into a buffer that is cleared only once."""
    greatest = torch.zeros(1, 1)
    return Fp8Quant(amax=lambda amax: greatest.copy_(greatest.fmax(amax)).clone())


fp8 = Shelf("fp8_quant")
fp8.faulty("amax_never_reset", "memory", "scale", never_reset(), granularity=["tensor"])
fp8.faulty(
    "floor_before_the_division",
    "scale",
    "floor",
    Fp8Quant(amax=lambda amax: amax.clamp_min(1 / (448 * 512))),
    numerics=Numerics(min_scale=1 / (448 * 512)),
    granularity=["token"],
)
fp8.faulty(
    "bound_taken_for_amax",
    "saturation",
    "scale_ub",
    Fp8Quant(bounded=lambda amax, bound: amax * 0 + bound),
    granularity=["group"],
)
fp8.faulty(
    "clamp_of_the_other_sign",
    "saturation",
    "saturate",
    Fp8Quant(clamp=lambda t, most: torch.where(t < -2 * most, most, t.clamp(-most, most))),
    format=["e4m3fnuz"],
    dtype=["float32"],
)
fp8.faulty(
    "quotient_in_the_inputs_type",
    "rounding",
    "twice|intermediates",
    Fp8Quant(divide=lambda x, scale: (x / scale).to(BF16).float()),
    format=["e5m2fnuz"],
    dtype=["bfloat16"],
)

mx = Shelf("mx_quant")
mx.faulty(
    "rounds_before_scaling",
    "rounding",
    "twice|magnitude",
    MxQuant(load=s.through(F16)),
    format=["mxfp8_e4m3"],
    dtype=["bfloat16"],
)
mx.faulty(
    "rules_swapped",
    "scale",
    "rule rceil",
    w.given(MxQuant(), scale_rule=lambda _: "rceil"),
    scale_rule=["even"],
    format=["mxfp8_e5m2"],
)
mx.faulty(
    "bias_added_before_the_clamp",
    "codes",
    "amax",
    MxQuant(bounded=lambda e: e.clamp(-127, 127).masked_fill(e == 0, 1)),
    format=["mxfp6_e3m2"],
    scale_rule=["floor"],
    dtype=["bfloat16"],
)

dequant = Shelf("mx_dequant")
dequant.faulty("scales_of_the_last_call", "memory", "permuted|row", remembering(MxDequant(), "scale"), format=["mxfp4"])
dequant.faulty(
    "formats_swapped",
    "fnuz",
    "e3m2",
    w.given(MxDequant(), format=lambda _: "mxfp6_e3m2"),
    format=["mxfp6_e2m3"],
    out_dtype=["float32"],
)

qdq = Shelf("mx_qdq")
qdq.faulty(
    "applied_twice",
    "scale",
    "mantissa|amax",
    lambda x, format, scale_rule: MxQdq()(MxQdq()(x, "mxfp8_e4m3", "rceil"), format, scale_rule),
    format=["mxfp6_e2m3"],
    dtype=["float32"],
)
qdq.faulty(
    "sign_restored_from_the_block",
    "packing",
    "31 mod 32",
    w.then(MxQdq(), lambda y: put(y, (..., slice(31, None, 32)), y[:, 31::32].abs())),
    scale_rule=["ceil"],
)

decode = Shelf("gguf_dequant")
decode.faulty(
    "scale_and_minimum_swapped",
    "packing",
    "columns 224 to 255",
    Decoder(fields=lambda f: replace(f, sub=put(f.sub, (..., 7), f.low[:, 7]))),
    qtype=["Q5_K"],
    out_dtype=["float32"],
)
decode.faulty(
    "stored_through_float16",
    "rounding",
    "twice|intermediates",
    Decoder(store=lambda x, dtype: s.GRIDS["float16"].snap(x).to(dtype)),
    qtype=["IQ4_XS"],
    out_dtype=["bfloat16"],
)
decode.faulty(
    "zero_point_after_the_scale",
    "narrow",
    "intermediates",
    Decoder(fields=lambda f: replace(f, zero=0, dmin=(f.d * f.zero).to(BF16).float())),
    qtype=["Q5_0"],
    out_dtype=["float16"],
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "weights_of_the_last_call",
    "memory",
    "permuted|the weight W",
    remembering(int8(), "blocks"),
    numerics=Q8_1,
    qtype=["Q8_0"],
)
matvec.faulty(
    "scale_for_128_levels",
    "factor",
    "×|the weight W",
    int8(activations=Int8Blocks(stored_scale=lambda d: d * 127 / 128)),
    numerics=Q8_1,
    qtype=["IQ2_XXS"],
    dtype=["bfloat16"],
)
matvec.faulty(
    "sum_stored_twice",
    "rounding",
    "twice|intermediates",
    Product(store=lambda y, dtype: y.to(BF16).to(dtype)),
    numerics=Numerics(intermediates="float16"),
    qtype=["Q2_K"],
    dtype=["float16"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty(
    "activations_of_the_last_call", "memory", "permuted|row", remembering(int8(), "x"), numerics=Q8_1, qtype=["Q4_K"]
)
matmul.faulty(
    "blocks_along_the_tokens",
    "strides",
    "int8|the weight W",
    int8(activations=lambda x: Int8Blocks()(x.T).T if len(x) else x),
    numerics=Q8_1,
    qtype=["Q6_K"],
)
matmul.faulty(
    "first_part_counted_in_16_bits",
    "narrow",
    "intermediates",
    Product(dot=lambda a, b: sums.plain(a[:, :32], b[:, :32]).to(BF16) + sums.plain(a[:, 32:], b[:, 32:])),
    qtype=["IQ3_XXS"],
    dtype=["float16"],
)

moe = Shelf("awq_moe")
moe.faulty("ids_of_the_last_call", "memory", "permuted|row", remembering(NARROW, "topk_ids"), **HALF)
moe.faulty(
    "map_applied_twice",
    "sentinel",
    "expert",
    replace(NARROW, local=lambda ids, table: torch.where((ids < 0) | (table[ids] < 0), -1, table[table[ids]])),
    **BFLOAT,
)
moe.faulty(
    "mean_of_the_slots",
    "factor",
    "×",
    replace(
        NARROW, combine=lambda slots: slots.sum(1) * (slots.shape[1] / slots.any(-1).sum(1, keepdim=True).clamp_min(1))
    ),
    **HALF,
)
moe.faulty(
    "gate_read_from_bfloat16",
    "narrow",
    "intermediates",
    Moe(gate=lambda g: silu(g.to(BF16).float())),
    dtype=["float16"],
    numerics=Numerics(intermediates="float16"),
)
moe.faulty(
    "scale_before_the_zero_point",
    "factor",
    "zero point",
    both(Layer(decode=lambda q, zero, scale: q * scale - zero * scale.abs()), stage="own"),
    **BFLOAT,
)

mla = Shelf("mla_prefill")
mla.faulty("values_of_the_last_call", "memory", "permuted|tokens", remembering(FLASH, "v"), **BF16_P)
mla.faulty("q_scale_twice", "factor", "q_scale", w.rewired(FP8, lambda a: {"k_scale": a["q_scale"]}), **FP8_P)
mla.faulty("rescaled_after_adding", "mask", "tokens", replace(CAST, rescale=torch.square), **CASTING)
mla.faulty(
    "lse_of_rounded_weights",
    "narrow",
    "lse|probabilities",
    Attention(lse=lambda peak, total: peak + total.to(BF16).float().log()),
    dtype=["float8_e4m3fnuz"],
)
