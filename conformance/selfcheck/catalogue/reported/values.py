"""Reported bugs that take certain values in the tensors."""

from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch.gguf_blocks import LAYOUTS
from conformance.selfcheck.catalogue.declared import BFLOAT, HALF
from conformance.selfcheck.catalogue.kit import Shelf, put, s, says, w
from conformance.selfcheck.catalogue.reported.base import SIXTEEN_BITS, crashing, right
from conformance.selfcheck.kernels.gguf import Q8_K
from conformance.selfcheck.kernels.mx import MxDequant, MxQuant, element_values, floor_log2, pack_nibbles

_MOST_SUMS = 1 << 22
_ROWS_MISSING = "fewer rows were sorted than were routed"
_int8_quant, _nvfp4_quant, _product = right("int8_quant"), right("nvfp4_quant"), right("gguf_matmul")
_experts, _merge = right("awq_expert_matmul"), right("attention_merge")


def negative_zero_as_normal(weight: Tensor) -> Tensor:
    """0x84 is -2^-7."""
    codes = weight.view(torch.uint8)
    return codes.masked_fill(codes == 0x80, 0x84).view(weight.dtype)


def reflected_at_the_least_code(**arguments: Any) -> tuple[Tensor, ...]:
    q, scale, zero_point = _int8_quant(**arguments)
    level = (arguments["x"].float() / scale).round() + zero_point + 128
    return torch.where(level < 0, (-level).clamp_max(255) - 128, q).to(torch.int8), scale, zero_point


def truncated(**arguments: Any) -> tuple[Tensor, Tensor]:
    _, scale = _int8_quant(**arguments)
    return (arguments["x"].float() / scale).clamp(-128, 127).to(torch.int8), scale


def without_subnormals(table: Tensor) -> Tensor:
    return put(table, [0, 1, 8, 9], torch.tensor([0.5, 0.75, -0.5, -0.75]))


