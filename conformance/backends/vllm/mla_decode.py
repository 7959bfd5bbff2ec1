"""MLA decode over an FP8 cache: FlashMLA, dense and sparse, and vLLM's kernel in Triton."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.libraries import implements_each
from conformance.backends.vllm import sources
from conformance.backends.vllm.attention import ALL_IN_FP8
from conformance.backends.vllm.paged_attention import dequantizing
from conformance.backends.vllm.quantizers import HALVES

_LATENT, _HEAD_TILE, _KEYS_PER_SPLIT = 512, 64, 512
_FLASH_MLA: dict[str, Any] = {"page_size": [64], "layouts": ["contiguous"]}


def _schedule(q: Tensor, seq_lens: Tensor) -> dict[str, Any]:
    rows = len(q) // len(seq_lens) * q.shape[1]
    return {"schedule": sources.flash_mla_fp8.get_mla_decoding_metadata_dense_fp8(seq_lens, rows, 1)}


def _splits(seq_lens: Tensor) -> dict[str, int]:
    wanted = 1 << (max(int(seq_lens.max()) // _KEYS_PER_SPLIT, 1) - 1).bit_length()
    return {"splits": min(wanted, 2 * torch.cuda.get_device_properties(seq_lens.device).multi_processor_count)}


_TRITON: dict[str, Any] = {
    "format": ["e4m3fn"],
    "queries": [1],
    "mixed": [False],
    "where": "heads > 1",
    "layouts": ["contiguous"],
    "requires": f"sm>=89 and {sources.needs('decode_attention')}",
    "prepare": _splits,
}


class MlaDecodeKernels(Backend):
    @implements(
        "mla_decode",
        format=["e4m3fn"],
        mixed=[False],
        where="batch < 4096 and queries * heads <= 4096",  # each 64 rows of a sequence need a multiprocessor
        requires=f"sm==90 and {sources.needs('flash_mla_fp8')}",
        prepare=_schedule,
        **ALL_IN_FP8,
        **_FLASH_MLA,
    )
    def flash_mla_dense(
        self,
        q: Tensor,
        cache: Tensor,
        scale: Tensor,
        q_scale: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        softmax_scale: float,
        schedule: list[Tensor],
        return_lse: bool | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        operands = q.unflatten(0, (len(seq_lens), -1)), cache[:, :, None], _LATENT, seq_lens, block_table
        out, lse = sources.flash_mla_fp8.fwd_kvcache_mla_fp8(*operands, softmax_scale, True, *schedule, q_scale, scale)
        return (out.flatten(0, 1), lse.mT.flatten(0, 1)) if return_lse else out.flatten(0, 1)

    @implements(
        "mla_decode",
        format=["deepseek"],
        topk=[64, 128, 256, 512, 1024, 2048],
        where="heads <= 128",
        requires=f"sm==90 and {sources.needs('flash_mla')}",
        **dequantizing("bfloat16"),
        **_FLASH_MLA,
    )
    def flash_mla_sparse(
        self, q: Tensor, cache: Tensor, indices: Tensor, softmax_scale: float, return_lse: bool | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """All queries go as one sequence, with heads of zeros up to 64 or 128."""
        heads, unset = q.shape[1], [None] * 7  # lengths, sinks, a schedule to reuse, and a second cache
        operands = F.pad(q, (0, 0, 0, -heads % _HEAD_TILE))[None], cache[:, :, None], indices[None]
        out, lse, *_ = sources.flash_mla.sparse_decode_fwd(*operands, *unset, _LATENT, softmax_scale, None)
        return (out[0, :, :heads], lse[0, :heads].T) if return_lse else out[0, :, :heads]

    @implements_each("mla_decode", [_TRITON | dequantizing(dtype) for dtype in HALVES])
    def triton_mla(
        self,
        q: Tensor,
        cache: Tensor,
        scale: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        softmax_scale: float,
        splits: int,
        return_lse: bool | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        rows, keys = q.shape[:2], cache[:, :, None]
        out, lse = q.new_empty((*rows, _LATENT)), q.new_empty(rows, dtype=torch.float32)
        parts = lse.new_empty((*rows, splits, _LATENT + 1))
        sources.decode_attention.decode_attention_fwd(
            *(q, keys, keys[..., :_LATENT], out, lse, block_table, seq_lens, parts, splits, softmax_scale),
            page_size=cache.shape[1],
            k_scale=scale,
            v_scale=scale,
            is_mla=True,
        )
        return (out, lse) if return_lse else out
