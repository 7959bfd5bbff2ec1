"""The product of GGUF blocks with many tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, FLUSH, HALF, HOPPER, UNORDERED, UNPROMOTED
from conformance.selfcheck.catalogue.kit import BF16, F16, Shelf, ix, persistent, put, s, says, sums, w
from conformance.selfcheck.kernels.gguf import (
    INT8,
    Q8_1,
    Decoder,
    Int8Blocks,
    Product,
    bytes_changed,
    int8,
    int8_runs,
    reading,
)
from conformance.selfcheck.kernels.gguf_blocks import LAYOUTS, read_blocks


def scales_multiplied_in_float16(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """As llama.cpp's CUDA kernels take Q4_1 and Q5_1, but with the block's sum in float32."""
    f = read_blocks(blocks, qtype)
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
shelf.legal("bfloat16_operands", Product(activations=s.to_bf16, weights=s.to_bf16), on="Q8_0 Q4_K", numerics=BFLOAT)
shelf.legal("split_k", Product(dot=sums.split_k(16)), on="Q4_0 Q5_K")
shelf.legal("split_k_in_bfloat16", Product(dot=sums.split_k(4, s.to_bf16)), on="Q4_0 Q6_K", numerics=BFLOAT)
shelf.legal(
    "split_k_in_float16",
    Product(dot=sums.split_k(16, s.to_f16)),
    on="Q8_0 Q4_K float16",
    numerics=replace(HALF, split_k=16),
)
shelf.legal("atomics", Product(dot=sums.atomics(8)), on="Q4_0 Q3_K", numerics=UNORDERED)
shelf.legal("int8_activations", int8(block_sums=s.same), on="Q4_0 Q8_0 Q5_K")
shelf.legal("truncating_accumulator", Product(dot=sums.truncating(14, 128)), on="Q4_0 Q4_K", numerics=HOPPER)

faulty = shelf.of_kind("saturation")
faulty("saturates", says.NO_INFINITY, Product(store=s.cast_saturating), on="float16")
faulty(
    "partial_sums_clamped",
    "clamps partial sums at ±65504$|or saturates",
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
faulty("faint_weights_skipped", r"counts as -?0, not -?[1-5]\.\d+e-05", Product(weights=s.flush_f16), on="Q5_0")

faulty = shelf.of_kind("rounding")
faulty("truncates", says.TRUNCATES, int8(store=s.cast_truncating), on="Q5_0 bfloat16")
faulty("small_results_flushed", says.SUBNORMALS, Product(store=s.cast_flushing), on="Q4_0 float16", legal_under=FLUSH)

faulty = shelf.of_kind("codes")
faulty(
    "table_entry",
    r"counts as -?(2, not -?3|1, not -?1\.5)$",
    Product(replace(reading(codes=s.replaced(12, 8)), stage="own")),
    on="MXFP4 bfloat16",
    numerics=BFLOAT,
)

faulty = shelf.of_kind("narrow")
faulty(
    "float16_accumulator",
    says.HALF_ACCUMULATOR,
    Product(dot=sums.running(16, s.to_f16)),
    on="Q4_K float16",
    numerics=HALF,
)
faulty(
    "bfloat16_accumulator",
    says.ACCUMULATOR,
    Product(dot=sums.running(16, s.to_bf16)),
    on="Q8_0 bfloat16",
    numerics=BFLOAT,
)
faulty(
    "never_promoted",
    says.ACCUMULATOR,
    Product(dot=sums.truncating(14)),
    on="Q4_0",
    legal_under=UNPROMOTED,
    numerics=HOPPER,
)
faulty("tf32", "rounds x to TF32", Product(activations=s.to_bits(11)), on="Q5_K float32", legal_under=HALF)
faulty("bfloat16_through_float16", says.OVERFLOW, Product(activations=s.to_f16), on="Q6_K bfloat16", numerics=BFLOAT)
faulty(
    "result_through_float16", says.TWICE_F16, Product(store=s.cast_through(F16)), on="Q4_1 bfloat16", legal_under=HALF
)
faulty(
    "weights_in_fp8",
    "rounds the weights to FP8",
    Product(Decoder(stage="own"), weights=s.to_e4m3),
    on="Q8_0",
    numerics=BFLOAT,
)
faulty(
    "two_to_eight_tokens",
    says.HALF_ACCUMULATOR,
    Product().unless(w.tokens(lambda m: 2 <= m <= 8), Product(dot=sums.running(32, s.to_f16))),
    on="IQ4_NL",
)
faulty(
    "weights_in_e4m3",
    "rounds the codes to FP8",
    Product(Decoder(fields=lambda f: replace(f, codes=s.to_e4m3(f.codes.float())))),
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
faulty("scale_of_128", says.SHORT_BY_ONE_LEVEL, int8().quantizing(stored_scale=lambda d: d * 127 / 128), on="IQ4_XS")

faulty = shelf.of_kind("packing")
faulty(
    "last_minimum",
    "only columns 240 to 255 mod 256 of W|the last 16 of K",
    int8(reading(low=ix.repeated(1, 15))),
    on="Q2_K",
)
faulty("nibbles_swapped", says.NIBBLES, Product(bytes_changed(slice(16, None), s.swap_nibbles)), on="Q4_K")
faulty(
    "high_bits_of_last_run",
    "only columns 255 mod 256 of W|the last 1 of K",
    int8(bytes_changed(slice(191, 192), lambda b: b & 63)),
    on="Q6_K bfloat16",
)
faulty(
    "minimum_of_the_first_row",
    "only columns 63 mod 64$",
    int8(reading(dmin=lambda dmin: put(dmin, slice(63, None, 64), dmin[62::64][: len(dmin) // 64]))),
    on="Q2_K",
)
faulty(
    "codes_of_the_even_token",
    f"{says.ODD_ROWS}|the last 1 of K",
    int8(activations=lambda x: put(INT8(x), (..., -1), ix.evens(0)(INT8(x))[:, -1])),
    on="Q4_1",
)

faulty = shelf.of_kind("tails")
faulty(
    "last_tile_of_rows",
    "only the last 2 rows",
    int8().given(x=lambda x: x[torch.arange(len(x)).clamp_max(max(s.whole(len(x), 64), 64))]),
    on="Q3_K",
)
faulty("last_columns", "only the last [34] columns", Product().then(s.without_tail(8)), on="TQ2_0 bfloat16")
faulty(
    "k_past_4096", "leaves the last (256|12544) of K out", Product(weights=s.edited(slice(4096, None))), on="Q4_0 Q4_K"
)
faulty("row_128", "only row 128$", int8().given(x=ix.repeated(0, 128)), on="IQ1_S float16")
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
    Product().unless(lambda a: 1 < len(a["x"]) <= 4, Product(weights=s.edited(slice(-32, None)))),
    on="IQ4_NL",
)
faulty("scale_of_token_64", "only row 64$|terms 0 to 31 of K", int8(activations=neighbours_scale), on="Q5_1")
faulty(
    "full_last_tile_dropped",
    "only the last 64 rows",
    int8().unless(w.tokens(lambda m: m % 64 == 0), int8().then(lambda y: put(y, slice(-64, None), 0))),
    on="Q3_K",
)
faulty(
    "relu_epilogue_for_one_column",
    "only (column 255|columns 255 mod 256)$",
    int8().then(s.edited(slice(255, None, 256), torch.relu)),
    on="IQ4_XS",
)
faulty(
    "three_stages_of_k",
    r", (76[89]|7[7-9]\d)\] counts as -?0,",
    Product(activations=s.edited(slice(768, 800))),
    on="Q5_K float16",
)

faulty = shelf.of_kind("index")
faulty(
    "columns_past_128", "only the last (132|385|127|8) columns", Product().given(blocks=ix.wrapped(0, 128)), on="Q5_K"
)
faulty("token_256", "only row 256$", int8().given(x=ix.repeated(0, 256)), on="IQ1_S")
faulty("one_activation_of_4096", r", 4095\] counts as", Product().given(x=ix.repeated(1, 4095)), on="TQ2_0")

faulty = shelf.of_kind("strides")
faulty("row_stride", says.ROW_STRIDE, int8().given(x=w.as_if_dense_rows), on="Q5_1")
faulty(
    "blocks_along_the_tokens",
    "quantizes x along the tokens",
    int8(activations=lambda x: Int8Blocks()(x.T).T if len(x) else x),
    on="Q6_K",
)
faulty("square_output_transposed", "output is stored transposed", int8().then(ix.square_transposed), on="Q8_0")

faulty = shelf.of_kind("memory")
faulty("beta_of_zero", says.STALE, Product().then(w.onto_stale), on="MXFP4")
faulty("tile_overrun", says.OVERRUN, Product().then(w.overrunning(8)), on="Q5_K bfloat16")
faulty("activations_of_the_last_call", says.EARLIER_CALL, int8().remembering("x"), on="Q4_K")
faulty("keeps_sums", says.LATE_ROWS, Product().then(persistent.carrying(Tensor.add_)), on="Q4_K", profile="standard")

faulty = shelf.of_kind("race")
faulty("undeclared_atomics", says.RACE, Product(dot=sums.atomics(8)), on="Q6_K", legal_under=UNORDERED)
faulty("race", says.RACE, Product(dot=sums.racing(2048, 0.25)), numerics=UNORDERED)

shelf.record(
    undiagnosed="""bfloat16_accumulator weights_in_fp8 two_to_eight_tokens weights_in_e4m3 full_last_tile_dropped
        three_stages_of_k blocks_along_the_tokens activations_of_the_last_call""",
    misdiagnosed="first_part_counted_in_16_bits one_activation_of_4096",
)
