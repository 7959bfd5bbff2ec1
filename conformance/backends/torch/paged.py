"""Attention over paged and GGUF caches, the writers of those caches, and DeepSeek's indexer."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from conformance.api import implements
from conformance.backends.torch.fp8 import Fp8Ops
from conformance.backends.torch.fused import quantized
from conformance.backends.torch.gguf_blocks import decode

_LATENT, _TILE, _SCALES_END = 512, 128, 528
_MOST_LOGITS = 1 << 22
_Gather = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def rows_at(cache: Tensor, *at: Tensor) -> Tensor:
    """torch cannot index FP8 on every device."""
    return cache.view(torch.uint8)[at].view(cache.dtype) if cache.itemsize == 1 else cache[at]


def _put(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    cache, rows = (each.view(torch.uint8) if each.itemsize == 1 else each for each in (cache, rows))
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows.view(len(slots), *cache.shape[2:])


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Of scaled `q[queries, heads, size]` and `[keys, kv_heads, size]`, under an added `mask[queries, keys]`."""
    logits = torch.einsum("qhgd,khd->hqgk", q.unflatten(1, (k.shape[1], -1)), k)
    if cap := options.get("soft_cap"):
        logits = cap * (logits / cap).tanh()
    logits = logits + mask[:, None]
    peak = logits.amax(3, keepdim=True).nan_to_num(neginf=0.0)
    sinks = options.get("sinks")
    if sinks is not None:
        peak = peak.maximum(sinks := sinks.view(k.shape[1], 1, -1, 1))
    weights = (logits - peak).exp()
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else (sinks - peak).exp())
    out = torch.einsum("hqgk,khd->hqgd", weights, v) / total.where(total > 0, 1)
    return out.transpose(0, 1).flatten(1, 2), (peak + total.log()).transpose(0, 1).flatten(1)


def _paged(q: Tensor, gather: _Gather, page_size: int, v_size: int, options: dict[str, Any]) -> Any:
    q = q.float() * (options["softmax_scale"] * (1.0 if options["q_scale"] is None else options["q_scale"].double()))
    q, indices = q.float(), options.get("indices")
    out, lse = q.new_zeros((*q.shape[:2], v_size)), q.new_full(q.shape[:2], -torch.inf)
    bounds = pairwise(options["cu_seqlens"].tolist())
    for pages, (start, stop), length in zip(
        options["block_table"].long(), bounds, options["seq_lens"].tolist(), strict=True
    ):
        step = 1 if indices is not None else max(_MOST_LOGITS // (q.shape[1] * max(length, 1)), 1)
        for rows in (slice(first, min(first + step, stop)) for first in range(start, stop, step)):
            own = torch.arange(rows.start, rows.stop, device=q.device)[:, None] - stop + length
            window = options.get("window") or length
            if indices is None:
                keys = torch.arange(max(rows.start - stop + length + 1 - window, 0), rows.stop - stop + length).to(
                    q.device
                )
                slots, seen = (
                    pages[keys // page_size] * page_size + keys % page_size,
                    (keys <= own) & (keys > own - window),
                )
            else:
                slots = indices[rows][indices[rows] >= 0].long()
                seen = slots[None] >= 0
            if len(slots):
                k, v = gather(slots // page_size, slots % page_size)
                out[rows], lse[rows] = _attention(q[rows], k, v, torch.where(seen, 0.0, -torch.inf), options)
    return (out.to(options["out_dtype"]), lse) if options["return_lse"] else out.to(options["out_dtype"])


def latent_values(rows: Tensor, scale: Tensor | None) -> Tensor:
    """float32 `[rows, 576]`."""
    if scale is not None:
        return rows.float() * scale
    codes, scales, rope = (part.contiguous() for part in rows.tensor_split([_LATENT, _SCALES_END], 1))
    latent = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(_TILE, 1)
    return torch.cat([latent, rope.view(torch.bfloat16).float()], 1)


class PagedOps(Fp8Ops):
    @implements("paged_attention")
    def paged_attention(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale: Tensor, v_scale: Tensor, **options: Any
    ) -> Any:
        def gather(*at: Tensor) -> tuple[Tensor, Tensor]:
            pairs = ((k_cache, k_scale), (v_cache, v_scale))
            k, v = (
                rows_at(cache, *at).float() * (each[at] if each.ndim > 1 else each)[..., None] for cache, each in pairs
            )
            return k, v

        return _paged(q, gather, k_cache.shape[1], v_cache.shape[3], options)

    @implements("mla_decode")
    def mla_decode(self, q: Tensor, cache: Tensor, scale: Tensor | None, **options: Any) -> Any:
        def gather(*at: Tensor) -> tuple[Tensor, Tensor]:
            rows = latent_values(rows_at(cache, *at), scale)[:, None]
            return rows, rows[..., :_LATENT]

        return _paged(q, gather, cache.shape[1], _LATENT, options)

    @implements("gguf_attention")
    def gguf_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Tensor:
        k, v = (
            decode(blocks.flatten(0, 1), options[qtype]).unflatten(0, blocks.shape[:2])
            for blocks, qtype in ((k, "k_qtype"), (v, "v_qtype"))
        )
        step = max(_MOST_LOGITS // (q.shape[1] * len(k)), 1)
        bands = zip((q.float() * options["softmax_scale"]).split(step), mask.float().split(step), strict=True)
        return torch.cat([_attention(band, k, v, own, options)[0] for band, own in bands]).to(q.dtype)

    @implements("indexer_logits")
    def indexer_logits(
        self, q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, **_: Any
    ) -> Tensor:
        step, keys = max(_MOST_LOGITS // (q.shape[1] * len(k)), 1), torch.arange(len(k), device=q.device)
        scores, columns = weights.new_empty((len(q), len(k)), dtype=torch.float32), k.float().T
        for rows in (slice(first, first + step) for first in range(0, len(q), step)):
            band = ((q[rows].float() @ columns).relu() * weights[rows, :, None]).sum(1) * k_scale
            scores[rows] = band.masked_fill((keys < starts[rows, None]) | (keys >= ends[rows, None]), -torch.inf)
        return scores

    @implements("kv_cache_quant")
    def kv_cache_quant(self, slot_mapping: Tensor, slots: int, format: str, **tensors: Any) -> Any:  # type: ignore[override]
        if tensors["k_cache"] is None:
            k, v, k_scale, v_scale = (tensors[name] for name in ("k", "v", "k_scale", "v_scale"))
            return super().kv_cache_quant(k, v, k_scale, v_scale, slot_mapping, slots, format)
        kept = slot_mapping >= 0
        for name in "kv":
            x, given = tensors[name][kept].float(), tensors[f"{name}_scale"]
            scale = None if given is None else given.expand(x.shape[:2]).reshape(-1, 1)
            codes, scale = quantized(x.flatten(0, 1), format, "token", scale=scale)
            _put(tensors[f"{name}_cache"], slot_mapping[kept], codes)
            if given is None:
                _put(tensors[f"{name}_scale_cache"], slot_mapping[kept], scale)
        return None

    @implements("mla_cache_quant")
    def mla_cache_quant(
        self, latent: Tensor, rope: Tensor, cache: Tensor, scale: Tensor | None, slot_mapping: Tensor, format: str
    ) -> None:
        kept = slot_mapping >= 0
        if scale is None:
            parts = (*quantized(latent[kept].float(), "e4m3fn", "group", _TILE), rope[kept].bfloat16())
            rows = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)
        else:
            rows = quantized(torch.cat([latent, rope], 1)[kept].float(), format, "tensor", scale=scale[None])[0]
        _put(cache, slot_mapping[kept], rows)
