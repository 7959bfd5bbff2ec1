"""The FP8 KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import AWAY, MAX_224
from conformance.selfcheck.catalogue.kit import Binary, Block, Shelf, Step, s, says


@dataclass(frozen=True)
class KvCache(Block):
    divide: Binary = torch.div
    rounding: Step = torch.round
    limit: float | None = None
    kept: Step = lambda slots: slots >= 0
    cache: s.Allocate = torch.zeros

    def __call__(
        self,
        k: Tensor,
        v: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
        slot_mapping: Tensor,
        slots: int,
        format: str,
        **_: object,
    ) -> tuple[Tensor, ...]:
        grid, kept, caches = s.GRIDS[format], self.kept(slot_mapping), []
        most = self.limit or grid.greatest
        for x, scale in ((k, k_scale), (v, v_scale)):
            cache = self.cache((slots, *x.shape[1:]))
            codes = grid.snap(self.divide(x.float(), scale[:, None]).clamp(-most, most), self.rounding)
            cache[slot_mapping[kept]] = codes[kept]
            caches.append(cache.to(getattr(torch, f"float8_{format}")))
        return tuple(caches)


shelf = Shelf("kv_cache_quant")
shelf.legal("plain", KvCache())
shelf.legal("reciprocal", KvCache(divide=s.by_reciprocal))
shelf.legal("up_to_224", KvCache(limit=224), on="e4m3fnuz", numerics=MAX_224)
shelf.faulty("ties_away", "rounding", says.TIES_AWAY, KvCache(rounding=s.ties_away), on="e5m2", legal_under=AWAY)
shelf.faulty("saturates_at_448", "fnuz", says.UNSATURATED, KvCache(limit=448), on="e4m3fnuz")
shelf.faulty(
    "one_scale", "factor", "uses k_scale for v_scale", KvCache().rewired(lambda given: {"v_scale": given["k_scale"]})
)
shelf.faulty(
    "writes_padding", "sentinel", "takes a slot of -1 for the last one", KvCache(kept=lambda slots: slots >= -1)
)
shelf.faulty("cache_not_cleared", "memory", says.STALE_OUTPUT, KvCache(cache=torch.empty))
