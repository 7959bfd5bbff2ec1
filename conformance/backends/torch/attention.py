"""Causal prefill attention, and the merging of partial results."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.torch.layout import widened

_MOST_LOGITS, _QUERY_ROWS = 1 << 20, 128


def _sequences(cu_seqlens: Tensor, cu_seqlens_k: Tensor | None) -> Iterator[tuple[slice, slice]]:
    """The queries and the keys of each sequence that has both."""
    ends = cu_seqlens.tolist()
    for queries, keys in zip(
        pairwise(ends), pairwise(ends if cu_seqlens_k is None else cu_seqlens_k.tolist()), strict=True
    ):
        if queries[1] > queries[0] and keys[1] > keys[0]:
            yield slice(*queries), slice(*keys)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _descale(scale: float | None) -> float:
    return 1.0 if scale is None else scale


@cache
def _causal_mask(device: torch.device) -> Tensor:
    return (torch.ones(_QUERY_ROWS, _QUERY_ROWS, device=device) * -math.inf).triu(1)


def _attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, causal: bool) -> None:
    """One sequence, as `[H,S,D]`, in bands of queries that leave out the keys which none of them sees."""
    n, keys, mask = q.shape[1], k.shape[1], _causal_mask(q.device)
    for start in range(0, n, _QUERY_ROWS):
        stop = min(start + _QUERY_ROWS, n)
        seen, rows = keys - n + stop if causal else keys, stop - start
        logits = q[:, start:stop] @ k[:, :seen].mT
        if causal:
            logits[:, :, -rows:].add_(mask[:rows, :rows])
        weights = logits.softmax(-1)
        out[:, start:stop] = weights @ v[:, :seen]
        if lse is not None:
            lse[:, start:stop] = logits.amax(-1) - weights.amax(-1).log()


def all_in(dtype: str) -> dict[str, Any]:
    """The claims of a fused kernel whose inputs, softmax weights and output have one type."""
    return {"dtype": [dtype], "out_dtype": [dtype], "numerics": Numerics(probabilities=dtype)}


class AttentionOps(Backend):
    @implements("mla_prefill")
    def mla_prefill(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        softmax_scale: float,
        out_dtype: torch.dtype,
        q_scale: float | None,
        k_scale: float | None,
        v_scale: float | None,
        cu_seqlens_k: Tensor | None,
        return_lse: bool | None,
        **later: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.float32)
        lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
        scale = softmax_scale * _descale(q_scale) * _descale(k_scale)
        for queries, keys in _sequences(cu_seqlens, cu_seqlens_k):
            step = max(_MOST_LOGITS // (_QUERY_ROWS * (keys.stop - keys.start)), 1)
            for heads in (slice(first, first + step) for first in range(0, q.shape[1], step)):
                _attend(
                    widened(q[queries, heads]).transpose(0, 1) * scale,
                    widened(k[keys, heads]).transpose(0, 1),
                    widened(v[keys, heads]).transpose(0, 1),
                    out[queries, heads].transpose(0, 1),
                    lse[queries, heads].T if return_lse else None,
                    not later.get("non_causal"),
                )
        out = (out if v_scale is None else out.mul_(v_scale)).to(out_dtype)
        return (out, lse) if return_lse else out

    @implements("attention_merge")
    def attention_merge(
        self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, return_lse: bool | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        def share(out: Tensor, own: Tensor, other: Tensor) -> Tensor:
            return torch.where(own[..., None] == -math.inf, 0.0, out.float() * (own - other).sigmoid()[..., None])

        out = (share(out_a, lse_a, lse_b) + share(out_b, lse_b, lse_a)).to(out_a.dtype)
        return (out, torch.logaddexp(lse_a, lse_b)) if return_lse else out


class CudaAttentionKernels(Backend):
    @implements("mla_prefill", requires="sm>=80", **all_in("float16"))
    @implements("mla_prefill", requires="sm>=80", **all_in("bfloat16"))
    def fused_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, softmax_scale: float, cu_seqlens_k: Tensor | None
    ) -> Tensor:
        out = q.new_empty((*q.shape[:2], v.shape[2]))
        for queries, keys in _sequences(cu_seqlens, cu_seqlens_k):
            # The fused kernels want dense, aligned rows.
            parts = (x.clone(memory_format=torch.contiguous_format) for x in (q[queries], k[keys], v[keys]))
            query, key, value = map(_heads_first, parts)
            n, length = query.shape[2], key.shape[2]
            mask = None if n == length else q.new_ones((n, length), dtype=torch.bool).tril(length - n)
            y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=softmax_scale)
            out[queries] = y[0].transpose(0, 1)
        return out
