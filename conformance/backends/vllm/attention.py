"""FlashAttention-3, and the merging of partial results."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.torch.attention import all_in
from conformance.backends.vllm import kernels, schemas


def _described(
    q: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    softmax_scale: float,
    q_scale: float | None,
    k_scale: float | None,
    v_scale: float | None,
    non_causal: bool | None,
) -> dict[str, Any]:
    """The kernel's arguments that describe the batch. It takes descales only for FP8."""
    cu_seqlens_k = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    scales = [1.0 if scale is None else scale for scale in (q_scale, k_scale, v_scale)]
    shape, fp8 = (len(cu_seqlens) - 1, q.shape[1]), q.element_size() == 1
    descales = [q.new_full(shape, scale, dtype=torch.float32) if fp8 else None for scale in scales]
    batch = {
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": int(cu_seqlens.diff().max()),
        "max_seqlen_k": int(cu_seqlens_k.diff().max()),
        "softmax_scale": softmax_scale,
        "is_causal": not non_causal,
        **dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)),
    }
    return {"options": FLASH_OPTIONS | batch}


def _described_wide(
    q: Tensor, cu_seqlens: Tensor, cu_seqlens_k: Tensor | None, softmax_scale: float, non_causal: bool | None
) -> dict[str, Any]:
    return _described(q, cu_seqlens, cu_seqlens_k, softmax_scale, None, None, None, non_causal)


def _heads_first(lse_a: Tensor, lse_b: Tensor) -> dict[str, Tensor]:
    return {"lse_a": lse_a.T.contiguous(), "lse_b": lse_b.T.contiguous()}


FLASH_OPTIONS: dict[str, Any] = dict.fromkeys(schemas.names("fwd")[3:]) | {
    "is_causal": True,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "is_rotary_interleaved": True,
    "num_splits": 0,
    "sm_margin": 0,
    "cp_world_size": 1,
    "cp_rank": 0,
}
FLASH: dict[str, Any] = {"layouts": ["contiguous"], "requires": kernels.needs("fwd", hardware="sm==90")}
# FP8 queries, with both products on FP8 tensor cores.
ALL_IN_FP8: dict[str, Any] = {
    "dtype": ["float8_e4m3fn"],
    "out_dtype": ["bfloat16"],
    "numerics": Numerics(probabilities="e4m3fn", accumulator_bits=14),
}
# Heads are whole 16-byte vectors, padded to the next size that is built. Those of two sizes are built for MLA alone.
_SIZES = "head_size == v_head_size <= 256 or 128 < head_size <= 192 and 96 < v_head_size <= 128"
_FP8_SHAPES = f"s > 0 and head_size % 16 == 0 and v_head_size % 16 == 0 and ({_SIZES})"
_WIDE_SHAPES = (
    f"s > 0 and head_size % 8 == 0 and v_head_size % 8 == 0 and ({_SIZES} or head_size <= 64 and v_head_size <= 512)"
)


class AttentionKernels(Backend):
    @implements("mla_prefill", where=_WIDE_SHAPES, prepare=_described_wide, **all_in("float16"), **FLASH)
    @implements("mla_prefill", where=_WIDE_SHAPES, prepare=_described_wide, **all_in("bfloat16"), **FLASH)
    @implements("mla_prefill", where=_FP8_SHAPES, prepare=_described, **ALL_IN_FP8, **FLASH)
    def flash_attention_3(
        self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], return_lse: bool | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, lse, *_ = kernels.fwd(q, k, v, **options)
        return (out, lse.T) if return_lse else out

    @implements(
        "attention_merge",
        where="s > 0 and head_size % 8 == 0",
        layouts=["contiguous"],
        requires=kernels.needs("merge_attn_states"),
        prepare=_heads_first,
    )
    def merge_attn_states(
        self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, return_lse: bool | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, lse = torch.empty_like(out_a), torch.empty_like(lse_a)
        kernels.merge_attn_states(out, lse if return_lse else None, out_a, lse_a, out_b, lse_b, None)
        return (out, lse.T) if return_lse else out
