"""AITER's attention over paged FP8 caches, their writers and the indexer. From its source; never run on hardware."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics
from conformance.backends.libraries import implements_each
from conformance.backends.torch.attention import all_in
from conformance.backends.vllm.paged_attention import unified_options

_NATIVE = {"e4m3fnuz": "gfx942", "e4m3fn": "gfx950"}
_LATENT = 512
_UNIFIED = "aiter.ops.triton.attention.unified_attention"
_INDEXER = "aiter.ops.triton.attention.fp8_mqa_logits"
_PAGED: dict[str, Any] = {
    "granularity": ["tensor"],
    "where": "head_size >= 32 and page_size % 16 == 0",
    "prepare": unified_options,
}


def _native(kernel: str, *, fp8_queries: bool = False, **claims: Any) -> Iterator[dict[str, Any]]:
    """The claims for each architecture, in the FP8 format that it has."""
    for fmt, architecture in _NATIVE.items():
        queries = {"dtype": [f"float8_{fmt}"], "out_dtype": ["bfloat16"], "numerics": Numerics(probabilities=fmt)}
        own = {"format": [fmt], "requires": f'{architecture} and has("{kernel}")', "layouts": ["contiguous"]}
        yield own | (queries if fp8_queries else {}) | claims


def _slots(cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor) -> dict[str, Any]:
    """The batch in pages of one key, which is how vLLM hands it to the kernel."""
    size = cache.shape[1]
    slots = (block_table[..., None] * size + torch.arange(size).to(block_table)).flatten(1)
    used = torch.arange(slots.shape[1]).to(seq_lens) < seq_lens[:, None]
    bounds = torch.cat([seq_lens.new_zeros(1), seq_lens.cumsum(0, dtype=torch.int32)])
    return {"batch": (cu_seqlens, bounds, slots[used], torch.ones_like(seq_lens), int(cu_seqlens.diff().max()))}


class PagedKernels(Backend):
    aiter: Any

    @implements_each("paged_attention", _native(f"{_UNIFIED}:unified_attention", fp8_queries=True, **_PAGED))
    @implements_each("paged_attention", _native(f"{_UNIFIED}:unified_attention", **all_in("bfloat16"), **_PAGED))
    def unified_attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
        q_scale: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        out, scales = (
            self.empty(q.shape, torch.bfloat16),
            {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale},
        )
        import_module(_UNIFIED).unified_attention(q, k_cache, v_cache, out, **scales, **options)
        return out

    @implements_each(
        "mla_decode",
        _native(
            "aiter.mla:mla_decode_fwd",
            fp8_queries=True,
            mixed=[False],
            where="heads == 16 and queries in (1, 2, 4) or heads == 128 and queries == 1",
            prepare=_slots,
        ),
    )
    def mla_decode(
        self, q: Tensor, cache: Tensor, scale: Tensor, q_scale: Tensor, softmax_scale: float, batch: tuple[Any, ...]
    ) -> Tensor:
        out, rows = self.empty((*q.shape[:2], _LATENT), torch.bfloat16), cache.view(-1, 1, 1, cache.shape[2])
        import_module("aiter.mla").mla_decode_fwd(
            q, rows, out, *batch, sm_scale=softmax_scale, q_scale=q_scale, kv_scale=scale
        )
        return out

    @implements_each(
        "kv_cache_quant",
        _native("aiter:reshape_and_cache_flash", granularity=["tensor"], page_size=[1, 16, 32, 64, 128], where="m > 0"),
    )
    def reshape_and_cache(
        self,
        k: Tensor,
        v: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
        slot_mapping: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
    ) -> None:
        self.aiter.reshape_and_cache_flash(k, v, k_cache, v_cache, slot_mapping, "fp8", k_scale, v_scale)

    @implements_each("mla_cache_quant", _native("aiter:concat_and_cache_mla", where="m > 0"))
    def concat_and_cache(
        self, latent: Tensor, rope: Tensor, cache: Tensor, scale: Tensor, slot_mapping: Tensor
    ) -> None:
        self.aiter.concat_and_cache_mla(latent, rope, cache, slot_mapping, "fp8", scale)

    @implements_each(
        "indexer_logits",
        _native(f"{_INDEXER}:fp8_mqa_logits", where="m > 0 and heads in (32, 64) and head_size in (64, 128)"),
    )
    def mqa_logits(
        self, q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, filled: bool | None
    ) -> Any:
        return import_module(_INDEXER).fp8_mqa_logits(q, k, k_scale, weights, starts, ends, clean_logits=bool(filled))
