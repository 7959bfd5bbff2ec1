"""Attention over a paged or a masked cache, around the online softmax of `Attention`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch.gguf_blocks import decode
from conformance.backends.torch.paged import latent_values, rows_at
from conformance.selfcheck.kernels.attention import Attention
from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.steps import Binary, Step, same


def causal(own: Tensor, key: Tensor, window: int) -> Tensor:
    return (key <= own) & (key > own - window)


@dataclass(frozen=True)
class _Grouped(Block):
    """Heads that share keys, under a mask, a cap and sinks.

    Attributes:
        held: What dequantized keys and values go through.
        kv_head: Of each head, given how many of those there are, and how many kv_heads.
        with_sink: The log-sum-exp, from the keys' and the sink.
    """

    core: Attention = field(default_factory=lambda: Attention(tile=512))
    held: Step = same
    capped: Callable[[Tensor, float], Tensor] = lambda logits, cap: cap * (logits / cap).tanh()
    kv_head: Callable[[int, int], Tensor] = lambda heads, kv_heads: torch.arange(heads) // (heads // kv_heads)
    with_sink: Binary = torch.logaddexp

    def attended(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """`mask[queries, keys]` is added to the logits."""
        cap, sinks, owners = options.get("soft_cap"), options.get("sinks"), self.kv_head(q.shape[1], k.shape[1])
        scale = options["softmax_scale"] * (1.0 if options.get("q_scale") is None else options["q_scale"].item())
        core = self.core.but(
            visible=lambda *_: mask > -torch.inf,
            logits=lambda logits: (self.capped(logits, cap) if cap else logits) + mask.nan_to_num(neginf=0.0),
        )
        out, lse = torch.zeros(*q.shape[:2], v.shape[2]), torch.zeros(q.shape[:2])
        for kv_head in range(k.shape[1]):
            heads, (keys, values) = owners == kv_head, (self.held(each[None, :, kv_head]) for each in (k, v))
            result = core.sequence(q[:, heads].transpose(0, 1), keys, values, scale)
            out[:, heads], lse[:, heads] = result[0].transpose(0, 1), result[1][..., 0].T
        whole = lse if sinks is None else self.with_sink(lse, sinks)
        return out if sinks is None else out * (lse - whole).exp()[..., None], whole

    def softmax(self, **steps: Any) -> Any:
        return self.but(core=self.core.but(**steps))


@dataclass(frozen=True)
class PagedAttention(_Grouped):
    """Also `mla_decode`.

    Attributes:
        read: How many of a sequence's keys are loaded, from their number and the page's size.
        visible: From a query's position, a key's, and the window.
        named: Which of a query's indices count.
    """

    read: Callable[[int, int], int] = lambda keys, page_size: keys
    visible: Callable[[Tensor, Tensor, int], Tensor] = causal
    first_query: Callable[[int, int], int] = lambda keys, queries: keys - queries
    named: Step = lambda indices: indices[indices >= 0]
    latent: Callable[[Tensor, Any], Tensor] = latent_values

    def __call__(self, q: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor, **options: Any) -> Any:
        size = options["cache" if "cache" in options else "k_cache"].shape[1]
        out, lse = torch.zeros(*q.shape[:2], 512 if "cache" in options else q.shape[2]), torch.zeros(q.shape[:2])
        for pages, (start, stop), length in zip(
            block_table.long(), pairwise(cu_seqlens), seq_lens.tolist(), strict=True
        ):
            keys, own = torch.arange(self.read(length, size)), torch.arange(stop - start)[:, None]
            seen = self.visible(own + self.first_query(length, len(own)), keys, options.get("window") or 1 << 30)
            parts = [(slice(start, stop), pages[keys // size] * size + keys % size, seen)]
            if (indices := options.get("indices")) is not None:
                named = ((row, self.named(indices[row]).long()) for row in range(start, stop))
                parts = [(slice(row, row + 1), slots, torch.ones(1, len(slots)) > 0) for row, slots in named]
            for rows, slots, seen in (part for part in parts if part[2].numel()):
                k, v = self._gathered((slots // size, slots % size), options)
                out[rows], lse[rows] = self.attended(q[rows].float(), k, v, seen.float().log(), options)
        return (out.to(options["out_dtype"]), lse) if options["return_lse"] else out.to(options["out_dtype"])

    def _gathered(self, at: tuple[Tensor, Tensor], options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if "cache" in options:
            rows = self.latent(rows_at(options["cache"], *at), options["scale"])[:, None]
            return rows, rows[..., :512]
        scales = (options[f"{name}_scale"] for name in "kv")
        k, v = (
            rows_at(options[f"{name}_cache"], *at).float() * (scale[at] if scale.ndim > 1 else scale)[..., None]
            for name, scale in zip("kv", scales, strict=True)
        )
        return k, v


@dataclass(frozen=True)
class GgufAttention(_Grouped):
    queries: Step = same
    decoder: Callable[[Tensor, str], Tensor] = decode

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Tensor:
        k, v = (
            self.decoder(blocks.flatten(0, 1), options[qtype]).unflatten(0, blocks.shape[:2])
            for blocks, qtype in ((k, "k_qtype"), (v, "v_qtype"))
        )
        queries = self.queries(q.float().flatten(0, 1)).view(q.shape)
        return self.attended(queries, k, v, mask.float(), options)[0].to(q.dtype)
