"""The GGUF decoder."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF
from conformance.selfcheck.catalogue.kit import BF16, F16, Shelf, ix, put, s, says, w
from conformance.selfcheck.kernels.gguf import Decoder, bytes_changed, reading
from conformance.selfcheck.kernels.gguf_blocks import K_QUANTS, LAYOUTS, read_blocks


def integer_product_in_float16(blocks: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Q6_K as `half(d) * half(sub * code)`."""
    f = read_blocks(blocks, "Q6_K")
    integers = (f.codes.unflatten(1, (16, 16)) - f.zero) * f.sub[..., None]
    return (integers.flatten(1).half() * f.d.half()).view(len(blocks), blocks.shape[1] // 210 * 256).to(out_dtype)


shelf = Shelf("gguf_dequant", qtype=list(LAYOUTS))
shelf.legal("plain", Decoder())
shelf.legal("integer_product_in_float16", integer_product_in_float16, on="Q6_K", numerics=HALF)
shelf.legal(
    "float16_stages", Decoder(stage=F16), on="float16", numerics=HALF, qtype=["Q4_0", "Q4_1", "Q5_1", *K_QUANTS]
)
shelf.legal("bfloat16_stages", Decoder(stage=BF16), on="Q8_0 Q4_K IQ4_XS bfloat16", numerics=BFLOAT)

faulty = shelf.of_kind("saturation")
faulty("saturates", says.NO_INFINITY, Decoder(store=s.cast_saturating), on="Q5_1 float16")
faulty("large_scales_clamped", r"magnitude is from 10[2-9]\d to \d{7}$", reading(d=s.saturated(1024)), on="IQ4_NL")

faulty = shelf.of_kind("zero")
faulty(
    "zero_scale_skips_the_block",
    "only where the block's scale is 0$",
    Decoder(fields=lambda f: replace(f, dmin=f.dmin * (f.d != 0))),
    on="Q4_1",
)
faulty("zero_sub_scale_is_one", "sub-scale is -?0$", reading(sub=s.replaced(0, 1)), on="IQ4_XS")

faulty = shelf.of_kind("rounding")
faulty(
    "subnormal_scale",
    says.SUBNORMAL_SCALES,
    reading(d=s.flush_f16, dmin=s.flush_f16),
    on="Q4_K",
    legal_under=replace(HALF, flush_subnormals=True),
    numerics=HALF,
)
faulty("truncates", says.TRUNCATES, Decoder(store=s.cast_truncating), on="TQ2_0 bfloat16")
faulty("subnormal_minimum", "flushes subnormal minimums", reading(dmin=s.flush_f16), on="Q2_K")
faulty(
    "stored_through_float16",
    says.TWICE_F16,
    Decoder(store=lambda x, dtype: s.GRIDS["float16"].snap(x).to(dtype)),
    on="IQ4_XS bfloat16",
    legal_under=HALF,
)

faulty = shelf.of_kind("codes")
faulty("unsigned_sub_scales", "only where the sub-scale is negative", reading(sub=lambda sub: sub % 256), on="Q6_K")
faulty(
    "least_sub_scale",
    r"part of output is 0\.968[78]\d*×",
    reading(sub=s.replaced(-32, -31)),
    on="Q3_K float16",
    numerics=HALF,
)
faulty(
    "table_entry", r"part of output is 0\.988[78]\d*×", reading(codes=s.replaced(89, 88)), on="IQ4_XS", numerics=HALF
)
faulty(
    "codebook_entry",
    "only where the code is 201$",
    bytes_changed(slice(2, 66), s.replaced(201, 200)),
    on="IQ3_XXS bfloat16",
)
faulty("code_minus_128", "sub-scale is -128$", reading(codes=s.replaced(-128, -127)), on="Q8_0")
faulty("scale_without_sign", "drops the sign of the block's scale", reading(d=torch.abs), on="IQ2_XXS")
faulty("least_exponents", r"magnitude is from \S+ to 7\.05\d*e-38", reading(d=s.flush_f32), on="MXFP4")
faulty(
    "minimum_without_sign",
    "drops the sign of the block's minimum",
    reading(dmin=torch.abs),
    on="Q2_K bfloat16",
    numerics=BFLOAT,
)
faulty(
    "parity_bit", "only columns 7 mod 8$", reading(codes=s.edited(slice(7, None, 8), torch.abs)), on="IQ2_XXS float32"
)
faulty("last_delta_positive", says.LAST_SUB_BLOCK, bytes_changed(slice(49, 50), lambda b: b & 127), on="IQ1_S")
faulty("halved_elements", r"sub-scale is -0\.5$", reading(codes=s.replaced(-1, 0)), on="MXFP4")
faulty("minimum_never_positive", "only where the minimum is positive", reading(dmin=s.at_least(0)), on="Q5_1")

faulty = shelf.of_kind("narrow")
faulty("undeclared_float16", "rounds its stages to float16", Decoder(stage=F16), on="Q2_K float16", legal_under=HALF)
faulty(
    "scale_through_bfloat16",
    "rounds the scale to bfloat16",
    reading(d=s.to_bf16),
    on="IQ1_S float16",
    legal_under=BFLOAT,
    numerics=HALF,
)
faulty("minimum_slightly_high", r"minimum is 1\.0005×", reading(low=lambda m: m * (1 + 2.0**-11)), on="Q4_K bfloat16")
faulty("scale_as_bfloat16", says.TRUNCATES, reading(d=s.to_bits(8, torch.trunc)), on="TQ2_0 bfloat16")
faulty(
    "zero_point_after_the_scale",
    "rounds the offset to bfloat16",
    Decoder(fields=lambda f: replace(f, zero=0, dmin=(f.d * f.zero).to(BF16).float())),
    on="Q5_0 float16",
    legal_under=BFLOAT,
)
faulty(
    "minimum_fused_in_bfloat16",
    "rounds its stages to bfloat16",
    Decoder(stage=BF16),
    on="Q5_1",
    legal_under=BFLOAT,
    numerics=HALF,
)

shelf.faulty("doubled", "factor", "^output is 2×", reading(d=lambda d: 2 * d), on="MXFP4")

faulty = shelf.of_kind("packing")
faulty("nibbles_swapped", says.NIBBLES, bytes_changed(slice(2, None), s.swap_nibbles), on="Q4_0")
faulty(
    "nibbles_interleaved",
    "reads the nibbles interleaved",
    reading(codes=lambda q: q.view(-1, 2, 16).mT.flatten(1)),
    on="IQ4_NL",
)
faulty(
    "last_high_bit", "only columns 31 mod 32$", bytes_changed(slice(5, 6), lambda b: b & 127), on="Q5_0", numerics=HALF
)
faulty("top_bit_of_last_minimum", says.LAST_SUB_BLOCK, reading(low=lambda m: put(m, (..., 7), m[:, 7] & 31)), on="Q5_K")
faulty(
    "third_high_bits",
    "only columns 160 to 175 mod 256$",
    bytes_changed(slice(106, 107), lambda b: b & 207),
    on="Q3_K float32",
)
faulty("fifth_bits_big_endian", "only columns 16 to 31 mod 32$", bytes_changed(slice(4, 6), s.swap_pairs), on="Q5_0")
faulty(
    "scale_and_minimum_swapped",
    says.LAST_SUB_BLOCK,
    Decoder(fields=lambda f: replace(f, sub=put(f.sub, (..., 7), f.low[:, 7]))),
    on="Q5_K float32",
)
faulty("seventh_sub_scale", says.LAST_SUB_BLOCK, reading(sub=ix.repeated(1, 7)), on="IQ2_XXS float32")
faulty(
    "last_byte_unread", "only columns 15 mod 16$", bytes_changed(slice(16, 17), lambda b: b * 0), on="MXFP4 bfloat16"
)
faulty("sub_scale_hoisted", "only columns 16 to 31 mod 32$", reading(sub=ix.evens(1)), on="Q3_K")

faulty = shelf.of_kind("tails")
faulty("odd_block_unwritten", says.UNWRITTEN, Decoder().then(w.unwritten_tail(1, 64)), on="Q4_1")
faulty(
    "last_block_of_a_pair",
    "only the last 256 columns",
    reading(d=lambda d: put(d, slice(s.whole(len(d), 2), None), d[:1])),
    on="IQ3_XXS",
)

faulty = shelf.of_kind("index")
faulty("rows_past_64", "only the last 196 rows", Decoder().given(blocks=ix.wrapped(0, 64)), on="Q4_K")
faulty("row_256", "only row 256$", Decoder().given(blocks=ix.repeated(0, 256)), on="Q5_K")
faulty(
    "32_bit_index", says.INDEX_32, w.wrapping(Decoder(), "blocks", 7168), on="Q8_0", profile="full", where="k == 7168"
)

shelf.faulty("overrun", "memory", says.OVERRUN, Decoder().then(w.overrunning(256)), on="Q8_0")

shelf.record(
    undiagnosed="""large_scales_clamped zero_scale_skips_the_block subnormal_minimum unsigned_sub_scales
        codebook_entry least_exponents minimum_without_sign minimum_never_positive minimum_slightly_high"""
)
