"""Faults of launches and fast paths: a grid that is capped, a tile that is exactly full, a shortcut for one value."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.attention import BF16_P, FLASH, FP8, FP8_P
from conformance.selfcheck.catalogue.awq import BFLOAT, HALF, NARROW, both
from conformance.selfcheck.catalogue.gguf import INT8, Q8_1, Q8_K, bytes_changed, int8, reading
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.awq import Layer, Moe
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Decoder, Int8Blocks, Product
from conformance.selfcheck.kernels.mx import MxDequant, MxQdq, MxQuant, e8m0, floor_log2, shared_exponent
from conformance.selfcheck.kernels.steps import F16, Grid, put
from conformance.selfcheck.shelf import Shelf


def first_elements(count: int) -> s.Step:
    """A reduction with a capped grid and no loop."""
    return lambda x: put(x.abs().flatten(), slice(count, None), 0).view(x.shape)


def even_without_sticky_bits(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    """Under `ceil`, looks at the ten highest bits of the mantissa alone."""
    return shared_exponent(Grid(10, -126, torch.inf).snap(amax, torch.trunc), grid, rule)


def no_subnormal_amax(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    """Reads the exponent field of a float16 amax, which is 0 for all its subnormals."""
    return shared_exponent(torch.where((amax > 0) & (floor_log2(amax) < -14), 2.0**-15, amax), grid, rule)


def shape_is(name: str, axis: int, test: Callable[[int], bool]) -> Callable[[dict[str, Any]], bool]:
    return lambda arguments: test(arguments[name].shape[axis])


def neighbours_scale(x: Tensor) -> Tensor:
    """Token 64 is dequantized under token 0's first scale."""
    out = INT8(x)
    if len(x) > 64:
        out[64, :32] *= x[0, :32].abs().max() / x[64, :32].abs().max().clamp_min(s.TINY)
    return out


def shared_rope(k: Tensor) -> Tensor:
    """All heads take the last 64 channels of their keys from head 0."""
    return put(k, (..., slice(128, None)), k[:, :1, 128:])


def lse_with_v_scale(**arguments: Any) -> Any:
    shift = torch.tensor(arguments["v_scale"] or 1.0).log()
    return w.then(FP8, lambda lse: lse + shift, 1)(**arguments)


fp8 = Shelf("fp8_quant")
fp8.faulty(
    "amax_of_a_capped_grid", "tails", "out of amax", Fp8Quant(magnitude=first_elements(1 << 16)), granularity=["tensor"]
)
fp8.faulty(
    "bound_ignored_in_blocks",
    "factor",
    "scale_ub",
    w.only_if(lambda a: a["granularity"] == "block", w.given(Fp8Quant(), scale_ub=lambda _: None), Fp8Quant()),
)
fp8.faulty(
    "unit_scale_skips_the_clamp",
    "saturation",
    "saturate",
    w.only_if(lambda a: a["scale"] is not None and (a["scale"] == 1).all(), Fp8Quant(clamp=lambda t, _: t), Fp8Quant()),
    format=["e5m2"],
)
fp8.faulty(
    "padding_counts_as_ones",
    "tails",
    "floor",
    w.only_if(lambda a: (a["pad_rows_to"] or 0) > len(a["x"]), Fp8Quant(amax=lambda x: x.clamp_min(1)), Fp8Quant()),
)
fp8.faulty(
    "one_row_truncates",
    "rounding",
    "truncates",
    w.only_if(shape_is("x", 0, lambda m: m == 1), Fp8Quant(rounding=torch.trunc), Fp8Quant()),
    granularity=["group"],
)

mx = Shelf("mx_quant")
mx.faulty(
    "ceil_of_ten_bits", "scale", "exponent|scale", MxQuant(exponent=even_without_sticky_bits), scale_rule=["ceil"]
)
mx.faulty("subnormal_amax", "scale", "exponent|scale", MxQuant(exponent=no_subnormal_amax), dtype=["float16"])
mx.faulty(
    "long_rows_wrap",
    "index",
    "column",
    w.given(MxQuant(), x=lambda x: x[:, torch.arange(x.shape[1]) % 4096]),
    format=["mxfp6_e3m2"],
)

dequant = Shelf("mx_dequant")
dequant.faulty(
    "exponents_added",
    "codes",
    "scale|code",
    MxDequant(multiply=lambda v, scale: torch.where((v == 0) & (scale > 2.0**100), scale * 2.0**-127, v * scale)),
)
dequant.faulty(
    "unit_scale_reuses_the_last",
    "codes",
    "scale",
    MxDequant(scale=lambda code: e8m0(torch.where(code == 127, code.roll(1, 1), code))),
    format=["mxfp6_e2m3"],
)

