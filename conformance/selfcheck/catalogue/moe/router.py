"""The router."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.kit import BF16, Binary, Block, Shelf, Step, s, says


@dataclass(frozen=True)
class Router(Block):
    softmax: Step = lambda x: x.softmax(1)
    pick: Callable[[Tensor, int], Tensor] = lambda p, topk: p.topk(topk, 1).indices
    renormalize: Step = lambda p: p / p.sum(1, keepdim=True)

    def __call__(self, x: Tensor, topk: int, renormalize: bool | None) -> tuple[Tensor, Tensor]:
        p = self.softmax(x.float())
        ids = self.pick(p, topk)
        weights = p.gather(1, ids)
        return self.renormalize(weights) if renormalize else weights, ids.int()


def by_zeroing(p: Tensor, topk: int) -> Tensor:
    """Marks each pick with 0, which a weight that has underflowed equals."""
    ids = []
    for _ in range(topk):
        ids.append(p.argmax(1, keepdim=True))
        p = p.scatter(1, ids[-1], 0.0)
    return torch.cat(ids, 1)


def by_value(p: Tensor, topk: int) -> Tensor:
    """Looks each of the greatest values up again, so equal ones get one id."""
    return (p[:, None] == p.topk(topk, 1).values[..., None]).int().argmax(2)


shelf = Shelf("moe_topk")
shelf.legal("plain", Router())
shelf.legal("ascending_ids", Router(pick=lambda p, topk: p.topk(topk, 1).indices.sort(1).values))
shelf.legal("last_of_equals", Router(pick=lambda p, topk: p.sort(dim=1, stable=True).indices[:, -topk:]))
shelf.legal("in_bfloat16", Router(lambda x: x.to(BF16).softmax(1).float()), numerics=BFLOAT)
shelf.faulty("repeats_after_underflow", "zero", "being distinct experts is zero", Router(pick=by_zeroing))
shelf.faulty("repeats_ties", "rounding", "being distinct experts is zero", Router(pick=by_value))
shelf.faulty("ignores_renormalize", "factor", "ignores renormalize", Router(renormalize=s.same))
shelf.faulty("no_peak_taken_off", "mask", says.NO_MAXIMUM, Router(lambda x: x.exp() / x.exp().sum(1, keepdim=True)))
shelf.faulty("byte_ids", "index", "only experts from 256 on", Router().then(lambda ids: ids % 256, 1))
shelf.record(undiagnosed="no_peak_taken_off byte_ids")


@dataclass(frozen=True)
class GroupedRouter(Block):
    """`weighed` picks the weights, of the scores and of the keys that chose them."""

    stage: Step = s.same
    group_score: Callable[[Tensor, int], Tensor] = lambda keys, count: keys.topk(count).values.sum(2)
    closed: float = -torch.inf
    weighed: Binary = lambda scores, keys: scores

    def __call__(
        self, x: Tensor, topk: int, bias: Tensor | None, groups: int | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        scores = self.stage(x.float().sigmoid() if options["scoring"] else x.float().softmax(1))
        keys = biased = scores if bias is None else self.stage(scores + bias)
        if groups:
            parts = keys.unflatten(1, (groups, keys.shape[1] // groups))
            best = self.stage(self.group_score(parts, 1 if bias is None else 2)).topk(options["topk_groups"]).indices
            is_open = torch.zeros(parts.shape[:2], dtype=torch.bool).scatter(1, best, True)
            keys = parts.masked_fill(~is_open[..., None], self.closed).flatten(1)
        ids = keys.topk(topk).indices
        weights = self.weighed(scores, biased).gather(1, ids)
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if options["renormalize"] else weights
        return weights * (options["routed_scale"] or 1), ids.int()


grouped = Shelf("moe_topk", api=2)
grouped.legal("grouped", GroupedRouter())
grouped.legal("grouped_in_bfloat16", GroupedRouter(s.to_bf16), numerics=BFLOAT, scoring=["sigmoid"])
grouped.faulty(
    "biased_weights", "factor", "leaves the bias in the weights", GroupedRouter(weighed=lambda _, keys: keys)
)
grouped.faulty("groups_by_best", "index", "by its best expert", GroupedRouter(group_score=lambda keys, _: keys.amax(2)))
grouped.faulty("masks_with_zero", "mask", "lying in the best groups", GroupedRouter(closed=0.0))
grouped.faulty(
    "bias_in_bfloat16", "narrow", "rounds bias to bfloat16", GroupedRouter().given(bias=s.to_bf16), legal_under=BFLOAT
)
grouped.faulty("ignores_scoring", "factor", "ignores scoring", GroupedRouter().given(scoring=lambda _: None))
