"""MLA prefill."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.steps import BF16, F16, put
from conformance.selfcheck.shelf import Run, Shelf

E4M3 = s.through_fp8("e4m3fn")
FP8 = Attention(probabilities=E4M3)
FLASH = Attention(tile=64, probabilities=s.through(BF16))
OPTIONAL = ["q_scale", "k_scale", "v_scale", "cu_seqlens_k", "return_lse"]

FP8_P: dict[str, Any] = {"numerics": Numerics(probabilities="e4m3fn"), "dtype": ["float8_e4m3fn"]}
BF16_P: dict[str, Any] = {"numerics": Numerics(probabilities="bfloat16"), "dtype": ["bfloat16"]}
HOPPER: dict[str, Any] = {
    "numerics": Numerics(probabilities="e4m3fn", accumulator_bits=14, promote_every=128),
    "dtype": ["float8_e4m3fn"],
}
# A wrapper that takes bfloat16, casts it to FP8 and has no options.
CASTING: dict[str, Any] = {
    "numerics": Numerics(operands="e4m3fn", probabilities="e4m3fn", intermediates="bfloat16"),
    "dtype": ["bfloat16"],
    "out_dtype": ["bfloat16"],
    "without": OPTIONAL,
}
CAST = replace(FP8, operands=E4M3)


def lazily(before: Tensor, now: Tensor) -> Tensor:
    """Keeps the old maximum until it is out by a factor of 256."""
    return torch.where(now > before + math.log(256), now, before)


def in_groups_of_8_heads(kernel: Run) -> Run:
    return w.then(kernel, w.unwritten_tail(1, 8))


def as_fn(x: Tensor) -> Tensor:
    return x.view(torch.float8_e4m3fn) if x.dtype == torch.float8_e4m3fnuz else x


def stops_at_empty_sequence(starts: Tensor) -> Tensor:
    empty = (starts.diff() == 0).nonzero()
    return starts.clamp_max(starts[empty[0, 0]]) if len(empty) else starts


def reads_a_whole_tile_of_v(**arguments: Any) -> Any:
    v = arguments["v"]
    excess = w.beyond(v, min(-len(v) % 16, 1) * v.shape[2])
    return w.then(FLASH, lambda out: out + (0 * excess).sum())(**arguments)


mla = Shelf("mla_prefill")
mla.legal("plain", Attention(tile=1 << 20))
mla.legal(
    "base_2",
    Attention(tile=32, exp=lambda x: torch.exp2(x * math.log2(math.e)), qk=sums.backwards),
    dtype=["float16", "float8_e4m3fnuz"],
)
mla.legal("bfloat16_probabilities", FLASH, **BF16_P)
mla.legal(
    "float16_probabilities",
    Attention(probabilities=s.through(F16), denominator="rounded"),
    numerics=Numerics(probabilities="float16"),
    dtype=["float16"],
)
mla.legal("clamped_exponential", Attention(exp=lambda x: x.clamp_min(-87).exp()), dtype=["float8_e4m3fn"])
mla.legal(
    "rough_exponential",
    replace(FLASH, exp=lambda x: x.exp() * (1 - 1e-4 * x.clamp_min(-99).cos()), tile=1 << 20),
    **BF16_P,
)
mla.legal("lazy_maximum", replace(FLASH, peak=lazily), **BF16_P)
mla.legal("fp8_probabilities", FP8, **FP8_P)
mla.legal("fp8_probabilities_times_256", Attention(tile=64, probabilities=s.through_fp8("e4m3fn", 256)), **FP8_P)
mla.legal(
    "fnuz_probabilities",
    Attention(probabilities=s.through_fp8("e4m3fnuz"), denominator="rounded"),
    numerics=Numerics(probabilities="e4m3fnuz"),
    dtype=["float8_e4m3fnuz"],
)
mla.legal(
    "normalized_first",
    Attention(probabilities=E4M3, denominator="first"),
    numerics=Numerics(probabilities="e4m3fn", normalized_probabilities=True),
    dtype=["float8_e4m3fn"],
)
mla.legal("bfloat16_normalized_first", Attention(probabilities=s.through(BF16), denominator="first"), **BF16_P)
mla.legal("chunks_merged", replace(CAST, chunk=128, partial=s.through(BF16)), **CASTING)
mla.legal(
    "scaled_q_in_bfloat16",
    replace(FLASH, scaled_q=s.through(BF16)),
    numerics=Numerics(intermediates="bfloat16", probabilities="bfloat16"),
    dtype=["bfloat16"],
)
mla.legal("truncating_accumulator", replace(FP8, qk=sums.truncating(14, 128), pv=sums.truncating(14, 128)), **HOPPER)
mla.legal(
    "tensor_core",
    replace(FP8, qk=sums.tensor_core(14, 128), pv=sums.tensor_core(14, 128)),
    where="s <= 300 and heads <= 2",
    **HOPPER,
)

mla.faulty(
    "sees_next_key",
    "mask",
    "sees the next key|only token",
    replace(CAST, visible=lambda q, k, more: k <= q + more + 1),
    **CASTING,
)
mla.faulty(
    "misses_own_key",
    "mask",
    "own key|one key too few",
    replace(FP8, visible=lambda q, k, more: (k < q + more) | (k == 0)),
    **FP8_P,
)
mla.faulty(
    "leak_at_tile_edge",
    "mask",
    "only token 127|mod 128",
    replace(FP8, visible=lambda q, k, more: k <= q + more + ((q + more) % 128 == 127)),
    **HOPPER,
)
mla.faulty(
    "drops_key_256",
    "mask",
    "last 264 tokens|token 256",
    replace(CAST, visible=lambda q, k, more: (k <= q + more) & (k != 256)),
    **CASTING,
)
mla.faulty("top_left", "mask", "top left", Attention(visible=lambda q, k, more: k <= q))
mla.faulty(
    "window_of_1024",
    "mask",
    "last \\d+ tokens",
    replace(FP8, visible=lambda q, k, more: (k <= q + more) & (k > q + more - 1024)),
    **FP8_P,
)
mla.faulty(
    "leak_between_sequences",
    "mask",
    "sequence|last \\d+ tokens",
    replace(CAST, keys=lambda start, stop: slice(start - start % 2, stop)),
    **CASTING,
)
mla.faulty("finite_mask", "mask", "mask|future", replace(FLASH, masked=lambda x, visible: x - 1e4 * ~visible), **BF16_P)
mla.faulty(
    "finite_fill", "mask", "mask|future", replace(FLASH, masked=lambda x, visible: x.where(visible, -1e4)), **BF16_P
)
mla.faulty("no_maximum", "mask", "NaN or Inf|maximum", Attention(shift=torch.zeros_like), dtype=["float16"])
mla.faulty(
    "maximum_starts_at_zero", "mask", "zero where|maximum", replace(FP8, shift=lambda peak: peak.clamp_min(0)), **FP8_P
)
mla.faulty(
    "small_rescale_skipped",
    "mask",
    "last \\d+ tokens",
    replace(FLASH, rescale=lambda f: torch.where(f > 0.97, 1.0, f)),
    **BF16_P,
)
mla.faulty(
    "merge_in_base_2",
    "mask",
    "last \\d+ tokens",
    replace(CAST, chunk=256, shares=lambda lse: (lse * math.log(2)).softmax(0)),
    **CASTING,
)
mla.faulty("empty_chunk_is_nan", "zero", "NaN or Inf", Attention(chunk=128, shift=s.same))
mla.faulty(
    "stops_at_empty_sequence",
    "zero",
    "zero where|last \\d+ tokens|sequence",
    w.given(FLASH, cu_seqlens=stops_at_empty_sequence),
    **BF16_P,
)
mla.faulty(
    "lse_in_base_2",
    "mask",
    r"base 2|1\.44\d*×",
    replace(FP8, lse=lambda peak, total: (peak + total.log()) / math.log(2)),
    **FP8_P,
)
mla.faulty("lse_in_bfloat16", "narrow", "lse.*bfloat16|16-bit", w.then(FLASH, s.through(BF16), output=1), **BF16_P)
mla.faulty("v_scale_dropped", "factor", "v_scale", w.given(FP8, v_scale=lambda _: 1.0), **FP8_P)
mla.faulty("k_scale_for_v", "factor", "v_scale", w.rewired(FP8, lambda a: {"v_scale": a["k_scale"]}), **HOPPER)
mla.faulty(
    "q_scale_dropped", "factor", "q_scale", w.given(Attention(), q_scale=lambda _: 1.0), dtype=["float8_e4m3fnuz"]
)
mla.faulty(
    "default_softmax_scale", "factor", "softmax_scale", w.given(CAST, softmax_scale=lambda _: 192**-0.5), **CASTING
)
mla.faulty(
    "softmax_scale_in_bfloat16",
    "factor",
    "softmax_scale|16-bit",
    w.given(Attention(), softmax_scale=lambda x: torch.tensor(x).to(BF16).item()),
    dtype=["float16"],
)
mla.faulty(
    "softmax_scale_2_percent", "factor", "softmax_scale", w.given(FP8, softmax_scale=lambda x: x * 1.02), **FP8_P
)
mla.faulty(
    "last_rope_dimension", "tails", "last 1 of the channels", w.given(CAST, q=lambda q: put(q, (..., -1), 0)), **CASTING
)
mla.faulty("logits_capped", "saturation", "cap|clamp", replace(FLASH, logits=lambda x: x.clamp(-50, 50)), **BF16_P)
mla.faulty(
    "values_clamped_at_240", "fnuz", "240", w.given(FP8, v=lambda v: v.float().clamp(-240, 240).to(v.dtype)), **FP8_P
)
mla.faulty("fnuz_read_as_fn", "fnuz", "2×|NaN or Inf", w.given(Attention(), v=as_fn))
mla.faulty(
    "probabilities_truncated",
    "rounding",
    r"0\.9\d*×|truncat",
    Attention(probabilities=s.through_fp8("e4m3fn", rounding=torch.trunc)),
    **FP8_P,
)
mla.faulty(
    "probabilities_flushed",
    "rounding",
    says.SUBNORMALS,
    Attention(probabilities=lambda p: s.flush(2.0**-6)(E4M3(p))),
    **FP8_P,
)
mla.faulty(
    "probabilities_in_e5m2", "narrow", "narrower probabilities", Attention(probabilities=s.through_fp8("e5m2")), **FP8_P
)
mla.faulty("undeclared_fp8_probabilities", "narrow", "narrower probabilities", FP8, **BF16_P)
mla.faulty(
    "undeclared_accumulator",
    "narrow",
    "narrow accumulator",
    replace(FP8, tile=1 << 20, pv=sums.truncating(14)),
    **FP8_P,
)
mla.faulty(
    "total_in_bfloat16", "narrow", "16-bit|last \\d+ tokens", replace(FLASH, tile=16, total=s.through(BF16)), **BF16_P
)
mla.faulty(
    "float16_accumulator",
    "narrow",
    "NaN or Inf|overflow",
    Attention(kept=s.through(F16)),
    numerics=Numerics(intermediates="float16"),
    dtype=["float16"],
)
mla.faulty("truncates", "rounding", says.TRUNCATES, replace(FP8, store=s.cast_with(torch.trunc)), **FP8_P)
mla.faulty("heads_in_groups_of_8", "tails", says.UNWRITTEN, in_groups_of_8_heads(CAST), **CASTING)
mla.faulty("late_head", "index", "head", w.given(FLASH, v=lambda v: v[:, torch.arange(v.shape[1]) % 64]), **BF16_P)
mla.faulty("v_stride", "strides", says.LAYOUT, w.given(FLASH, v=w.as_if_contiguous), **BF16_P)
mla.faulty("reads_past_v", "memory", says.STALE, reads_a_whole_tile_of_v, **BF16_P)
