"""Attention over a paged cache: FlashAttention-3, and vLLM's unified kernel in Triton."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import implements_each
from conformance.backends.torch.attention import all_in
from conformance.backends.vllm import kernels, sources
from conformance.backends.vllm.attention import ALL_IN_FP8, FLASH, FLASH_OPTIONS
from conformance.backends.vllm.quantizers import HALVES

# A batch of decodes alone, with no more sequences times KV heads than this, is split along its keys.
_SMALL_GRID, _SEGMENTS = 128, 16


def dequantizing(dtype: str) -> dict[str, Any]:
    """The claims of a kernel that rounds keys and values, or their weights, to the queries' type under their scales."""
    return all_in(dtype) | {"numerics": Numerics(intermediates=dtype, probabilities=dtype)}


def _flash_options(
    k_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    q_scale: Tensor,
    block_table: Tensor,
    cu_seqlens: Tensor,
    seq_lens: Tensor,
    softmax_scale: float,
    sinks: Tensor | None,
    window: int | None,
    soft_cap: float | None,
) -> dict[str, Any]:
    scales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
    batch = {
        "cu_seqlens_q": cu_seqlens,
        "seqused_k": seq_lens,
        "max_seqlen_q": int(cu_seqlens.diff().max()),
        "max_seqlen_k": int(seq_lens.max()),
        "page_table": block_table,
        "softmax_scale": softmax_scale,
        "softcap": soft_cap or 0.0,
        "s_aux": None if sinks is None else sinks.bfloat16(),
        **({"window_size_left": window - 1, "window_size_right": 0} if window else {}),
        **{name: scale.expand(len(seq_lens), k_cache.shape[2]) for name, scale in scales.items()},
    }
    return {"options": FLASH_OPTIONS | batch}


def unified_options(
    block_table: Tensor,
    cu_seqlens: Tensor,
    seq_lens: Tensor,
    softmax_scale: float,
    sinks: Tensor | None,
    window: int | None,
    soft_cap: float | None,
) -> dict[str, Any]:
    """What `unified_attention` takes, here and in AITER, beside its operands and their scales."""
    options = {
        "cu_seqlens_q": cu_seqlens,
        "seqused_k": seq_lens,
        "max_seqlen_q": int(cu_seqlens.diff().max()),
        "max_seqlen_k": int(seq_lens.max()),
        "block_table": block_table,
        "softmax_scale": softmax_scale,
        "causal": True,
        "window_size": (window - 1, 0) if window else (-1, -1),
        "softcap": soft_cap or 0,
        "sinks": sinks,
    }
    return {"options": options}


def _segments(q: Tensor, kv_heads: int) -> dict[str, Any]:
    most = _SMALL_GRID // kv_heads
    shape, padded = (most, q.shape[1], _SEGMENTS), 1 << (q.shape[2] - 1).bit_length()
    scratch = {"output": (*shape, padded), "max": shape, "expsum": shape}
    return {
        "seq_threshold_3D": most,
        "num_par_softmax_segments": _SEGMENTS,
        **{f"softmax_segm_{name}": q.new_empty(size, dtype=torch.float32) for name, size in scratch.items()},
    }


def _scaling(cache: Tensor, q_scale: Tensor | None, k_scale: Tensor, v_scale: Tensor) -> dict[str, Any]:
    modes, descales = sources.KV_MODES, ("q_descale", "k_descale", "v_descale")
    if k_scale.ndim == 1:
        return {"kv_quant_mode": modes.FP8_PER_TENSOR, **dict(zip(descales, (q_scale, k_scale, v_scale), strict=True))}
    mode = modes.INT8_PER_TOKEN_HEAD if cache.dtype == torch.int8 else modes.FP8_PER_TOKEN_HEAD
    return {"kv_quant_mode": mode, "k_scale_cache": k_scale, "v_scale_cache": v_scale, **dict.fromkeys(descales)}


_TRITON: dict[str, Any] = {
    "where": "head_size >= 32 and page_size % 16 == 0",
    "layouts": ["contiguous"],
    "requires": f"sm>=89 and {sources.needs('unified_attention')}",
    "prepare": unified_options,
}
_BY_TENSOR: dict[str, Any] = {"format": ["e4m3fn"], "granularity": ["tensor"], **_TRITON}
_BY_TOKEN: dict[str, Any] = {"format": ["e4m3fn", "int8"], "granularity": ["token"], **_TRITON}


class PagedAttentionKernels(Backend):
    @implements(
        "paged_attention",
        format=["e4m3fn"],
        granularity=["tensor", "head"],
        where="head_size % 16 == 0 and head_size <= 256 and page_size % 16 == 0 and heads <= 64",  # the most sinks
        prepare=_flash_options,
        **ALL_IN_FP8,
        **FLASH,
    )
    def flash_attention_3_paged(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, options: dict[str, Any], return_lse: bool | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, lse, *_ = kernels.fwd(q, k_cache, v_cache, **options)
        return (out, lse.T) if return_lse else out

    @implements_each("paged_attention", [_BY_TENSOR | ALL_IN_FP8 | {"out_dtype": HALVES}])
    @implements_each("paged_attention", [_BY_TENSOR | dequantizing(dtype) for dtype in HALVES])
    @implements_each("paged_attention", [_BY_TOKEN | dequantizing(dtype) for dtype in HALVES])
    def unified_attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
        q_scale: Tensor | None,
        out_dtype: torch.dtype,
        options: dict[str, Any],
    ) -> Tensor:
        out = torch.empty_like(q, dtype=out_dtype)
        options = options | _scaling(k_cache, q_scale, k_scale, v_scale) | _segments(q, k_cache.shape[2])
        sources.unified_attention.unified_attention(q, k_cache, v_cache, out, **options)
        return out
