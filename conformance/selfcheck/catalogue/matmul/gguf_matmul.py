"""The product of GGUF blocks with many tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, HALF, HOPPER, Q8_1
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import persistent, sums
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.gguf import (
    INT8,
    Decoder,
    Int8Blocks,
    Product,
    bytes_changed,
    int8,
    int8_runs,
    reading,
)
from conformance.selfcheck.kernels.gguf_blocks import LAYOUTS
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf


def scales_multiplied_in_float16(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """As llama.cpp's CUDA kernels take Q4_1 and Q5_1, but with the block's sum in float32."""
    size, read = LAYOUTS[qtype]
    f = read(blocks.reshape(-1, size).int())
    runs, integers, scale = int8_runs(x)
    dots = torch.einsum("mbk,nbk->mnb", integers, f.codes.float().view(len(blocks), -1, 32))
    both = (scale.half()[:, None] * f.d.view(len(blocks), -1).half()).float()
    return ((dots * both).sum(-1) - runs.sum(-1) @ f.dmin.view(len(blocks), -1).T).to(x.dtype)


def neighbours_scale(x: Tensor) -> Tensor:
    """Token 64 is dequantized under token 0's first scale."""
    out = INT8(x)
    if len(x) > 64:
        out[64, :32] *= x[0, :32].abs().max() / x[64, :32].abs().max().clamp_min(s.TINY)
    return out


shelf = Shelf("gguf_matmul", qtype=list(LAYOUTS))
shelf.legal("plain", Product())
shelf.legal("scales_multiplied_in_float16", scales_multiplied_in_float16, numerics=Q8_1, qtype=["Q4_1", "Q5_1"])
shelf.legal("float64", Product(dot=sums.in_float64), qtype=["Q5_0", "IQ4_XS"])
shelf.legal(
    "weights_in_own_dtype",
    Product(Decoder(stage="own")),
    numerics=BFLOAT,
    qtype=["Q4_0", "Q5_1", "Q2_K", "Q4_K", "IQ2_XXS"],
)
shelf.legal(
    "float16_weights", Product(Decoder(stage=F16)), numerics=HALF, dtype=["float16"], qtype=["Q4_1", "Q8_0", "Q6_K"]
)
shelf.legal(
    "bfloat16_operands",
    Product(activations=s.through(BF16), weights=s.through(BF16)),
    numerics=BFLOAT,
    qtype=["Q8_0", "Q4_K"],
)
shelf.legal("split_k", Product(dot=sums.split_k(16)), qtype=["Q4_0", "Q5_K"])
shelf.legal(
    "split_k_in_bfloat16", Product(dot=sums.split_k(4, s.through(BF16))), numerics=BFLOAT, qtype=["Q4_0", "Q6_K"]
)
shelf.legal(
    "split_k_in_float16",
    Product(dot=sums.split_k(16, s.through(F16))),
    numerics=replace(HALF, split_k=16),
    qtype=["Q8_0", "Q4_K"],
    dtype=["float16"],
)
shelf.legal("atomics", Product(dot=sums.atomics(8)), numerics=Numerics(deterministic=False), qtype=["Q4_0", "Q3_K"])
shelf.legal("int8_activations", int8(block_sums=s.same), numerics=Q8_1, qtype=["Q4_0", "Q8_0", "Q5_K"])
shelf.legal("truncating_accumulator", Product(dot=sums.truncating(14, 128)), numerics=HOPPER, qtype=["Q4_0", "Q4_K"])

faulty = shelf.of_kind("saturation")
faulty("saturates", "saturates where", Product(store=s.cast_saturating), dtype=["float16"])
faulty(
    "partial_sums_clamped",
    "overflow|saturates",
    Product(dot=sums.split_k(2, s.saturated(65504))),
    qtype=["Q3_K"],
    dtype=["bfloat16"],
)

faulty = shelf.of_kind("zero")
faulty(
    "silent_tokens_unwritten",
    says.UNWRITTEN,
    lambda x, blocks, qtype: torch.where(x.any(1, keepdim=True), y := Product()(x, blocks, qtype), torch.empty_like(y)),
    qtype=["IQ1_S"],
)
faulty("faint_weights_skipped", "the weight W", Product(weights=s.flush(2.0**-14)), qtype=["Q5_0"])

