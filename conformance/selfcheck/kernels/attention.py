"""`mla_prefill`, by online softmax."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.steps import Binary, Step, Store, cast, same
from conformance.selfcheck.kernels.sums import Dot, plain


def _finite(peak: Tensor) -> Tensor:
    return torch.where(peak == -torch.inf, 0.0, peak)


@dataclass(frozen=True)
class Attention(Block):
    """Keys go in chunks that are merged by log-sum-exp, and within a chunk in tiles.

    Attributes:
        visible: From query and key indices, and how many more keys than queries there are.
        keys: The range of a sequence's keys that is read.
        shift: What is subtracted before `exp`, from the running maximum.
        denominator: Whether it sums the weights before or after they are rounded, or divides them first.
        kept: What the accumulator goes through between tiles.
        shares: The weight of each chunk, from their log-sum-exps along the first axis.
    """

    tile: int = 128
    chunk: int = 1 << 30
    operands: Step = same
    scaled_q: Step | None = None
    visible: Callable[[Tensor, Tensor, int], Tensor] = lambda query, key, more: key <= query + more
    keys: Callable[[int, int], slice] = slice
    masked: Binary = lambda s, visible: s.masked_fill(~visible, -torch.inf)
    qk: Dot = plain
    pv: Dot = plain
    logits: Step = same
    peak: Binary = torch.maximum
    shift: Step = _finite
    exp: Step = torch.exp
    probabilities: Step = same
    denominator: Literal["exact", "rounded", "first"] = "exact"
    rescale: Step = same
    kept: Step = same
    total: Step = same
    partial: Step = same
    shares: Step = lambda lse: lse.softmax(0)
    lse: Binary = lambda peak, total: peak + total.log()
    store: Store = cast

    def __call__(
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
    ) -> Tensor | tuple[Tensor, Tensor]:
        scale = softmax_scale * (q_scale or 1.0) * (k_scale or 1.0)
        q, k, v = (self.operands(x.float()) if x.element_size() > 1 else x.float() for x in (q, k, v))
        if self.scaled_q is not None:
            q, scale = self.scaled_q(q * scale), 1.0
        out, lse = torch.zeros(*q.shape[:2], v.shape[2]), torch.zeros(q.shape[:2])
        starts = (cu_seqlens.tolist(), (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).tolist())
        for (start, stop), span in zip(*map(itertools.pairwise, starts), strict=True):
            if stop > start:
                keys = self.keys(*span)
                queries, read_k, read_v = (x.transpose(0, 1) for x in (q[start:stop], k[keys], v[keys]))
                result = self.sequence(queries, read_k, read_v, scale)
                out[start:stop], lse[start:stop] = result[0].transpose(0, 1), result[1][..., 0].T
        out = self.store(out * (v_scale or 1.0), out_dtype)
        return (out, lse) if return_lse else out

    def sequence(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        queries, keys = q.shape[1], k.shape[1]
        visible = self.visible(torch.arange(queries)[:, None], torch.arange(keys), keys - queries)
        s = self.masked(self.logits(self.qk(q, k) * scale), visible)
        chunks = [self._chunk(*pair) for pair in zip(s.split(self.chunk, 2), v.split(self.chunk, 1), strict=True)]
        if len(chunks) == 1:
            return chunks[0]
        outs, lses = (torch.stack(parts) for parts in zip(*chunks, strict=True))
        return (self.partial(outs) * self.shares(lses)).sum(0), lses.logsumexp(0)

    def _chunk(self, s: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.denominator == "first":
            return self.pv(self.probabilities(s.softmax(-1)), v.mT), s.logsumexp(-1, keepdim=True)
        peak, total, out = torch.tensor(-torch.inf), torch.tensor(0.0), torch.tensor(0.0)
        for logits, values in zip(s.split(self.tile, 2), v.split(self.tile, 1), strict=True):
            before, peak = peak, self.peak(peak, logits.amax(-1, keepdim=True))
            shift = self.shift(peak)
            factor = torch.where(before == -torch.inf, 0.0, self.exp(self.shift(before) - shift))
            exact = self.exp(logits - shift)
            rounded = self.probabilities(exact)
            added = (rounded if self.denominator == "rounded" else exact).sum(-1, keepdim=True)
            total = self.total(total * factor + added)
            out = self.kept(out * self.rescale(factor) + self.pv(rounded, values.mT))
        return torch.where(total == 0, 0.0, out / total), self.lse(shift, total)
