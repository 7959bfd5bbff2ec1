"""The GGUF decoder and products."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.gguf import Decoder, Int8Blocks, Product
from conformance.selfcheck.kernels.gguf_blocks import LAYOUTS
from conformance.selfcheck.kernels.steps import BF16, F16, Step, put
from conformance.selfcheck.shelf import Shelf

HALF, BFLOAT = Numerics(intermediates="float16"), Numerics(intermediates="bfloat16")
Q8_1 = Numerics(activation_block=32, intermediates="float16")
Q8_K = Numerics(activation_block=256)
HOPPER = Numerics(accumulator_bits=14, promote_every=128)
INT8 = Int8Blocks(stored_scale=s.through(F16))
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]


def reading(**changes: Callable[[Any], Any]) -> Decoder:
    """A decoder with some of a block's fields changed."""
    return Decoder(fields=lambda f: replace(f, **{name: change(getattr(f, name)) for name, change in changes.items()}))


def bytes_changed(where: slice, change: Step) -> Decoder:
    return Decoder(raw=lambda b: put(b, (..., where), change(b[:, where])))


def replaced(old: float, new: float) -> Step:
    return lambda x: torch.where(x == old, new, x)


def int8(decoder: Decoder | None = None, **steps: Any) -> Product:
    return Product(decoder or Decoder(), **{"activations": INT8, **steps})


