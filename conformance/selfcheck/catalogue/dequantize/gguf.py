"""The GGUF decoder."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, HALF
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.gguf import Decoder, bytes_changed, reading
from conformance.selfcheck.kernels.gguf_blocks import K_QUANTS, LAYOUTS
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Shelf


def integer_product_in_float16(blocks: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Q6_K as `half(d) * half(sub * code)`."""
    f = LAYOUTS["Q6_K"][1](blocks.reshape(-1, 210).int())
    integers = (f.codes.unflatten(1, (16, 16)) - f.zero) * f.sub[..., None]
    return (integers.flatten(1).half() * f.d.half()).view(len(blocks), blocks.shape[1] // 210 * 256).to(out_dtype)


shelf = Shelf("gguf_dequant", qtype=list(LAYOUTS))
shelf.legal("plain", Decoder())
shelf.legal("integer_product_in_float16", integer_product_in_float16, numerics=HALF, qtype=["Q6_K"])
shelf.legal(
    "float16_stages",
    Decoder(stage=F16),
    numerics=HALF,
    out_dtype=["float16"],
    qtype=["Q4_0", "Q4_1", "Q5_1", *K_QUANTS],
)
shelf.legal(
    "bfloat16_stages", Decoder(stage=BF16), numerics=BFLOAT, out_dtype=["bfloat16"], qtype=["Q8_0", "Q4_K", "IQ4_XS"]
)

faulty = shelf.of_kind("saturation")
faulty("saturates", "saturates where", Decoder(store=s.cast_saturating), qtype=["Q5_1"], out_dtype=["float16"])
faulty("large_scales_clamped", "magnitude", reading(d=s.saturated(1024)), qtype=["IQ4_NL"])

faulty = shelf.of_kind("zero")
faulty(
    "zero_scale_skips_the_block",
    "scale|zero",
    Decoder(fields=lambda f: replace(f, dmin=f.dmin * (f.d != 0))),
    qtype=["Q4_1"],
)
faulty(
    "zero_sub_scale_is_one", "sub-scale is 0", reading(sub=lambda sub: torch.where(sub == 0, 1, sub)), qtype=["IQ4_XS"]
)

faulty = shelf.of_kind("rounding")
faulty(
    "subnormal_scale",
    says.SUBNORMALS,
    reading(d=s.flush(2.0**-14), dmin=s.flush(2.0**-14)),
    qtype=["Q4_K"],
    numerics=HALF,
)
faulty("truncates", says.TRUNCATES, Decoder(store=s.cast_with(torch.trunc)), out_dtype=["bfloat16"], qtype=["TQ2_0"])
faulty("subnormal_minimum", "subnormal", reading(dmin=s.flush(2.0**-14)), qtype=["Q2_K"])
faulty(
    "stored_through_float16",
    "twice|intermediates",
    Decoder(store=lambda x, dtype: s.GRIDS["float16"].snap(x).to(dtype)),
    qtype=["IQ4_XS"],
    out_dtype=["bfloat16"],
)

faulty = shelf.of_kind("codes")
faulty("unsigned_sub_scales", "sub-scale|sign", reading(sub=lambda sub: sub % 256), qtype=["Q6_K"])
faulty(
    "least_sub_scale",
    "sub-scale|only where",
    reading(sub=s.replaced(-32, -31)),
    qtype=["Q3_K"],
    numerics=HALF,
    out_dtype=["float16"],
)
faulty("table_entry", "code|only where", reading(codes=s.replaced(89, 88)), qtype=["IQ4_XS"], numerics=HALF)
faulty(
    "codebook_entry",
    "code|only where",
    bytes_changed(slice(2, 66), s.replaced(201, 200)),
    qtype=["IQ3_XXS"],
    out_dtype=["bfloat16"],
)
faulty("code_minus_128", "code|only where", reading(codes=s.replaced(-128, -127)), qtype=["Q8_0"])
faulty("scale_without_sign", "-1×|sign", reading(d=torch.abs), qtype=["IQ2_XXS"])
faulty("least_exponents", "subnormal|only where the reference", reading(d=s.flush(s.TINY)), qtype=["MXFP4"])
faulty(
    "minimum_without_sign",
    "minimum|sign",
    reading(dmin=torch.abs),
    qtype=["Q2_K"],
    out_dtype=["bfloat16"],
    numerics=BFLOAT,
)
faulty(
    "parity_bit",
    "mod 8",
    reading(codes=lambda q: put(q, (..., slice(7, None, 8)), q[:, 7::8].abs())),
    qtype=["IQ2_XXS"],
    out_dtype=["float32"],
)
faulty("last_delta_positive", "mod 256|column", bytes_changed(slice(49, 50), lambda b: b & 127), qtype=["IQ1_S"])
faulty("halved_elements", "code", reading(codes=s.replaced(-1, 0)), qtype=["MXFP4"])
faulty("minimum_never_positive", "minimum", reading(dmin=lambda dmin: dmin.clamp_min(0)), qtype=["Q5_1"])

faulty = shelf.of_kind("narrow")
faulty("undeclared_float16", "16-bit", Decoder(stage=F16), qtype=["Q2_K"], out_dtype=["float16"])
faulty(
    "scale_through_bfloat16",
    "16-bit",
    reading(d=s.through(BF16)),
    qtype=["IQ1_S"],
    out_dtype=["float16"],
    numerics=HALF,
)
faulty(
    "minimum_slightly_high", "16-bit", reading(low=lambda m: m * (1 + 2.0**-11)), qtype=["Q4_K"], out_dtype=["bfloat16"]
)
faulty(
    "scale_as_bfloat16",
    "truncates",
    reading(d=lambda d: s.GRIDS["bfloat16"].snap(d, torch.trunc)),
    qtype=["TQ2_0"],
    out_dtype=["bfloat16"],
)
faulty(
    "zero_point_after_the_scale",
    "intermediates",
    Decoder(fields=lambda f: replace(f, zero=0, dmin=(f.d * f.zero).to(BF16).float())),
    qtype=["Q5_0"],
    out_dtype=["float16"],
)
faulty("minimum_fused_in_bfloat16", "intermediates", Decoder(stage=BF16), qtype=["Q5_1"], numerics=HALF)

faulty = shelf.of_kind("factor")
faulty("doubled", "2×", reading(d=lambda d: 2 * d), qtype=["MXFP4"])

faulty = shelf.of_kind("packing")
faulty("nibbles_swapped", "nibbles swapped", bytes_changed(slice(2, None), s.swap_nibbles), qtype=["Q4_0"])
faulty(
    "nibbles_interleaved",
    "interleaved|order",
    reading(codes=lambda q: q.view(-1, 2, 16).mT.flatten(1)),
    qtype=["IQ4_NL"],
)
faulty("last_high_bit", "31 mod 32", bytes_changed(slice(5, 6), lambda b: b & 127), qtype=["Q5_0"], numerics=HALF)
faulty(
    "top_bit_of_last_minimum",
    "mod 256|last 32 columns",
    reading(low=lambda m: put(m, (..., 7), m[:, 7] & 31)),
    qtype=["Q5_K"],
)
faulty(
    "third_high_bits",
    "mod 256",
    bytes_changed(slice(106, 107), lambda b: b & 207),
    qtype=["Q3_K"],
    out_dtype=["float32"],
)
faulty("fifth_bits_big_endian", "column", bytes_changed(slice(4, 6), s.swap_pairs), qtype=["Q5_0"])
faulty(
    "scale_and_minimum_swapped",
    "columns 224 to 255",
    Decoder(fields=lambda f: replace(f, sub=put(f.sub, (..., 7), f.low[:, 7]))),
    qtype=["Q5_K"],
    out_dtype=["float32"],
)
faulty("seventh_sub_scale", "columns", reading(sub=ix.repeated(1, 7)), qtype=["IQ2_XXS"], out_dtype=["float32"])
faulty(
    "last_byte_unread",
    "15 mod 16",
    bytes_changed(slice(16, 17), lambda b: b * 0),
    qtype=["MXFP4"],
    out_dtype=["bfloat16"],
)
faulty("sub_scale_hoisted", "mod 32", reading(sub=ix.evens(1)), qtype=["Q3_K"])

faulty = shelf.of_kind("tails")
faulty("odd_block_unwritten", says.UNWRITTEN, w.then(Decoder(), w.unwritten_tail(1, 64)), qtype=["Q4_1"])
faulty(
    "last_block_of_a_pair",
    "last 256 columns|last row",
    reading(d=lambda d: put(d, slice(s.whole(len(d), 2), None), d[:1])),
    qtype=["IQ3_XXS"],
)

faulty = shelf.of_kind("index")
faulty("rows_past_64", "last \\d+ rows", w.given(Decoder(), blocks=ix.wrapped(0, 64)), qtype=["Q4_K"])
faulty("row_256", "row 256", w.given(reading(), blocks=ix.repeated(0, 256)), qtype=["Q5_K"])
faulty(
    "32_bit_index",
    "32-bit index",
    w.wrapping(Decoder(), "blocks", 7168),
    profile="full",
    qtype=["Q8_0"],
    where="k == 7168",
)

faulty = shelf.of_kind("memory")
faulty("overrun", says.OVERRUN, w.then(Decoder(), w.overrunning(256)), qtype=["Q8_0"])