faulty = shelf.of_kind("rounding")
faulty(
    "truncates", says.TRUNCATES, int8(store=s.cast_with(torch.trunc)), numerics=Q8_1, qtype=["Q5_0"], dtype=["bfloat16"]
)
faulty("small_results_flushed", says.SUBNORMALS, Product(store=s.cast_flushing), qtype=["Q4_0"], dtype=["float16"])

faulty = shelf.of_kind("codes")
faulty(
    "table_entry",
    "code|weight",
    Product(replace(reading(codes=s.replaced(12, 8)), stage="own")),
    numerics=BFLOAT,
    qtype=["MXFP4"],
    dtype=["bfloat16"],
)

faulty = shelf.of_kind("narrow")
faulty(
    "float16_accumulator",
    "NaN or Inf|overflow|partial sums",
    Product(dot=sums.running(16, s.through(F16))),
    numerics=HALF,
    dtype=["float16"],
    qtype=["Q4_K"],
)
faulty(
    "bfloat16_accumulator",
    "accumulator|partial sums",
    Product(dot=sums.running(16, s.through(BF16))),
    numerics=BFLOAT,
    dtype=["bfloat16"],
    qtype=["Q8_0"],
)
faulty("never_promoted", "narrow accumulator", Product(dot=sums.truncating(14)), numerics=HOPPER, qtype=["Q4_0"])
faulty(
    "tf32",
    "the weight W",
    Product(activations=lambda x: s.Grid(10, -126, 0).snap(x)),
    dtype=["float32"],
    qtype=["Q5_K"],
)
faulty(
    "bfloat16_through_float16",
    "NaN or Inf|overflow|float16",
    Product(activations=s.through(F16)),
    numerics=BFLOAT,
    dtype=["bfloat16"],
    qtype=["Q6_K"],
)
faulty(
    "result_through_float16",
    "overflow|16-bit|twice",
    Product(store=lambda y, dtype: y.to(F16).to(dtype)),
    qtype=["Q4_1"],
    dtype=["bfloat16"],
)
faulty(
    "weights_in_fp8",
    "FP8|weight",
    Product(Decoder(stage="own"), weights=s.through_fp8("e4m3fn")),
    numerics=BFLOAT,
    qtype=["Q8_0"],
)
faulty(
    "two_to_eight_tokens",
    "accumulator|intermediates",
    w.only_if(w.shape_is("x", 0, lambda m: 2 <= m <= 8), Product(dot=sums.running(32, s.through(F16))), Product()),
    qtype=["IQ4_NL"],
)
faulty(
    "weights_in_e4m3",
    "the weight W",
    Product(Decoder(fields=lambda f: replace(f, codes=s.through_fp8("e4m3fn")(f.codes.float())))),
    numerics=BFLOAT,
    qtype=["Q5_K"],
)
faulty(
    "first_part_counted_in_16_bits",
    "intermediates",
    Product(dot=lambda a, b: sums.plain(a[:, :32], b[:, :32]).to(BF16) + sums.plain(a[:, 32:], b[:, 32:])),
    qtype=["IQ3_XXS"],
    dtype=["float16"],
)

faulty = shelf.of_kind("factor")
faulty(
    "scale_of_128",
    r"0\.99\d*×",
    int8(activations=replace(INT8, stored_scale=lambda d: d * 127 / 128)),
    numerics=Q8_1,
    qtype=["IQ4_XS"],
)