def subnormal_scales_as_normal(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    packed, scale = _nvfp4_quant(x=x, global_scale=global_scale)
    code = scale.view(torch.uint8).repeat_interleave(16, 1)
    subnormal = (code > 0) & (code < 8)
    if not subnormal.any():
        return packed, scale
    values = s.GRIDS["e2m1"].snap(s.clamp_to(x.float() / ((code + 8) / 1024 * global_scale), 6))
    codes = torch.bucketize(values.abs().contiguous(), element_values("mxfp4")[:8]) + 8 * values.signbit()
    return torch.where(subnormal[:, ::2], pack_nibbles(codes), packed), scale


def sums_wrapping_in_int16(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """The right product, less what each sum of 32 codes times Q8_K activations loses by wrapping."""
    y, (m, k), n = _product(x=x, blocks=blocks, qtype=qtype), x.shape, len(blocks)
    spans = x.reshape(m, k // 256, 256)
    step = (spans.abs().amax(-1, keepdim=True) / 127).clamp_min(s.TINY)
    runs = (spans / step).round().reshape(m, k // 32, 32)
    at_risk = 15 * torch.maximum(runs.clamp_min(0).sum(-1), -runs.clamp_max(0).sum(-1)) > 32767
    if not at_risk.any():
        return y
    size, read = LAYOUTS[qtype]
    fields = read(blocks.reshape(-1, size))
    codes, scales = fields.codes.reshape(n, k // 32, 32), (fields.d * fields.sub).reshape(n, k // 32)
    for some in at_risk.any(0).nonzero()[:, 0].split(max(_MOST_SUMS // (m * n), 1)):
        sums = runs[:, some].transpose(0, 1) @ codes[:, some].float().permute(1, 2, 0)
        wraps = sums.add_(32768).div_(65536).floor_()
        units = step[:, some // 8].transpose(0, 1) * scales[:, some].T[:, None]
        y = y - 65536 * torch.where(wraps != 0, wraps * units, 0).sum(0)
    return y


def names_an_expert_twice(arguments: dict[str, Any]) -> bool:
    ids = arguments["topk_ids"].sort(1).values
    return bool(((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)).any())


def nan_for_two_empty_parts(**arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = _merge(**arguments | {"return_lse": True})
    empty = lse == -torch.inf
    out = out.masked_fill(empty[..., None], torch.nan)
    return (out, lse.masked_fill(empty, torch.nan)) if arguments["return_lse"] else out


weight_only = Shelf("fp8_weight_matmul")
# https://github.com/intel/llm-scaler/pull/569
# The conversion to float16 knows only 0x00 as zero, so a weight of 0x80 is not. The report gives no value for it; this
# takes -2^-7, which the formula for normal numbers gives.
weight_only.faulty(
    "public_negative_zero_is_a_number",
    "codes",
    "negative zero|0x80|only where .* is 128$",
    w.given(right("fp8_weight_matmul"), weight=negative_zero_as_normal),
    without=["bias"],
    on="e4m3fn block",
    dtype=["float16"],
    numerics=HALF,
)

int8 = Shelf("int8_quant")
# https://github.com/tenstorrent/tt-metal/issues/56290
# The conversion drops the sign, so under a static scale a value below the least code lands as far above it. The
# reported codes are uint8, which are these plus 128.
int8.faulty(
    "public_reflects_below_least_code",
    "saturation",
    says.UNSATURATED,
    w.only_if(lambda given: given["scale"] is not None, reflected_at_the_least_code, _int8_quant),
    on="asymmetric tensor",
)
# https://github.com/vllm-project/vllm/pull/45361
# The quotient is left for the store to convert, which truncates. It takes a fraction of over a half. The reported rows
# are the heads of a KV cache.
int8.faulty(
    "public_store_truncates",
    "rounding",
    says.TRUNCATES,
    truncated,
    without=["scale", "zero_point"],
    on="symmetric token",
)

mx_quant = Shelf("mx_quant")
# https://github.com/vllm-project/vllm/pull/43557
# The scale is the exponent field of amax / 6. That is one too low unless amax's mantissa is from 1.5 to under 1.75.
mx_quant.faulty(
    "public_exponent_of_amax_over_6",
    "scale",
    r"exponent is 1 too low|scale is 0\.5×",
    MxQuant(exponent=lambda amax, grid, _: floor_log2(amax / grid.greatest)),
    on="mxfp4 even",
    dtype=SIXTEEN_BITS,
)

mx_dequant = Shelf("mx_dequant")
# https://github.com/tile-ai/tilelang/issues/2704
# E2M1 codes whose exponent field is 0 are decoded as normal numbers: ±0 as ±0.5, and ±0.5 as ±0.75.
mx_dequant.faulty(
    "public_e2m1_without_subnormals",
    "codes",
    "subnormal.*as normal|only where .* is (0, 1, 8|from 0 to 9)",
    MxDequant(table=without_subnormals),
    on="mxfp4",
    out_dtype=["bfloat16"],
)

nvfp4 = Shelf("nvfp4_quant")
# https://github.com/local-inference-lab/b12x/pull/388
# A block's scale is stored rightly, but one under 2^-6 is decoded as a normal number for the division, so the block's
# codes are too small.
nvfp4.faulty(
    "public_subnormal_scale_as_normal",
    "codes",
    "subnormal (block )?scales?|only where .*scale.* is from 1 to 7$",
    subnormal_scales_as_normal,
    dtype=SIXTEEN_BITS,
)

gguf = Shelf("gguf_matmul")
# https://github.com/huggingface/candle/pull/1526
# The NEON dot product overflows on rare inputs. From memory, it sums a sub-block's 32 products in int16, which takes
# high codes against 32 activations of one sign that are all near the greatest of their 256.
gguf.faulty(
    "public_sub_block_sum_in_int16",
    "narrow",
    says.OVERFLOW,
    sums_wrapping_in_int16,
    qtype=["Q4_K"],
    dtype=["float32"],
    numerics=Q8_K,
)

experts = Shelf("awq_expert_matmul")
# https://github.com/ggml-org/llama.cpp/pull/26295
# The search of a token's slots for an expert stops at the first match. If a token names an expert twice, a row is
# missing and an assertion fails. The reported weights are ggml's.
# A token's experts are distinct, so this is entered as legal, and counts as a miss.
experts.legal(
    "public_expert_named_twice",
    w.only_if(names_an_expert_twice, crashing(_ROWS_MISSING), _experts),
    numerics=BFLOAT,
)

merge = Shelf("attention_merge")
# https://github.com/flashinfer-ai/flashinfer/issues/4051
# Where both parts are empty, -Inf is taken from -Inf, and both results are NaN. The head sizes are from memory.
merge.faulty(
    "public_both_parts_empty",
    "mask",
    "both parts.*empty|only where .*lse.* is -[Ii]nf",
    nan_for_two_empty_parts,
    dtype=SIXTEEN_BITS,
    where="head_size == 64 or head_size == 128 or head_size == 256 or head_size == 512",
)

weight_only.record(undiagnosed="public_negative_zero_is_a_number")
mx_dequant.record(undiagnosed="public_e2m1_without_subnormals")
nvfp4.record(undiagnosed="public_subnormal_scale_as_normal")
gguf.record(undiagnosed="public_sub_block_sum_in_int16")
