"""The product of GGUF blocks with one token."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF, HOPPER
from conformance.selfcheck.catalogue.kit import BF16, F16, Numerics, Shelf, ix, put, s, says, sums, w
from conformance.selfcheck.kernels.gguf import (
    INT8,
    Q8_1,
    Q8_K,
    Decoder,
    Int8Blocks,
    Product,
    bytes_changed,
    int8,
    int8_runs,
    q8_k,
    reading,
)
from conformance.selfcheck.kernels.gguf_blocks import K_QUANTS, LAYOUTS, read_blocks


def int16_sums(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """Q8_0 by int8, with each sum of four products saturated to int16."""
    fields = read_blocks(blocks, qtype)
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
shelf.legal("serial", Product(dot=sums.running(4)), on="Q4_1 Q6_K")
shelf.legal("q8_0_activations", int8(), on="Q4_0 Q5_0 Q8_0 IQ4_NL MXFP4")
shelf.legal("q8_k_activations", q8_k().quantizing(rounding=s.ties_away), qtype=[*K_QUANTS, "IQ1_S", "TQ2_0"])
shelf.legal("offsets_by_block_sums", int8(block_sums=s.same), on="Q4_0 Q4_1 Q5_1 Q4_K")
shelf.legal("tensor_core", Product(dot=sums.tensor_core(14, 128)), on="Q8_0 Q4_K", numerics=HOPPER)

faulty = shelf.of_kind("saturation")
faulty("activation_of_128", says.SHORT_BY_ONE_LEVEL, q8_k().quantizing(levels=128), on="Q6_K")
faulty("activation_minus_127", says.SHORT_BY_ONE_LEVEL, int8().quantizing(codes=s.at_least(-126)), on="Q8_0")
faulty("activations_clamped", "clamps x at ±1000$|or saturates", int8().given(x=s.saturated(1000)), on="IQ3_XXS")
faulty(
    "infinity_becomes_zero",
    "zero where the result overflows",
    Product().then(lambda y: y.nan_to_num(0, 0, 0)),
    on="Q4_K",
)

faulty = shelf.of_kind("zero")
faulty("zero_block", says.ZERO_SCALE, int8().quantizing(guard=s.same), on="IQ4_NL bfloat16")
faulty(
    "zero_sub_scale_skips_its_minimum",
    "only where the sub-scale is 0$",
    q8_k(Decoder(fields=lambda f: replace(f, low=f.low * (f.sub != 0)))),
    on="Q4_K",
)
faulty(
    "faint_blocks_skipped",
    "skips blocks of small activations",
    int8().quantizing(stored_scale=s.flush(1e-5)),
    on="Q8_0",
)

faulty = shelf.of_kind("rounding")
faulty(
    "activations_truncated",
    "truncates when it quantizes activations",
    int8().quantizing(rounding=torch.trunc),
    on="Q4_0",
)
faulty(
    "subnormal_scale",
    says.SUBNORMAL_SCALES,
    int8(reading(d=s.flush_f16)),
    on="Q6_K",
    legal_under=replace(Q8_1, flush_subnormals=True),
)
faulty("activations_round_down", "rounds down when it quantizes", int8().quantizing(rounding=torch.floor), on="Q3_K")
faulty(
    "activation_scale_flushed",
    "flushes subnormal scales of x",
    int8().quantizing(stored_scale=s.flush_f16),
    on="Q4_0",
    legal_under=replace(Q8_1, flush_subnormals=True),
)
faulty(
    "sum_stored_twice",
    says.TWICE_BF16,
    Product(store=s.cast_through(BF16)),
    on="Q2_K float16",
    legal_under=BFLOAT,
    numerics=HALF,
)

faulty = shelf.of_kind("codes")
faulty("table_entry", "only where the code's value is -104$", int8(reading(codes=s.replaced(-104, -103))), on="IQ4_NL")
faulty(
    "codebook_entry", "only where the code is 77$", q8_k(bytes_changed(slice(2, 66), s.replaced(77, 76))), on="IQ3_XXS"
)
faulty(
    "last_sub_block_unsigned",
    r", 255\] counts as (-(\S+), not \2|(\S+), not -\3)$|the last 32 of K",
    q8_k(reading(sub=s.edited(-1, torch.abs))),
    on="IQ4_XS float32",
)
faulty("greatest_sub_scale", "only where the sub-scale is 63$", q8_k(reading(sub=s.replaced(63, 62))), on="Q5_K")

faulty = shelf.of_kind("narrow")
faulty("block_sums_overflow", says.OVERFLOW, int8(block_sums=s.to_f16), on="Q5_1 float16")
faulty("int16_sums", "saturates sums to int16", int16_sums, on="Q8_0", numerics=Q8_1)
faulty(
    "longer_blocks",
    "quantizes x in blocks of 256$",
    q8_k(),
    on="Q4_K",
    legal_under=replace(Q8_1, activation_block=256),
    numerics=Q8_1,
)
faulty(
    "undeclared_int8",
    "quantizes x in blocks of 32$",
    Product(activations=Int8Blocks()),
    on="Q3_K",
    legal_under=Q8_1,
    numerics=HALF,
)
faulty(
    "block_sums_saturated",
    "clamps block sums at ±2048$|or saturates",
    int8(block_sums=s.saturated(2048)),
    on="Q4_K bfloat16",
)
faulty("levels_of_int7", "quantizes x to 7 bits", int8(activations=Int8Blocks(levels=63)), on="Q4_1")
faulty(
    "products_in_float16",
    "multiplies in float16",
    Product(dot=pairs_in_float16),
    on="IQ2_XXS float16",
    legal_under=HALF,
)
faulty(
    "activation_scale_in_bfloat16",
    "rounds the scale of x to bfloat16",
    q8_k().quantizing(stored_scale=s.to_bf16),
    on="Q3_K",
    legal_under=replace(Q8_K, intermediates="bfloat16"),
)
faulty(
    "one_activation_scale",
    "quantizes x in blocks of 1024$",
    q8_k().quantizing(length=1024),
    on="TQ2_0",
    legal_under=Numerics(activation_block=1024),
)
faulty(
    "warps_joined_in_bfloat16",
    "rounds partial sums to bfloat16",
    Product(dot=sums.split_k(4, s.to_bf16)),
    on="IQ1_S bfloat16",
    legal_under=BFLOAT,
)

faulty = shelf.of_kind("scale")
faulty("amax_without_abs", says.SIGNED_AMAX, int8().quantizing(magnitude=torch.relu), on="Q5_0")
faulty(
    "epsilon_in_the_activation_scale",
    "adds an epsilon to the scale of x",
    q8_k().quantizing(guard=lambda scale: scale + 1e-7),
    on="Q2_K",
)

faulty = shelf.of_kind("factor")
faulty("delta_dropped", "drops the block's delta", int8(reading(codes=torch.round)), on="IQ1_S")
faulty(
    "scale_for_128_levels",
    says.SHORT_BY_ONE_LEVEL,
    int8().quantizing(stored_scale=lambda d: d * 127 / 128),
    on="IQ2_XXS bfloat16",
)

faulty = shelf.of_kind("packing")
faulty("fifth_minimum", r", (12[89]|1[3-5]\d)\] counts as", q8_k(reading(low=ix.repeated(1, 4))), on="Q5_K float32")

faulty = shelf.of_kind("tails")
faulty("odd_block_dropped", "leaves the last 32 of K out", int8(weights=s.without_tail(64)), on="Q4_1")
faulty("odd_super_block_dropped", "leaves the last 256 of K out", q8_k(weights=s.without_tail(512)), on="IQ2_XXS")
faulty("last_row_unwritten", says.UNWRITTEN, Product().then(w.unwritten_tail(1, 2)), on="Q2_K", where="k % 512 == 0")
faulty("split_k_remainder", "leaves the last 96 of K out", int8(dot=sums.remainder_dropped), on="Q5_0 float16")
faulty(
    "one_term_twice", r", 256\] counts as|gets term (128|256) of K", q8_k(dot=sums.one_term_twice), on="Q2_K bfloat16"
)
faulty("last_row_repeats", says.LAST_COLUMN, int8().then(ix.repeated(-1, -1)), on="TQ2_0 float32")
faulty(
    "tail_overlaps",
    "counts the last 128 of K twice",
    int8(activations=lambda x: second_pass_on_the_tail(INT8(x))),
    on="MXFP4",
)

faulty = shelf.of_kind("index")
faulty("activations_past_8192", "only K from 8192 on", int8().given(x=ix.wrapped(1, 8192)), on="Q5_0")
faulty("activation_2048", r", 2048\] counts as", int8().given(x=ix.repeated(1, 2048)), on="Q5_1")
faulty("rows_stop_at_255", "only the last 4 columns", int8().given(blocks=ix.clamped(0, 255)), on="IQ4_NL")
faulty(
    "32_bit_index",
    says.INDEX_32,
    w.wrapping(Product(), "blocks", 7168, 1),
    on="Q8_0",
    profile="full",
    where="k == 7168",
)

shelf.faulty("inner_stride", "strides", says.INNER_STRIDE, Product().given(x=w.as_if_unit_stride))

faulty = shelf.of_kind("memory")
faulty("reads_past_x", says.STALE, w.masking_by_product(Product(), "x", 256), on="Q8_0")
faulty("weights_of_the_last_call", says.EARLIER_CALL, int8().remembering("blocks"), on="Q8_0")

shelf.record(
    undiagnosed="""activation_of_128 infinity_becomes_zero zero_block zero_sub_scale_skips_its_minimum
        faint_blocks_skipped activations_round_down activation_scale_flushed table_entry codebook_entry
        greatest_sub_scale int16_sums levels_of_int7 rows_stop_at_255 amax_without_abs
        epsilon_in_the_activation_scale delta_dropped last_row_repeats activations_past_8192
        weights_of_the_last_call""",
    misdiagnosed="zero_sub_scale_skips_its_minimum codebook_entry",
)
