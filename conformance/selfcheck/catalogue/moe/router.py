"""The router."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.kit import BF16, Block, Shelf, Step, s, says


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
