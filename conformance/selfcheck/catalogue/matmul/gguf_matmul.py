"""The product of GGUF blocks with many tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH, HALF, HOPPER, Q8_1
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
shelf.legal("scales_multiplied_in_float16", scales_multiplied_in_float16, on="Q4_1 Q5_1", numerics=Q8_1)
shelf.legal("float64", Product(dot=sums.in_float64), on="Q5_0 IQ4_XS")
shelf.legal("weights_in_own_dtype", Product(Decoder(stage="own")), on="Q4_0 Q5_1 Q2_K Q4_K IQ2_XXS", numerics=BFLOAT)
shelf.legal("float16_weights", Product(Decoder(stage=F16)), on="Q4_1 Q8_0 Q6_K float16", numerics=HALF)
shelf.legal(
    "bfloat16_operands", Product(activations=s.through(BF16), weights=s.through(BF16)), on="Q8_0 Q4_K", numerics=BFLOAT
)
shelf.legal("split_k", Product(dot=sums.split_k(16)), on="Q4_0 Q5_K")
shelf.legal("split_k_in_bfloat16", Product(dot=sums.split_k(4, s.through(BF16))), on="Q4_0 Q6_K", numerics=BFLOAT)
shelf.legal(
    "split_k_in_float16",
    Product(dot=sums.split_k(16, s.through(F16))),
    on="Q8_0 Q4_K float16",
    numerics=replace(HALF, split_k=16),
)
shelf.legal("atomics", Product(dot=sums.atomics(8)), on="Q4_0 Q3_K", numerics=Numerics(deterministic=False))
shelf.legal("int8_activations", int8(block_sums=s.same), on="Q4_0 Q8_0 Q5_K", numerics=Q8_1)
shelf.legal("truncating_accumulator", Product(dot=sums.truncating(14, 128)), on="Q4_0 Q4_K", numerics=HOPPER)

faulty = shelf.of_kind("saturation")
faulty("saturates", says.NO_INFINITY, Product(store=s.cast_saturating), on="float16")
faulty(
    "partial_sums_clamped",
    "clamps partial sums at ±65504$",
    Product(dot=sums.split_k(2, s.saturated(65504))),
    on="Q3_K bfloat16",
)

faulty = shelf.of_kind("zero")
faulty(
    "silent_tokens_unwritten",
    says.UNWRITTEN,
    lambda x, blocks, qtype: torch.where(x.any(1, keepdim=True), y := Product()(x, blocks, qtype), torch.empty_like(y)),
    on="IQ1_S",
)
faulty("faint_weights_skipped", r"counts as -?0, not -?[1-5]\.\d+e-05", Product(weights=s.flush(2.0**-14)), on="Q5_0")

faulty = shelf.of_kind("rounding")
faulty("truncates", says.TRUNCATES, int8(store=s.cast_with(torch.trunc)), on="Q5_0 bfloat16", numerics=Q8_1)
faulty("small_results_flushed", says.SUBNORMALS, Product(store=s.cast_flushing), on="Q4_0 float16", legal_under=FLUSH)

faulty = shelf.of_kind("codes")
faulty(
    "table_entry",
    "counts as 2, not 3$",
    Product(replace(reading(codes=s.replaced(12, 8)), stage="own")),
    on="MXFP4 bfloat16",
    numerics=BFLOAT,
)

faulty = shelf.of_kind("narrow")
faulty(
    "float16_accumulator",
    says.HALF_ACCUMULATOR,
    Product(dot=sums.running(16, s.through(F16))),
    on="Q4_K float16",
    numerics=HALF,
)
faulty(
    "bfloat16_accumulator",
    says.ACCUMULATOR,
    Product(dot=sums.running(16, s.through(BF16))),
    on="Q8_0 bfloat16",
    numerics=BFLOAT,
)
faulty(
    "never_promoted",
    says.ACCUMULATOR,
    Product(dot=sums.truncating(14)),
    on="Q4_0",
    legal_under=Numerics(accumulator_bits=14),
    numerics=HOPPER,
)
faulty("tf32", "rounds x to TF32", Product(activations=lambda x: s.Grid(10, -126, 0).snap(x)), on="Q5_K float32")
faulty(
    "bfloat16_through_float16", says.OVERFLOW, Product(activations=s.through(F16)), on="Q6_K bfloat16", numerics=BFLOAT
)
faulty(
    "result_through_float16",
    "rounds twice, first to float16",
    Product(store=lambda y, dtype: y.to(F16).to(dtype)),
    on="Q4_1 bfloat16",
)
faulty(
    "weights_in_fp8",
    "rounds the weights to FP8",
    Product(Decoder(stage="own"), weights=s.through_fp8("e4m3fn")),
    on="Q8_0",
    numerics=BFLOAT,
)
faulty(
    "two_to_eight_tokens",
    says.HALF_ACCUMULATOR,
    w.only_if(w.shape_is("x", 0, lambda m: 2 <= m <= 8), Product(dot=sums.running(32, s.through(F16))), Product()),
    on="IQ4_NL",
)
faulty(
    "weights_in_e4m3",
    "rounds the codes to FP8",
    Product(Decoder(fields=lambda f: replace(f, codes=s.through_fp8("e4m3fn")(f.codes.float())))),
    on="Q5_K",
    numerics=BFLOAT,
)
faulty(
    "first_part_counted_in_16_bits",
    "rounds a partial sum to bfloat16",
    Product(dot=lambda a, b: sums.plain(a[:, :32], b[:, :32]).to(BF16) + sums.plain(a[:, 32:], b[:, 32:])),
    on="IQ3_XXS float16",
    legal_under=BFLOAT,
)

faulty = shelf.of_kind("factor")
faulty(
    "scale_of_128",
    says.SHORT_BY_ONE_LEVEL,
    int8(activations=replace(INT8, stored_scale=lambda d: d * 127 / 128)),
    on="IQ4_XS",
    numerics=Q8_1,
)

faulty = shelf.of_kind("packing")
faulty(
    "last_minimum",
    "only columns 240 to 255 mod 256 of W",
    int8(reading(low=lambda m: put(m, (..., 15), m[:, 14]))),
    on="Q2_K",
    numerics=Q8_1,
)
faulty("nibbles_swapped", says.NIBBLES, Product(bytes_changed(slice(16, None), s.swap_nibbles)), on="Q4_K")
faulty(
    "high_bits_of_last_run",
    "only columns 255 mod 256 of W",
    int8(bytes_changed(slice(191, 192), lambda b: b & 63)),
    on="Q6_K bfloat16",
    numerics=Q8_1,
)
faulty(
    "minimum_of_the_first_row",
    "only columns 63 mod 64$",
    int8(reading(dmin=lambda dmin: put(dmin, slice(63, None, 64), dmin[62::64][: len(dmin) // 64]))),
    on="Q2_K",
    numerics=Q8_1,
)
faulty(
    "codes_of_the_even_token",
    "only rows 1 mod 2$",
    int8(activations=lambda x: put(INT8(x), (..., -1), ix.evens(0)(INT8(x))[:, -1])),
    on="Q4_1",
    numerics=Q8_1,
)

faulty = shelf.of_kind("tails")
faulty(
    "last_tile_of_rows",
    "only the last 2 rows",
    w.given(int8(), x=lambda x: x[torch.arange(len(x)).clamp_max(max(s.whole(len(x), 64), 64))]),
    on="Q3_K",
    numerics=Q8_1,
)
faulty("last_columns", "only the last [34] columns", w.then(Product(), s.without_tail(8)), on="TQ2_0 bfloat16")
faulty(
    "k_past_4096",
    "leaves the last (256|12544) of K out",
    Product(weights=lambda m: put(m, (..., slice(4096, None)), 0)),
    on="Q4_0 Q4_K",
)
faulty("row_128", "only row 128$", w.given(int8(), x=ix.repeated(0, 128)), on="IQ1_S float16", numerics=Q8_1)
faulty(
    "one_term_twice",
    r", 384\] counts as",
    Product(Decoder(stage="own"), dot=sums.one_term_twice),
    on="IQ3_XXS",
    numerics=BFLOAT,
    where="k >= 512",
)
faulty(
    "small_batch_path",
    "leaves the last 32 of K out",
    w.only_if(lambda a: 1 < len(a["x"]) <= 4, Product(weights=lambda m: put(m, (..., slice(-32, None)), 0)), Product()),
    on="IQ4_NL",
)
faulty("scale_of_token_64", "only row 64$", int8(activations=neighbours_scale), on="Q5_1", numerics=Q8_1)
faulty(
    "full_last_tile_dropped",
    "only the last 64 rows",
    w.only_if(w.shape_is("x", 0, lambda m: m % 64 == 0), w.then(int8(), lambda y: put(y, slice(-64, None), 0)), int8()),
    on="Q3_K",
    numerics=Q8_1,
)
faulty(
    "relu_epilogue_for_one_column",
    "only (column 255|columns 255 mod 256)$",
    w.then(int8(), lambda y: put(y, (..., slice(255, None, 256)), y[:, 255::256].relu())),
    on="IQ4_XS",
    numerics=Q8_1,
)
faulty(
    "three_stages_of_k",
    r", (76[89]|7[7-9]\d)\] counts as -?0,",
    Product(dot=lambda a, b: sums.plain(put(a, (..., slice(768, 800)), 0), b)),
    on="Q5_K float16",
)

faulty = shelf.of_kind("index")
faulty("columns_past_128", "only the last 132 columns", w.given(Product(), blocks=ix.wrapped(0, 128)), on="Q5_K")
faulty("token_256", "only row 256$", w.given(int8(), x=ix.repeated(0, 256)), on="IQ1_S", numerics=Q8_1)
faulty("one_activation_of_4096", r", 4095\] counts as", w.given(Product(), x=ix.repeated(1, 4095)), on="TQ2_0")

faulty = shelf.of_kind("strides")
faulty("row_stride", says.ROW_STRIDE, w.given(int8(), x=w.as_if_dense_rows), on="Q5_1", numerics=Q8_1)
faulty(
    "blocks_along_the_tokens",
    "quantizes x along the tokens",
    int8(activations=lambda x: Int8Blocks()(x.T).T if len(x) else x),
    on="Q6_K",
    numerics=Q8_1,
)
faulty(
    "square_output_transposed",
    "output is stored transposed",
    w.then(int8(), ix.square_transposed),
    on="Q8_0",
    numerics=Q8_1,
)

faulty = shelf.of_kind("memory")
faulty("beta_of_zero", says.STALE, w.then(Product(), w.onto_stale), on="MXFP4")
faulty("tile_overrun", says.OVERRUN, w.then(Product(), w.overrunning(8)), on="Q5_K bfloat16")
faulty("activations_of_the_last_call", says.EARLIER_CALL, w.remembering(int8(), "x"), on="Q4_K", numerics=Q8_1)
faulty("keeps_sums", says.LATE_ROWS, w.then(Product(), persistent.carrying(Tensor.add_)), on="Q4_K", profile="standard")

faulty = shelf.of_kind("race")
faulty(
    "undeclared_atomics", says.RACE, Product(dot=sums.atomics(8)), on="Q6_K", legal_under=Numerics(deterministic=False)
)
faulty("race", says.RACE, Product(dot=sums.racing(2048, 0.25)), numerics=Numerics(deterministic=False))

shelf.record(
    undiagnosed="""partial_sums_clamped truncates never_promoted tf32 weights_in_fp8 two_to_eight_tokens
        weights_in_e4m3 last_minimum high_bits_of_last_run one_activation_of_4096 blocks_along_the_tokens
        activations_of_the_last_call""",
    misdiagnosed="""faint_weights_skipped bfloat16_accumulator never_promoted tf32 two_to_eight_tokens
        first_part_counted_in_16_bits one_activation_of_4096 blocks_along_the_tokens""",
)
