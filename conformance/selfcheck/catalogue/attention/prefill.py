"""MLA prefill: its legal kernels, and the faults of its arithmetic."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF, HOPPER
from conformance.selfcheck.catalogue.kit import BF16, Numerics, Shelf, s, says, sums, w
from conformance.selfcheck.kernels.attention import Attention

OPTIONAL = ["q_scale", "k_scale", "v_scale", "cu_seqlens_k", "return_lse"]
FP8_P: dict[str, Any] = {"numerics": Numerics(probabilities="e4m3fn"), "dtype": ["float8_e4m3fn"]}
BF16_P: dict[str, Any] = {"numerics": Numerics(probabilities="bfloat16"), "dtype": ["bfloat16"]}
FP8 = Attention(probabilities=s.to_e4m3).declaring(**FP8_P)
FP8_HOPPER = FP8.declaring(numerics=replace(HOPPER, probabilities="e4m3fn"), dtype=["float8_e4m3fn"])
FLASH = Attention(tile=64, probabilities=s.to_bf16).declaring(**BF16_P)
WIDE = Attention().declaring(dtype=["float16"])
FP16 = Attention(probabilities=s.to_f16).declaring(numerics=Numerics(probabilities="float16"), dtype=["float16"])
# A wrapper that takes bfloat16, casts it to FP8 and has no options.
CAST = FP8.but(operands=s.to_e4m3).declaring(
    numerics=Numerics(operands="e4m3fn", probabilities="e4m3fn", intermediates="bfloat16"),
    dtype=["bfloat16"],
    out_dtype=["bfloat16"],
    without=OPTIONAL,
)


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
    return FP8.then(lambda lse: lse + shift, 1)(**arguments)


shelf = Shelf("mla_prefill")
shelf.legal("plain", Attention(tile=1 << 20))
shelf.legal(
    "base_2",
    Attention(tile=32, exp=lambda x: torch.exp2(x * math.log2(math.e)), qk=sums.backwards),
    dtype=["float16", "float8_e4m3fnuz"],
)
shelf.legal("bfloat16_probabilities", FLASH)
shelf.legal("float16_probabilities", FP16.but(denominator="rounded"))
shelf.legal("clamped_exponential", Attention(exp=lambda x: x.clamp_min(-87).exp()), on="float8_e4m3fn")
shelf.legal("rough_exponential", FLASH.but(exp=lambda x: x.exp() * (1 - 1e-4 * x.clamp_min(-99).cos()), tile=1 << 20))
shelf.legal("lazy_maximum", FLASH.but(peak=lazily))
shelf.legal("fp8_probabilities", FP8)
shelf.legal("fp8_probabilities_times_256", FP8.but(tile=64, probabilities=s.through_fp8("e4m3fn", 256)))
shelf.legal(
    "fnuz_probabilities",
    Attention(probabilities=s.through_fp8("e4m3fnuz"), denominator="rounded"),
    on="float8_e4m3fnuz",
    numerics=Numerics(probabilities="e4m3fnuz"),
)
shelf.legal(
    "normalized_first",
    Attention(probabilities=s.to_e4m3, denominator="first"),
    on="float8_e4m3fn",
    numerics=Numerics(probabilities="e4m3fn", normalized_probabilities=True),
)
shelf.legal("bfloat16_normalized_first", Attention(probabilities=s.to_bf16, denominator="first"), **BF16_P)
shelf.legal("chunks_merged", CAST.but(chunk=128, partial=s.to_bf16))
shelf.legal("scaled_q_in_bfloat16", FLASH.but(scaled_q=s.to_bf16), numerics=replace(BFLOAT, probabilities="bfloat16"))
shelf.legal("truncating_accumulator", FP8_HOPPER.but(qk=sums.truncating(14, 128), pv=sums.truncating(14, 128)))
shelf.legal(
    "tensor_core",
    FP8_HOPPER.but(qk=sums.tensor_core(14, 128), pv=sums.tensor_core(14, 128)),
    where="s <= 300 and heads <= 2",
)

faulty = shelf.of_kind("saturation")
faulty("logits_capped", "clamps the logits at ±50$|or saturates", FLASH.but(logits=s.saturated(50)))
faulty("running_output_in_fp8_range", "clamps the accumulator at ±57344$", FP8.but(kept=s.saturated(57344)))
faulty("operands_clamped_at_16", "saturates at -?16$", CAST.but(operands=lambda x: CAST.operands(x.clamp(-16, 16))))
faulty(
    "lse_never_negative", "saturates at -100$", WIDE.but(lse=lambda peak, total: (peak + total.log()).clamp_min(-100))
)

faulty = shelf.of_kind("zero")
faulty("empty_chunk_is_nan", "only where a chunk is wholly masked", Attention(chunk=128, shift=s.same))
faulty("stops_at_empty_sequence", "only the last 67 tokens", FLASH.given(cu_seqlens=stops_at_empty_sequence))

faulty = shelf.of_kind("rounding")
faulty(
    "probabilities_truncated",
    "truncates the probabilities",
    FP8.but(probabilities=s.through_fp8("e4m3fn", rounding=torch.trunc)),
)
faulty(
    "probabilities_flushed",
    "flushes subnormal probabilities",
    FP8.but(probabilities=lambda p: s.flush(2.0**-6)(s.to_e4m3(p))),
)
faulty("truncates", says.TRUNCATES, FP8.but(store=s.cast_truncating))

faulty = shelf.of_kind("fnuz")
faulty("values_clamped_at_240", "clamps v at 240,", FP8.given(v=lambda v: v.float().clamp(-240, 240).to(v.dtype)))
faulty("fnuz_read_as_fn", "^output is 2×", Attention().given(v=as_fn))

faulty = shelf.of_kind("narrow")
faulty(
    "lse_in_bfloat16",
    "rounds lse to bfloat16",
    FLASH.then(s.to_bf16, output=1),
    legal_under=replace(BFLOAT, probabilities="bfloat16"),
)
faulty(
    "probabilities_in_e5m2",
    "rounds the probabilities to e5m2",
    FP8.but(probabilities=s.through_fp8("e5m2")),
    legal_under=Numerics(probabilities="e5m2"),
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
    FP8.but(tile=1 << 20, pv=sums.truncating(14)),
    legal_under=Numerics(probabilities="e4m3fn", accumulator_bits=14),
)
faulty("total_in_bfloat16", "sums the denominator in bfloat16", FLASH.but(tile=16, total=s.to_bf16))
faulty("float16_accumulator", says.HALF_ACCUMULATOR, WIDE.but(kept=s.to_f16), numerics=HALF)
faulty("partial_outputs_in_fp8", "rounds partial outputs to FP8", FP8.but(chunk=128, partial=s.to_e4m3))
faulty(
    "v_scale_in_bfloat16",
    "rounds v_scale to bfloat16",
    FP8.given(v_scale=s.scalar_in_bfloat16),
    legal_under=replace(BFLOAT, probabilities="e4m3fn"),
)
faulty(
    "logits_in_float16",
    "rounds the logits to float16|overflows or saturates",
    FLASH.but(qk=lambda a, b: sums.plain(a, b).half().float()),
    legal_under=Numerics(intermediates="float16", probabilities="bfloat16"),
)
faulty(
    "exponential_cut_at_minus_10",
    "flushes small probabilities",
    WIDE.but(exp=lambda x: torch.where(x < -10, 0.0, x.exp())),
)
faulty(
    "lse_of_rounded_weights",
    "rounds the denominator to bfloat16",
    Attention(lse=lambda peak, total: peak + total.to(BF16).float().log()),
    on="float8_e4m3fnuz",
    legal_under=replace(BFLOAT, probabilities="bfloat16"),
)
faulty(
    "weights_floored",
    "floors the probabilities",
    FP8.but(probabilities=lambda p: FP8.probabilities(p).maximum((p > 0) * 2.0**-9)),
)
faulty(
    "faint_tiles_skipped",
    "skips tiles of small probabilities",
    FLASH.but(probabilities=lambda p: s.to_bf16(skips_faint_tiles(p))),
)
faulty("v_scale_folded_into_fp8", "applies v_scale before rounding v", FP8.rewired(v_scale_folded))
faulty("scaled_q_in_fp8", "rounds the scaled q to FP8", CAST.but(scaled_q=s.to_e4m3))
faulty(
    "total_not_rescaled_in_float16",
    "sums the denominator in float16",
    WIDE.but(tile=16, total=s.to_f16, rescale=s.to_bf16),
)

faulty = shelf.of_kind("factor")
faulty("v_scale_dropped", "ignores v_scale", FP8.given(v_scale=lambda _: 1.0))
faulty("k_scale_for_v", "uses k_scale for v_scale", FP8_HOPPER.rewired(lambda a: {"v_scale": a["k_scale"]}))
faulty("q_scale_dropped", "ignores q_scale", Attention().given(q_scale=lambda _: 1.0), on="float8_e4m3fnuz")
faulty("default_softmax_scale", "ignores softmax_scale", CAST.given(softmax_scale=lambda _: 192**-0.5))
faulty(
    "softmax_scale_in_bfloat16",
    "rounds softmax_scale to bfloat16",
    WIDE.given(softmax_scale=s.scalar_in_bfloat16),
    legal_under=BFLOAT,
)
faulty("softmax_scale_2_percent", r"softmax_scale is 1\.02×", FP8.given(softmax_scale=lambda x: x * 1.02))
faulty("log2_e_of_three_digits", r"softmax_scale is 0\.998\d*×", FP16.but(exp=lambda x: torch.exp2(x * 1.44)))
faulty(
    "lse_offset",
    r"lse is 0\.01 too high",
    WIDE.then(lambda lse: lse + 0.01, output=1),
    numerics=Numerics(probabilities="bfloat16"),
)
faulty(
    "epsilon_in_denominator",
    "adds an epsilon to the denominator",
    CAST.but(tile=1 << 20, total=lambda total: total + 0.01),
)
faulty("v_scale_in_lse", "applies v_scale to lse", lse_with_v_scale, **FP8_P)
faulty(
    "scale_of_576",
    r"softmax scale of 1/sqrt\(576\)",
    CAST.unless(w.shape_is("q", 1, lambda heads: heads > 64), CAST.given(softmax_scale=lambda x: x / math.sqrt(3))),
)
faulty("q_scale_twice", "uses q_scale for k_scale", FP8.rewired(lambda a: {"k_scale": a["q_scale"]}))

shelf.record(
    undiagnosed="""running_output_in_fp8_range empty_chunk_is_nan probabilities_truncated probabilities_flushed
        probabilities_in_e5m2 undeclared_accumulator total_in_bfloat16 partial_outputs_in_fp8
        exponential_cut_at_minus_10 weights_floored faint_tiles_skipped v_scale_folded_into_fp8 scaled_q_in_fp8
        total_not_rescaled_in_float16 softmax_scale_2_percent log2_e_of_three_digits lse_offset epsilon_in_denominator
        v_scale_in_lse scale_of_576""",
    misdiagnosed="running_output_in_fp8_range truncates exponential_cut_at_minus_10",
)