def int16_sums(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """Q8_0 by int8, with each sum of four products saturated to int16."""
    fields = LAYOUTS[qtype][1](blocks.reshape(-1, 34).int())
    codes, d = fields.codes.float().view(len(blocks), -1, 32), fields.d.view(len(blocks), -1)
    runs = x.float().unflatten(1, (-1, 32)) if len(x) else x.float().view(0, codes.shape[1], 32)
    scale = runs.abs().amax(-1) / 127
    integers = (runs / scale.clamp_min(s.TINY)[..., None]).round()
    quads = torch.einsum("mbqj,nbqj->mnbq", integers.unflatten(-1, (8, 4)), codes.unflatten(-1, (8, 4)))
    return (quads.clamp(-32768, 32767).sum(-1) * scale[:, None] * d).sum(-1).to(x.dtype)


def integer_product_in_float16(blocks: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Q6_K as `half(d) * half(sub * code)`."""
    f = LAYOUTS["Q6_K"][1](blocks.reshape(-1, 210).int())
    integers = (f.codes.unflatten(1, (16, 16)) - f.zero) * f.sub[..., None]
    return (integers.flatten(1).half() * f.d.half()).view(len(blocks), blocks.shape[1] // 210 * 256).to(out_dtype)


def scales_multiplied_in_float16(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """As llama.cpp's CUDA kernels take Q4_1 and Q5_1, but with the block's sum in float32."""
    size, read = LAYOUTS[qtype]
    f, runs = read(blocks.reshape(-1, size).int()), x.float().unflatten(1, (x.shape[1] // 32, 32))
    scale = runs.abs().amax(-1) / 127
    integers = (runs / scale.clamp_min(s.TINY)[..., None]).round()
    dots = torch.einsum("mbk,nbk->mnb", integers, f.codes.float().view(len(blocks), -1, 32))
    both = (scale.half()[:, None] * f.d.view(len(blocks), -1).half()).float()
    return ((dots * both).sum(-1) - runs.sum(-1) @ f.dmin.view(len(blocks), -1).T).to(x.dtype)


dequant = Shelf("gguf_dequant", qtype=list(LAYOUTS))
dequant.legal("plain", Decoder())
dequant.legal("integer_product_in_float16", integer_product_in_float16, numerics=HALF, qtype=["Q6_K"])
dequant.legal(
    "float16_stages",
    Decoder(stage=F16),
    numerics=HALF,
    out_dtype=["float16"],
    qtype=["Q4_0", "Q4_1", "Q5_1", *K_QUANTS],
)
dequant.legal(
    "bfloat16_stages", Decoder(stage=BF16), numerics=BFLOAT, out_dtype=["bfloat16"], qtype=["Q8_0", "Q4_K", "IQ4_XS"]
)
dequant.faulty(
    "nibbles_swapped",
    "packing",
    "nibbles swapped",
    bytes_changed(slice(2, None), lambda b: b >> 4 | b % 16 << 4),
    qtype=["Q4_0"],
)
dequant.faulty(
    "nibbles_interleaved",
    "packing",
    "interleaved|order",
    reading(codes=lambda q: q.view(-1, 2, 16).mT.flatten(1)),
    qtype=["IQ4_NL"],
)
dequant.faulty(
    "last_high_bit",
    "packing",
    "31 mod 32",
    bytes_changed(slice(5, 6), lambda b: b & 127),
    qtype=["Q5_0"],
    numerics=HALF,
)
dequant.faulty(
    "top_bit_of_last_minimum",
    "packing",
    "mod 256|last 32 columns",
    reading(low=lambda m: put(m, (..., 7), m[:, 7] & 31)),
    qtype=["Q5_K"],
)
dequant.faulty("unsigned_sub_scales", "codes", "sub-scale|sign", reading(sub=lambda sub: sub % 256), qtype=["Q6_K"])
dequant.faulty(
    "least_sub_scale",
    "codes",
    "sub-scale|only where",
    reading(sub=replaced(-32, -31)),
    qtype=["Q3_K"],
    numerics=HALF,
    out_dtype=["float16"],
)
dequant.faulty(
    "table_entry", "codes", "code|only where", reading(codes=replaced(89, 88)), qtype=["IQ4_XS"], numerics=HALF
)
dequant.faulty(
    "codebook_entry",
    "codes",
    "code|only where",
    bytes_changed(slice(2, 66), replaced(201, 200)),
    qtype=["IQ3_XXS"],
    out_dtype=["bfloat16"],
)
dequant.faulty("code_minus_128", "codes", "code|only where", reading(codes=replaced(-128, -127)), qtype=["Q8_0"])
dequant.faulty("scale_without_sign", "codes", "-1×|sign", reading(d=torch.abs), qtype=["IQ2_XXS"])
dequant.faulty(
    "subnormal_scale",
    "rounding",
    says.SUBNORMALS,
    reading(d=s.flush(2.0**-14), dmin=s.flush(2.0**-14)),
    qtype=["Q4_K"],
    numerics=HALF,
)
dequant.faulty(
    "least_exponents", "codes", "subnormal|only where the reference", reading(d=s.flush(s.TINY)), qtype=["MXFP4"]
)
dequant.faulty("doubled", "factor", "2×", reading(d=lambda d: 2 * d), qtype=["MXFP4"])
dequant.faulty("undeclared_float16", "narrow", "16-bit", Decoder(stage=F16), qtype=["Q2_K"], out_dtype=["float16"])
dequant.faulty(
    "truncates",
    "rounding",
    says.TRUNCATES,
    Decoder(store=s.cast_with(torch.trunc)),
    out_dtype=["bfloat16"],
    qtype=["TQ2_0"],
)
dequant.faulty(
    "saturates",
    "saturation",
    "saturates where",
    Decoder(store=s.cast_saturating),
    qtype=["Q5_1"],
    out_dtype=["float16"],
)
dequant.faulty(
    "odd_block_unwritten", "tails", says.UNWRITTEN, w.then(Decoder(), w.unwritten_tail(1, 64)), qtype=["Q4_1"]
)
dequant.faulty("overrun", "memory", says.OVERRUN, w.then(Decoder(), w.overrunning(256)), qtype=["Q8_0"])

matvec = Shelf("gguf_matvec", qtype=list(LAYOUTS))
matvec.legal("plain", Product())
matvec.legal("serial", Product(dot=sums.running(4)), qtype=["Q4_1", "Q6_K"])
matvec.legal("q8_0_activations", int8(), numerics=Q8_1, qtype=["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4"])
matvec.legal(
    "q8_k_activations",
    Product(activations=Int8Blocks(256, rounding=s.ties_away)),
    numerics=Q8_K,
    qtype=[*K_QUANTS, "IQ1_S", "TQ2_0"],
)
matvec.legal("offsets_by_block_sums", int8(block_sums=s.same), numerics=Q8_1, qtype=["Q4_0", "Q4_1", "Q5_1", "Q4_K"])
matvec.legal("tensor_core", Product(dot=sums.tensor_core(14, 128)), numerics=HOPPER, qtype=["Q8_0", "Q4_K"])
matvec.faulty(
    "block_sums_overflow",
    "narrow",
    "NaN or Inf|overflow",
    int8(block_sums=s.through(F16)),
    numerics=Q8_1,
    qtype=["Q5_1"],
    dtype=["float16"],
)
matvec.faulty("int16_sums", "narrow", "int16|saturat|large", int16_sums, numerics=Q8_1, qtype=["Q8_0"])
matvec.faulty(
    "zero_block",
    "zero",
    "NaN or Inf",
    int8(activations=replace(INT8, guard=s.same)),
    numerics=Q8_1,
    qtype=["IQ4_NL"],
    dtype=["bfloat16"],
)
matvec.faulty(
    "activations_truncated",
    "rounding",
    "truncates when it quantizes",
    int8(activations=replace(INT8, rounding=torch.trunc)),
    numerics=Q8_1,
    qtype=["Q4_0"],
)
matvec.faulty(
    "activation_of_128",
    "saturation",
    "activation",
    Product(activations=Int8Blocks(256, levels=128)),
    numerics=Q8_K,
    qtype=["Q6_K"],
)
matvec.faulty(
    "amax_without_abs",
    "scale",
    "amax|activation",
    int8(activations=replace(INT8, magnitude=lambda x: x.clamp_min(0))),
    numerics=Q8_1,
    qtype=["Q5_0"],
)
matvec.faulty(
    "longer_blocks",
    "narrow",
    "activation_block=256",
    Product(activations=Int8Blocks(256)),
    numerics=Q8_1,
    qtype=["Q4_K"],
)
matvec.faulty("undeclared_int8", "narrow", "int8", Product(activations=Int8Blocks()), numerics=HALF, qtype=["Q3_K"])
matvec.faulty("odd_block_dropped", "tails", "last 32", int8(weights=s.without_tail(64)), numerics=Q8_1, qtype=["Q4_1"])
matvec.faulty(
    "odd_super_block_dropped",
    "tails",
    "last 256",
    Product(activations=Int8Blocks(256), weights=s.without_tail(512)),
    numerics=Q8_K,
    qtype=["IQ2_XXS"],
)
matvec.faulty(
    "last_row_unwritten",
    "tails",
    says.UNWRITTEN,
    w.then(Product(), w.unwritten_tail(1, 2)),
    qtype=["Q2_K"],
    where="k % 512 == 0",
)
matvec.faulty(
    "table_entry", "codes", "code|weight", int8(reading(codes=replaced(-104, -103))), numerics=Q8_1, qtype=["IQ4_NL"]
)
matvec.faulty(
    "codebook_entry",
    "codes",
    "code|weight|column",
    Product(bytes_changed(slice(2, 66), replaced(77, 76)), Int8Blocks(256)),
    numerics=Q8_K,
    qtype=["IQ3_XXS"],
)
matvec.faulty("delta_dropped", "factor", "weight", int8(reading(codes=torch.round)), numerics=Q8_1, qtype=["IQ1_S"])
matvec.faulty(
    "subnormal_scale", "rounding", says.SUBNORMALS, int8(reading(d=s.flush(2.0**-14))), numerics=Q8_1, qtype=["Q6_K"]
)
matvec.faulty("reads_past_x", "memory", says.STALE, w.masking_by_product(Product(), "x", 256), qtype=["Q8_0"])
matvec.faulty("inner_stride", "strides", says.LAYOUT, w.given(Product(), x=w.as_if_unit_stride))

matmul = Shelf("gguf_matmul", qtype=list(LAYOUTS))
matmul.legal("plain", Product())
matmul.legal("scales_multiplied_in_float16", scales_multiplied_in_float16, numerics=Q8_1, qtype=["Q4_1", "Q5_1"])
matmul.legal("float64", Product(dot=sums.in_float64), qtype=["Q5_0", "IQ4_XS"])
matmul.legal(
    "weights_in_own_dtype",
    Product(Decoder(stage="own")),
    numerics=BFLOAT,
    qtype=["Q4_0", "Q5_1", "Q2_K", "Q4_K", "IQ2_XXS"],
)
matmul.legal(
    "float16_weights", Product(Decoder(stage=F16)), numerics=HALF, dtype=["float16"], qtype=["Q4_1", "Q8_0", "Q6_K"]
)
matmul.legal(
    "bfloat16_operands",
    Product(activations=s.through(BF16), weights=s.through(BF16)),
    numerics=BFLOAT,
    qtype=["Q8_0", "Q4_K"],
)
matmul.legal("split_k", Product(dot=sums.split_k(16)), qtype=["Q4_0", "Q5_K"])
matmul.legal(
    "split_k_in_bfloat16", Product(dot=sums.split_k(4, s.through(BF16))), numerics=BFLOAT, qtype=["Q4_0", "Q6_K"]
)
matmul.legal(
    "split_k_in_float16",
    Product(dot=sums.split_k(16, s.through(F16))),
    numerics=replace(HALF, split_k=16),
    qtype=["Q8_0", "Q4_K"],
    dtype=["float16"],
)
matmul.legal("atomics", Product(dot=sums.atomics(8)), numerics=Numerics(deterministic=False), qtype=["Q4_0", "Q3_K"])
matmul.legal("int8_activations", int8(block_sums=s.same), numerics=Q8_1, qtype=["Q4_0", "Q8_0", "Q5_K"])
matmul.legal("truncating_accumulator", Product(dot=sums.truncating(14, 128)), numerics=HOPPER, qtype=["Q4_0", "Q4_K"])
matmul.faulty(
    "float16_accumulator",
    "narrow",
    "NaN or Inf|overflow|partial sums",
    Product(dot=sums.running(16, s.through(F16))),
    numerics=HALF,
    dtype=["float16"],
    qtype=["Q4_K"],
)
matmul.faulty(
    "bfloat16_accumulator",
    "narrow",
    "accumulator|partial sums",
    Product(dot=sums.running(16, s.through(BF16))),
    numerics=BFLOAT,
    dtype=["bfloat16"],
    qtype=["Q8_0"],
)
matmul.faulty(
    "never_promoted", "narrow", "narrow accumulator", Product(dot=sums.truncating(14)), numerics=HOPPER, qtype=["Q4_0"]
)
matmul.faulty(
    "tf32",
    "narrow",
    "the weight W",
    Product(activations=lambda x: s.Grid(10, -126, 0).snap(x)),
    dtype=["float32"],
    qtype=["Q5_K"],
)
matmul.faulty(
    "bfloat16_through_float16",
    "narrow",
    "NaN or Inf|overflow|float16",
    Product(activations=s.through(F16)),
    numerics=BFLOAT,
    dtype=["bfloat16"],
    qtype=["Q6_K"],
)
matmul.faulty(
    "truncates",
    "rounding",
    says.TRUNCATES,
    int8(store=s.cast_with(torch.trunc)),
    numerics=Q8_1,
    qtype=["Q5_0"],
    dtype=["bfloat16"],
)
matmul.faulty("saturates", "saturation", "saturates where", Product(store=s.cast_saturating), dtype=["float16"])
matmul.faulty(
    "scale_of_128",
    "factor",
    r"0\.99\d*×",
    int8(activations=replace(INT8, stored_scale=lambda d: d * 127 / 128)),
    numerics=Q8_1,
    qtype=["IQ4_XS"],
)
matmul.faulty(
    "last_minimum",
    "packing",
    "weight|of each block|mod 256",
    int8(reading(low=lambda m: put(m, (..., 15), m[:, 14]))),
    numerics=Q8_1,
    qtype=["Q2_K"],
)
matmul.faulty(
    "nibbles_swapped",
    "packing",
    "nibbles swapped",
    Product(bytes_changed(slice(16, None), lambda b: b >> 4 | b % 16 << 4)),
    qtype=["Q4_K"],
)
matmul.faulty(
    "last_tile_of_rows",
    "tails",
    "last .*rows?",
    w.given(int8(), x=lambda x: x[torch.arange(len(x)).clamp_max(max(s.whole(len(x), 64), 64))]),
    numerics=Q8_1,
    qtype=["Q3_K"],
)
matmul.faulty(
    "last_columns",
    "tails",
    "last .*columns?",
    w.then(Product(), s.without_tail(8)),
    qtype=["TQ2_0"],
    dtype=["bfloat16"],
)
matmul.faulty(
    "k_past_4096",
    "tails",
    "last \\d+|4096",
    Product(weights=lambda m: put(m, (..., slice(4096, None)), 0)),
    qtype=["Q4_0", "Q4_K"],
)
matmul.faulty(
    "row_stride", "strides", says.LAYOUT, w.given(int8(), x=w.as_if_dense_rows), numerics=Q8_1, qtype=["Q5_1"]
)
matmul.faulty("beta_of_zero", "memory", says.STALE, w.then(Product(), w.onto_stale), qtype=["MXFP4"])
matmul.faulty("undeclared_atomics", "race", says.RACE, Product(dot=sums.atomics(8)), qtype=["Q6_K"])
matmul.faulty("race", "race", says.RACE, Product(dot=sums.racing(2048, 0.25)), numerics=Numerics(deterministic=False))
