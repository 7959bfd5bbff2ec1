"""The product of GGUF blocks with one token."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import HALF, HOPPER, Q8_1, Q8_K
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.gguf import (
    INT8,
    Decoder,
    Int8Blocks,
    Product,
    bytes_changed,
    int8,
    int8_runs,
    q8_k,
    reading,
)
from conformance.selfcheck.kernels.gguf_blocks import K_QUANTS, LAYOUTS
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf


def int16_sums(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """Q8_0 by int8, with each sum of four products saturated to int16."""
    fields = LAYOUTS[qtype][1](blocks.reshape(-1, 34).int())
    codes, d = fields.codes.float().view(len(blocks), -1, 32), fields.d.view(len(blocks), -1)
    _, integers, scale = int8_runs(x)
    quads = torch.einsum("mbqj,nbqj->mnbq", integers.unflatten(-1, (8, 4)), codes.unflatten(-1, (8, 4)))
    return (quads.clamp(-32768, 32767).sum(-1) * scale[:, None] * d).sum(-1).to(x.dtype)


def pairs_in_float16(a: Tensor, b: Tensor) -> Tensor:
    """Products are formed in packed float16, and only then widened."""
    return (a.unsqueeze(-2) * b.unsqueeze(-3)).to(F16).float().sum(-1)


def second_pass_on_the_tail(x: Tensor) -> Tensor:
    """The last vector is moved back to end with the row, and the terms that it overlaps count twice."""
    k = x.shape[-1]
    overlap = slice(k - 128, s.whole(k, 128))
    return put(x, (..., overlap), 2 * x[..., overlap]) if k > 128 else x


shelf = Shelf("gguf_matvec", qtype=list(LAYOUTS))
shelf.legal("plain", Product())
shelf.legal("serial", Product(dot=sums.running(4)), qtype=["Q4_1", "Q6_K"])
shelf.legal("q8_0_activations", int8(), numerics=Q8_1, qtype=["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4"])
shelf.legal(
    "q8_k_activations",
    Product(activations=Int8Blocks(256, rounding=s.ties_away)),
    numerics=Q8_K,
    qtype=[*K_QUANTS, "IQ1_S", "TQ2_0"],
)
shelf.legal("offsets_by_block_sums", int8(block_sums=s.same), numerics=Q8_1, qtype=["Q4_0", "Q4_1", "Q5_1", "Q4_K"])
shelf.legal("tensor_core", Product(dot=sums.tensor_core(14, 128)), numerics=HOPPER, qtype=["Q8_0", "Q4_K"])

faulty = shelf.of_kind("saturation")
faulty(
    "activation_of_128", "activation", Product(activations=Int8Blocks(256, levels=128)), numerics=Q8_K, qtype=["Q6_K"]
)
faulty(
    "activation_minus_127",
    "activation",
    int8(activations=replace(INT8, codes=lambda q: q.clamp_min(-126))),
    numerics=Q8_1,
    qtype=["Q8_0"],
)
faulty("activations_clamped", "the weight W", w.given(int8(), x=s.saturated(1000)), numerics=Q8_1, qtype=["IQ3_XXS"])
faulty("infinity_becomes_zero", "zero|overflow", w.then(Product(), lambda y: y.nan_to_num(0, 0, 0)), qtype=["Q4_K"])

faulty = shelf.of_kind("zero")
faulty(
    "zero_block",
    "NaN or Inf",
    int8(activations=replace(INT8, guard=s.same)),
    numerics=Q8_1,
    qtype=["IQ4_NL"],
    dtype=["bfloat16"],
)
faulty(
    "zero_sub_scale_skips_its_minimum",
    "the weight W",
    q8_k(Decoder(fields=lambda f: replace(f, low=f.low * (f.sub != 0)))),
    numerics=Q8_K,
    qtype=["Q4_K"],
)
faulty(
    "faint_blocks_skipped",
    "zero|flush",
    int8(activations=Int8Blocks(stored_scale=s.flush(1e-5))),
    numerics=Q8_1,
    qtype=["Q8_0"],
)

faulty = shelf.of_kind("rounding")
faulty(
    "activations_truncated",
    "truncates when it quantizes",
    int8(activations=replace(INT8, rounding=torch.trunc)),
    numerics=Q8_1,
    qtype=["Q4_0"],
)
faulty("subnormal_scale", says.SUBNORMALS, int8(reading(d=s.flush(2.0**-14))), numerics=Q8_1, qtype=["Q6_K"])
faulty(
    "activations_round_down",
    "activations",
    int8(activations=replace(INT8, rounding=torch.floor)),
    numerics=Q8_1,
    qtype=["Q3_K"],
)
faulty(
    "activation_scale_flushed",
    "subnormal|small|zero where",
    int8(activations=replace(INT8, stored_scale=s.flush(2.0**-14))),
    numerics=Q8_1,
    qtype=["Q4_0"],
)
faulty(
    "sum_stored_twice",
    "twice|intermediates",
    Product(store=lambda y, dtype: y.to(BF16).to(dtype)),
    numerics=HALF,
    qtype=["Q2_K"],
    dtype=["float16"],
)

faulty = shelf.of_kind("codes")
faulty("table_entry", "code|weight", int8(reading(codes=s.replaced(-104, -103))), numerics=Q8_1, qtype=["IQ4_NL"])
faulty(
    "codebook_entry",
    "code|weight|column",
    q8_k(bytes_changed(slice(2, 66), s.replaced(77, 76))),
    numerics=Q8_K,
    qtype=["IQ3_XXS"],
)
faulty(
    "last_sub_block_unsigned",
    "sub-scale|the weight W",
    q8_k(reading(sub=lambda sub: put(sub, (..., -1), sub[:, -1].abs()))),
    numerics=Q8_K,
    qtype=["IQ4_XS"],
    dtype=["float32"],
)
faulty(
    "greatest_sub_scale", "sub-scale|the weight W", q8_k(reading(sub=s.replaced(63, 62))), numerics=Q8_K, qtype=["Q5_K"]
)

faulty = shelf.of_kind("narrow")
faulty(
    "block_sums_overflow",
    "NaN or Inf|overflow",
    int8(block_sums=s.through(F16)),
    numerics=Q8_1,
    qtype=["Q5_1"],
    dtype=["float16"],
)
faulty("int16_sums", "int16|saturat|large", int16_sums, numerics=Q8_1, qtype=["Q8_0"])
faulty("longer_blocks", "activation_block=256", q8_k(), numerics=Q8_1, qtype=["Q4_K"])
faulty("undeclared_int8", "int8", Product(activations=Int8Blocks()), numerics=HALF, qtype=["Q3_K"])
faulty(
    "block_sums_saturated",
    "overflow|saturat",
    int8(block_sums=s.saturated(2048)),
    numerics=Q8_1,
    qtype=["Q4_K"],
    dtype=["bfloat16"],
)
faulty("levels_of_int7", "activation|int8", int8(activations=Int8Blocks(levels=63)), numerics=Q8_1, qtype=["Q4_1"])
faulty(
    "products_in_float16", "intermediates|overflow", Product(dot=pairs_in_float16), qtype=["IQ2_XXS"], dtype=["float16"]
)
faulty(
    "activation_scale_in_bfloat16",
    "intermediates|the weight W",
    Product(activations=Int8Blocks(256, stored_scale=s.through(BF16))),
    numerics=Q8_K,
    qtype=["Q3_K"],
)
faulty("one_activation_scale", "int8|activation", int8(activations=Int8Blocks(1024)), numerics=Q8_K, qtype=["TQ2_0"])
faulty(
    "warps_joined_in_bfloat16",
    "intermediates|partial",
    Product(dot=sums.split_k(4, s.through(BF16))),
    qtype=["IQ1_S"],
    dtype=["bfloat16"],
)

faulty = shelf.of_kind("scale")
faulty(
    "amax_without_abs",
    "amax|activation",
    int8(activations=replace(INT8, magnitude=torch.relu)),
    numerics=Q8_1,
    qtype=["Q5_0"],
)
faulty(
    "epsilon_in_the_activation_scale",
    "the weight W|×",
    Product(activations=Int8Blocks(256, guard=lambda scale: scale + 1e-7)),
    numerics=Q8_K,
    qtype=["Q2_K"],
)

faulty = shelf.of_kind("factor")
faulty("delta_dropped", "weight", int8(reading(codes=torch.round)), numerics=Q8_1, qtype=["IQ1_S"])
faulty(
    "scale_for_128_levels",
    "×|the weight W",
    int8(activations=Int8Blocks(stored_scale=lambda d: d * 127 / 128)),
    numerics=Q8_1,
    qtype=["IQ2_XXS"],
    dtype=["bfloat16"],
)

faulty = shelf.of_kind("packing")
faulty(
    "fifth_minimum",
    "the weight W",
    q8_k(reading(low=ix.repeated(1, 4))),
    numerics=Q8_K,
    qtype=["Q5_K"],
    dtype=["float32"],
)

faulty = shelf.of_kind("tails")
faulty("odd_block_dropped", "last 32", int8(weights=s.without_tail(64)), numerics=Q8_1, qtype=["Q4_1"])
faulty("odd_super_block_dropped", "last 256", q8_k(weights=s.without_tail(512)), numerics=Q8_K, qtype=["IQ2_XXS"])
faulty(
    "last_row_unwritten",
    says.UNWRITTEN,
    w.then(Product(), w.unwritten_tail(1, 2)),
    qtype=["Q2_K"],
    where="k % 512 == 0",
)
faulty(
    "split_k_remainder",
    "last \\d+ of K",
    int8(dot=sums.remainder_dropped),
    numerics=Q8_1,
    qtype=["Q5_0"],
    dtype=["float16"],
)
faulty(
    "one_term_twice", "the weight W", q8_k(dot=sums.one_term_twice), numerics=Q8_K, qtype=["Q2_K"], dtype=["bfloat16"]
)
faulty(
    "last_row_repeats",
    "last column",
    w.then(int8(), ix.repeated(-1, -1)),
    numerics=Q8_1,
    qtype=["TQ2_0"],
    dtype=["float32"],
)
faulty(
    "tail_overlaps",
    "the weight W",
    int8(activations=lambda x: second_pass_on_the_tail(INT8(x))),
    numerics=Q8_1,
    qtype=["MXFP4"],
)

faulty = shelf.of_kind("index")
faulty(
    "activations_past_8192", "of K|the weight W", w.given(int8(), x=ix.wrapped(1, 8192)), numerics=Q8_1, qtype=["Q5_0"]
)
faulty("activation_2048", "the weight W", w.given(int8(), x=ix.repeated(1, 2048)), numerics=Q8_1, qtype=["Q5_1"])
faulty(
    "rows_stop_at_255", "last \\d+ columns", w.given(int8(), blocks=ix.clamped(0, 255)), numerics=Q8_1, qtype=["IQ4_NL"]
)
faulty(
    "32_bit_index",
    "32-bit index",
    w.wrapping(Product(), "blocks", 7168, 1),
    profile="full",
    qtype=["Q8_0"],
    where="k == 7168",
)

faulty = shelf.of_kind("strides")
faulty("inner_stride", says.LAYOUT, w.given(Product(), x=w.as_if_unit_stride))

faulty = shelf.of_kind("memory")
faulty("reads_past_x", says.STALE, w.masking_by_product(Product(), "x", 256), qtype=["Q8_0"])
faulty(
    "weights_of_the_last_call", "permuted|the weight W", w.remembering(int8(), "blocks"), numerics=Q8_1, qtype=["Q8_0"]
)