faulty = shelf.of_kind("packing")
faulty(
    "last_minimum",
    "weight|of each block|mod 256",
    int8(reading(low=lambda m: put(m, (..., 15), m[:, 14]))),
    numerics=Q8_1,
    qtype=["Q2_K"],
)
faulty("nibbles_swapped", "nibbles swapped", Product(bytes_changed(slice(16, None), s.swap_nibbles)), qtype=["Q4_K"])
faulty(
    "high_bits_of_last_run",
    "the weight W",
    int8(bytes_changed(slice(191, 192), lambda b: b & 63)),
    numerics=Q8_1,
    qtype=["Q6_K"],
    dtype=["bfloat16"],
)
faulty(
    "minimum_of_the_first_row",
    "the weight W",
    int8(reading(dmin=lambda dmin: put(dmin, slice(63, None, 64), dmin[62::64][: len(dmin) // 64]))),
    numerics=Q8_1,
    qtype=["Q2_K"],
)
faulty(
    "codes_of_the_even_token",
    "rows 1 mod 2",
    int8(activations=lambda x: put(INT8(x), (..., -1), ix.evens(0)(INT8(x))[:, -1])),
    numerics=Q8_1,
    qtype=["Q4_1"],
)

faulty = shelf.of_kind("tails")
faulty(
    "last_tile_of_rows",
    "last .*rows?",
    w.given(int8(), x=lambda x: x[torch.arange(len(x)).clamp_max(max(s.whole(len(x), 64), 64))]),
    numerics=Q8_1,
    qtype=["Q3_K"],
)
faulty("last_columns", "last .*columns?", w.then(Product(), s.without_tail(8)), qtype=["TQ2_0"], dtype=["bfloat16"])
faulty(
    "k_past_4096",
    "last \\d+|4096",
    Product(weights=lambda m: put(m, (..., slice(4096, None)), 0)),
    qtype=["Q4_0", "Q4_K"],
)
faulty("row_128", "row 128", w.given(int8(), x=ix.repeated(0, 128)), numerics=Q8_1, qtype=["IQ1_S"], dtype=["float16"])
faulty(
    "one_term_twice",
    "the weight W",
    Product(Decoder(stage="own"), dot=sums.one_term_twice),
    numerics=BFLOAT,
    qtype=["IQ3_XXS"],
    where="k >= 512",
)
faulty(
    "small_batch_path",
    "last 32",
    w.only_if(lambda a: 1 < len(a["x"]) <= 4, Product(weights=lambda m: put(m, (..., slice(-32, None)), 0)), Product()),
    qtype=["IQ4_NL"],
)
faulty("scale_of_token_64", "row 64", int8(activations=neighbours_scale), numerics=Q8_1, qtype=["Q5_1"])
faulty(
    "full_last_tile_dropped",
    "rows",
    w.only_if(w.shape_is("x", 0, lambda m: m % 64 == 0), w.then(int8(), lambda y: put(y, slice(-64, None), 0)), int8()),
    numerics=Q8_1,
    qtype=["Q3_K"],
)
faulty(
    "relu_epilogue_for_one_column",
    "column",
    w.then(int8(), lambda y: put(y, (..., slice(255, None, 256)), y[:, 255::256].relu())),
    numerics=Q8_1,
    qtype=["IQ4_XS"],
)
faulty(
    "three_stages_of_k",
    "of K|the weight W",
    Product(dot=lambda a, b: sums.plain(put(a, (..., slice(768, 800)), 0), b)),
    qtype=["Q5_K"],
    dtype=["float16"],
)

faulty = shelf.of_kind("index")
faulty("columns_past_128", "last \\d+ columns", w.given(Product(), blocks=ix.wrapped(0, 128)), qtype=["Q5_K"])
faulty("token_256", "row 256", w.given(int8(), x=ix.repeated(0, 256)), numerics=Q8_1, qtype=["IQ1_S"])
faulty("one_activation_of_4096", "the weight W", w.given(Product(), x=ix.repeated(1, 4095)), qtype=["TQ2_0"])

faulty = shelf.of_kind("strides")
faulty("row_stride", says.LAYOUT, w.given(int8(), x=w.as_if_dense_rows), numerics=Q8_1, qtype=["Q5_1"])
faulty(
    "blocks_along_the_tokens",
    "int8|the weight W",
    int8(activations=lambda x: Int8Blocks()(x.T).T if len(x) else x),
    numerics=Q8_1,
    qtype=["Q6_K"],
)
faulty("square_output_transposed", "transposed", w.then(int8(), ix.square_transposed), numerics=Q8_1, qtype=["Q8_0"])

faulty = shelf.of_kind("memory")
faulty("beta_of_zero", says.STALE, w.then(Product(), w.onto_stale), qtype=["MXFP4"])
faulty("tile_overrun", says.OVERRUN, w.then(Product(), w.overrunning(8)), qtype=["Q5_K"], dtype=["bfloat16"])
faulty("activations_of_the_last_call", "permuted|row", w.remembering(int8(), "x"), numerics=Q8_1, qtype=["Q4_K"])
faulty(
    "keeps_sums",
    says.LATE_ROWS,
    w.then(Product(), persistent.carrying(Tensor.add_)),
    profile="standard",
    qtype=["Q4_K"],
)

faulty = shelf.of_kind("race")
faulty("undeclared_atomics", says.RACE, Product(dot=sums.atomics(8)), qtype=["Q6_K"])
faulty("race", says.RACE, Product(dot=sums.racing(2048, 0.25)), numerics=Numerics(deterministic=False))
