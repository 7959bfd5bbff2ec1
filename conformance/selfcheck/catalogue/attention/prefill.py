"""MLA prefill: its legal kernels, and the faults of its arithmetic."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT, HALF
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.steps import BF16, F16
from conformance.selfcheck.shelf import Shelf

E4M3 = s.through_fp8("e4m3fn")
FP8 = Attention(probabilities=E4M3)
FLASH = Attention(tile=64, probabilities=s.through(BF16))
OPTIONAL = ["q_scale", "k_scale", "v_scale", "cu_seqlens_k", "return_lse"]
FP8_P: dict[str, Any] = {"numerics": Numerics(probabilities="e4m3fn"), "dtype": ["float8_e4m3fn"]}
BF16_P: dict[str, Any] = {"numerics": Numerics(probabilities="bfloat16"), "dtype": ["bfloat16"]}
HOPPER_P: dict[str, Any] = {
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


def stops_at_empty_sequence(starts: Tensor) -> Tensor:
    empty = (starts.diff() == 0).nonzero()
    return starts.clamp_max(starts[empty[0, 0]]) if len(empty) else starts


def as_fn(x: Tensor) -> Tensor:
    return x.view(torch.float8_e4m3fn) if x.dtype == torch.float8_e4m3fnuz else x


def skips_faint_tiles(logits: Tensor) -> Tensor:
    """Leaves out a tile of weights that are all under 1/256."""
    return logits * (logits.amax(-1, keepdim=True) > 2.0**-8)


def v_scale_folded(arguments: dict[str, Any]) -> dict[str, Any]:
    v = arguments["v"]
    return {"v": (v.float() * (arguments["v_scale"] or 1.0)).to(v.dtype), "v_scale": None}


def lse_with_v_scale(**arguments: Any) -> Any:
    shift = torch.tensor(arguments["v_scale"] or 1.0).log()
    return w.then(FP8, lambda lse: lse + shift, 1)(**arguments)


shelf = Shelf("mla_prefill")
shelf.legal("plain", Attention(tile=1 << 20))
shelf.legal(
    "base_2",
    Attention(tile=32, exp=lambda x: torch.exp2(x * math.log2(math.e)), qk=sums.backwards),
    dtype=["float16", "float8_e4m3fnuz"],
)
shelf.legal("bfloat16_probabilities", FLASH, **BF16_P)
shelf.legal(
    "float16_probabilities",
    Attention(probabilities=s.through(F16), denominator="rounded"),
    numerics=Numerics(probabilities="float16"),
    dtype=["float16"],
)
shelf.legal("clamped_exponential", Attention(exp=lambda x: x.clamp_min(-87).exp()), on="float8_e4m3fn")
shelf.legal(
    "rough_exponential",
    replace(FLASH, exp=lambda x: x.exp() * (1 - 1e-4 * x.clamp_min(-99).cos()), tile=1 << 20),
    **BF16_P,
)
shelf.legal("lazy_maximum", replace(FLASH, peak=lazily), **BF16_P)
shelf.legal("fp8_probabilities", FP8, **FP8_P)
shelf.legal("fp8_probabilities_times_256", Attention(tile=64, probabilities=s.through_fp8("e4m3fn", 256)), **FP8_P)
shelf.legal(
    "fnuz_probabilities",
    Attention(probabilities=s.through_fp8("e4m3fnuz"), denominator="rounded"),
    on="float8_e4m3fnuz",
    numerics=Numerics(probabilities="e4m3fnuz"),
)
shelf.legal(
    "normalized_first",
    Attention(probabilities=E4M3, denominator="first"),
    on="float8_e4m3fn",
    numerics=Numerics(probabilities="e4m3fn", normalized_probabilities=True),
)
shelf.legal("bfloat16_normalized_first", Attention(probabilities=s.through(BF16), denominator="first"), **BF16_P)
shelf.legal("chunks_merged", replace(CAST, chunk=128, partial=s.through(BF16)), **CASTING)
shelf.legal(
    "scaled_q_in_bfloat16",
    replace(FLASH, scaled_q=s.through(BF16)),
    numerics=Numerics(intermediates="bfloat16", probabilities="bfloat16"),
    dtype=["bfloat16"],
)
shelf.legal(
    "truncating_accumulator", replace(FP8, qk=sums.truncating(14, 128), pv=sums.truncating(14, 128)), **HOPPER_P
)
shelf.legal(
    "tensor_core",
    replace(FP8, qk=sums.tensor_core(14, 128), pv=sums.tensor_core(14, 128)),
    where="s <= 300 and heads <= 2",
    **HOPPER_P,
)

faulty = shelf.of_kind("saturation")
faulty("logits_capped", "clamps the logits at ±50$", replace(FLASH, logits=s.saturated(50)), **BF16_P)
faulty(
    "running_output_in_fp8_range", "clamps the accumulator at ±57344$", replace(FP8, kept=s.saturated(57344)), **FP8_P
)
faulty(
    "operands_clamped_at_16",
    "saturates at -?16$",
    replace(CAST, operands=lambda x: CAST.operands(x.clamp(-16, 16))),
    **CASTING,
)
faulty(
    "lse_never_negative",
    "saturates at -100$",
    Attention(lse=lambda peak, total: (peak + total.log()).clamp_min(-100)),
    dtype=["float16"],
)

faulty = shelf.of_kind("zero")
faulty("empty_chunk_is_nan", "only where a chunk is wholly masked", Attention(chunk=128, shift=s.same))
faulty(
    "stops_at_empty_sequence", "only the last 67 tokens", w.given(FLASH, cu_seqlens=stops_at_empty_sequence), **BF16_P
)

faulty = shelf.of_kind("rounding")
faulty(
    "probabilities_truncated",
    "truncates the probabilities",
    Attention(probabilities=s.through_fp8("e4m3fn", rounding=torch.trunc)),
    **FP8_P,
)
faulty(
    "probabilities_flushed",
    "flushes subnormal probabilities",
    Attention(probabilities=lambda p: s.flush(2.0**-6)(E4M3(p))),
    **FP8_P,
)
faulty("truncates", says.TRUNCATES, replace(FP8, store=s.cast_with(torch.trunc)), **FP8_P)

faulty = shelf.of_kind("fnuz")
faulty(
    "values_clamped_at_240",
    "clamps v at 240,",
    w.given(FP8, v=lambda v: v.float().clamp(-240, 240).to(v.dtype)),
    **FP8_P,
)
faulty("fnuz_read_as_fn", "^output is 2×", w.given(Attention(), v=as_fn))

faulty = shelf.of_kind("narrow")
faulty(
    "lse_in_bfloat16",
    "rounds lse to bfloat16",
    w.then(FLASH, s.through(BF16), output=1),
    legal_under=replace(BFLOAT, probabilities="bfloat16"),
    **BF16_P,
)
faulty(
    "probabilities_in_e5m2",
    "rounds the probabilities to e5m2",
    Attention(probabilities=s.through_fp8("e5m2")),
    legal_under=Numerics(probabilities="e5m2"),
    **FP8_P,
)
faulty(
    "undeclared_fp8_probabilities",
    "rounds the probabilities to e4m3fn",
    FP8,
    legal_under=Numerics(probabilities="e4m3fn"),
    **BF16_P,
)
faulty(
    "undeclared_accumulator",
    says.ACCUMULATOR,
    replace(FP8, tile=1 << 20, pv=sums.truncating(14)),
    legal_under=Numerics(probabilities="e4m3fn", accumulator_bits=14),
    **FP8_P,
)
faulty(
    "total_in_bfloat16", "sums the denominator in bfloat16", replace(FLASH, tile=16, total=s.through(BF16)), **BF16_P
)
faulty("float16_accumulator", says.HALF_ACCUMULATOR, Attention(kept=s.through(F16)), numerics=HALF, dtype=["float16"])
faulty(
    "partial_outputs_in_fp8",
    "rounds partial outputs to FP8",
    replace(FP8, chunk=128, partial=s.through_fp8("e4m3fn")),
    **FP8_P,
)
faulty(
    "v_scale_in_bfloat16",
    "rounds v_scale to bfloat16",
    w.given(FP8, v_scale=s.scalar_in_bfloat16),
    legal_under=replace(BFLOAT, probabilities="e4m3fn"),
    **FP8_P,
)
faulty(
    "logits_in_float16",
    "rounds the logits to float16",
    replace(FLASH, qk=lambda a, b: sums.plain(a, b).half().float()),
    **BF16_P,
)
faulty(
    "exponential_cut_at_minus_10",
    "flushes small probabilities",
    Attention(exp=lambda x: torch.where(x < -10, 0.0, x.exp())),
    dtype=["float16"],
)
faulty(
    "lse_of_rounded_weights",
    "rounds the denominator to bfloat16",
    Attention(lse=lambda peak, total: peak + total.to(BF16).float().log()),
    on="float8_e4m3fnuz",
    legal_under=BFLOAT,
)
faulty(
    "weights_floored",
    "floors the probabilities",
    replace(FP8, probabilities=lambda p: FP8.probabilities(p).maximum((p > 0) * 2.0**-9)),
    **FP8_P,
)
faulty(
    "faint_tiles_skipped",
    "skips tiles of small probabilities",
    Attention(tile=64, probabilities=lambda p: s.through(BF16)(skips_faint_tiles(p))),
    **BF16_P,
)
faulty("v_scale_folded_into_fp8", "applies v_scale before rounding v", w.rewired(FP8, v_scale_folded), **FP8_P)
faulty("scaled_q_in_fp8", "rounds the scaled q to FP8", replace(CAST, scaled_q=s.through_fp8("e4m3fn")), **CASTING)
faulty(
    "total_not_rescaled_in_float16",
    "sums the denominator in float16",
    Attention(tile=16, total=s.through(F16), rescale=s.through(BF16)),
    dtype=["float16"],
)

faulty = shelf.of_kind("factor")
faulty("v_scale_dropped", "ignores v_scale", w.given(FP8, v_scale=lambda _: 1.0), **FP8_P)
faulty("k_scale_for_v", "uses k_scale for v_scale", w.rewired(FP8, lambda a: {"v_scale": a["k_scale"]}), **HOPPER_P)
faulty("q_scale_dropped", "ignores q_scale", w.given(Attention(), q_scale=lambda _: 1.0), on="float8_e4m3fnuz")
faulty("default_softmax_scale", "ignores softmax_scale", w.given(CAST, softmax_scale=lambda _: 192**-0.5), **CASTING)
faulty(
    "softmax_scale_in_bfloat16",
    "rounds softmax_scale to bfloat16",
    w.given(Attention(), softmax_scale=s.scalar_in_bfloat16),
    legal_under=BFLOAT,
    dtype=["float16"],
)
faulty("softmax_scale_2_percent", r"softmax_scale is 1\.02×", w.given(FP8, softmax_scale=lambda x: x * 1.02), **FP8_P)
faulty(
    "log2_e_of_three_digits",
    r"softmax_scale is 0\.998\d*×",
    Attention(exp=lambda x: torch.exp2(x * 1.44), probabilities=s.through(F16)),
    numerics=Numerics(probabilities="float16"),
    dtype=["float16"],
)
faulty(
    "lse_offset",
    r"lse is 0\.01 too high",
    w.then(Attention(), lambda lse: lse + 0.01, output=1),
    numerics=Numerics(probabilities="bfloat16"),
    dtype=["float16"],
)
faulty(
    "epsilon_in_denominator",
    "adds an epsilon to the denominator",
    replace(CAST, tile=1 << 20, total=lambda total: total + 0.01),
    **CASTING,
)
faulty("v_scale_in_lse", "applies v_scale to lse", lse_with_v_scale, **FP8_P)
faulty(
    "scale_of_576",
    r"softmax scale of 1/sqrt\(576\)",
    w.only_if(
        w.shape_is("q", 1, lambda heads: heads > 64), w.given(CAST, softmax_scale=lambda x: x / math.sqrt(3)), CAST
    ),
    **CASTING,
)
faulty("q_scale_twice", "uses q_scale for k_scale", w.rewired(FP8, lambda a: {"k_scale": a["q_scale"]}), **FP8_P)

shelf.record(
    undiagnosed="""logits_capped running_output_in_fp8_range empty_chunk_is_nan probabilities_truncated
        probabilities_flushed total_in_bfloat16 partial_outputs_in_fp8 v_scale_in_bfloat16 logits_in_float16
        exponential_cut_at_minus_10 lse_of_rounded_weights weights_floored faint_tiles_skipped
        v_scale_folded_into_fp8 scaled_q_in_fp8 total_not_rescaled_in_float16 softmax_scale_in_bfloat16
        softmax_scale_2_percent log2_e_of_three_digits lse_offset epsilon_in_denominator v_scale_in_lse scale_of_576""",
    misdiagnosed="""running_output_in_fp8_range probabilities_truncated probabilities_flushed truncates
        undeclared_accumulator total_in_bfloat16 partial_outputs_in_fp8 v_scale_in_bfloat16
        exponential_cut_at_minus_10 lse_of_rounded_weights faint_tiles_skipped v_scale_folded_into_fp8
        scaled_q_in_fp8 total_not_rescaled_in_float16 softmax_scale_in_bfloat16 softmax_scale_2_percent
        log2_e_of_three_digits""",
)