qdq = Shelf("mx_qdq")
qdq.faulty(
    "top_rounds_to_480",
    "saturation",
    "saturate",
    MxQdq(MxQuant(clamp=lambda t, _: t.clamp(-480, 480))),
    format=["mxfp8_e4m3"],
    scale_rule=["even"],
)
qdq.faulty(
    "negative_blocks_unscaled",
    "scale",
    "abs|scale",
    MxQdq(MxQuant(magnitude=lambda x: torch.where((x < 0).all(-1, keepdim=True), x.abs().amin(-1, True), x.abs()))),
)

decode = Shelf("gguf_dequant")
decode.faulty("subnormal_minimum", "rounding", "subnormal", reading(dmin=s.flush(2.0**-14)), qtype=["Q2_K"])
decode.faulty(
    "zero_scale_skips_the_block",
    "zero",
    "scale|zero",
    Decoder(fields=lambda f: replace(f, dmin=f.dmin * (f.d != 0))),
    qtype=["Q4_1"],
)
decode.faulty(
    "last_delta_positive", "codes", "mod 256|column", bytes_changed(slice(49, 50), lambda b: b & 127), qtype=["IQ1_S"]
)

matvec = Shelf("gguf_matvec")
matvec.faulty(
    "zero_sub_scale_skips_its_minimum",
    "zero",
    "the weight W",
    Product(Decoder(fields=lambda f: replace(f, low=f.low * (f.sub != 0))), Int8Blocks(256)),
    numerics=Q8_K,
    qtype=["Q4_K"],
)
matvec.faulty(
    "faint_blocks_skipped",
    "zero",
    "zero|flush",
    int8(activations=Int8Blocks(stored_scale=s.flush(1e-5))),
    numerics=Q8_1,
    qtype=["Q8_0"],
)
matvec.faulty(
    "activations_past_8192",
    "index",
    "of K|the weight W",
    w.given(int8(), x=lambda x: x[:, torch.arange(x.shape[1]) % 8192]),
    numerics=Q8_1,
    qtype=["Q5_0"],
)

matmul = Shelf("gguf_matmul")
matmul.faulty("scale_of_token_64", "tails", "row 64", int8(activations=neighbours_scale), numerics=Q8_1, qtype=["Q5_1"])
matmul.faulty(
    "full_last_tile_dropped",
    "tails",
    "rows",
    w.only_if(shape_is("x", 0, lambda m: m % 64 == 0), w.then(int8(), lambda y: put(y, slice(-64, None), 0)), int8()),
    numerics=Q8_1,
    qtype=["Q3_K"],
)
matmul.faulty(
    "two_to_eight_tokens",
    "narrow",
    "accumulator|intermediates",
    w.only_if(shape_is("x", 0, lambda m: 2 <= m <= 8), Product(dot=sums.running(32, s.through(F16))), Product()),
    qtype=["IQ4_NL"],
)

moe = Shelf("awq_moe")
moe.faulty(
    "full_tile_of_tokens_dropped",
    "tails",
    "last 16 rows",
    replace(NARROW, served=lambda pairs: pairs[:-16] if len(pairs) % 16 == 0 else pairs),
    **HALF,
)
moe.faulty(
    "lone_token_dropped",
    "zero",
    "expert",
    w.only_if(shape_is("x", 0, lambda m: m > 16), replace(NARROW, served=lambda p: p[: len(p) * (len(p) > 1)]), NARROW),
    **BFLOAT,
)
moe.faulty(
    "weights_clamped_to_one", "factor", "weights", w.given(NARROW, topk_weights=lambda p: p.clamp_max(1)), **HALF
)
moe.faulty("scales_without_sign", "codes", "sign", both(Layer(scales=torch.abs), stage="own"), **HALF)
moe.faulty(
    "second_layer_first_group",
    "packing",
    "group",
    Moe(second=Layer(group=lambda row, size: row // size % 4), stage="own"),
    **BFLOAT,
)

mla = Shelf("mla_prefill")
mla.faulty("rope_of_head_0", "packing", "head", w.given(FLASH, k=shared_rope), **BF16_P)
mla.faulty("v_scale_in_lse", "factor", "lse", lse_with_v_scale, **FP8_P)
mla.faulty(
    "lone_key_of_last_tile",
    "tails",
    "last",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) & ~((k == len(k) - 1) & (k % 128 == 0) & (k > 0))),
    **FP8_P,
)
mla.faulty(
    "sequences_past_16",
    "index",
    "sequence|last \\d+ tokens",
    w.given(FLASH, cu_seqlens=lambda starts: starts[:17], cu_seqlens_k=lambda starts: starts[:17]),
    **BF16_P,
)
