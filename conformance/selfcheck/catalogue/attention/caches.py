"""The writers of paged caches, and `indexer_logits`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch import AllTorchOps
from conformance.selfcheck.catalogue.declared import HOPPER
from conformance.selfcheck.catalogue.kit import Block, Numerics, Shelf, Step, s, says, sums, w
from conformance.selfcheck.shelf import Run

OPS = AllTorchOps()


def by_whole_pages(write: Run, *caches: str) -> Run:
    """It stores a page from a tile that it has cleared."""

    def run(**arguments: Any) -> Any:
        slots = arguments["slot_mapping"]
        for cache in (arguments[name] for name in caches):
            cache.view(torch.uint8)[slots[slots >= 0] // cache.shape[1]] = 0
        return write(**arguments)

    return run


def wrapping(cache: str) -> Any:
    return lambda given: {"slot_mapping": given["slot_mapping"] % given[cache].shape[:2].numel()}


def in_pages_of_16(arguments: dict[str, Any]) -> dict[str, Any]:
    slots, size = arguments["slot_mapping"], arguments["k_cache"].shape[1]
    return {"slot_mapping": torch.where(slots < 0, -1, slots // size * size + slots % min(size, 16))}


def rope_in_float16(**arguments: Any) -> None:
    rope = arguments["rope"].half().view(torch.bfloat16)
    OPS.mla_cache_quant(**dict[str, Any](arguments, rope=rope))


kv = Shelf("kv_cache_quant", api=2, page_size=[16, 48])
WRITE = OPS.kv_cache_quant
kv.legal("paged", WRITE)
kv.faulty("paged_wraps", "sentinel", "slot of -1 for the last one", w.rewired(WRITE, wrapping("k_cache")))
kv.faulty("paged_clears", "memory", "clears the slots", by_whole_pages(WRITE, "k_cache", "v_cache"))
kv.faulty("paged_by_16", "index", "only where page_size is 48", w.rewired(WRITE, in_pages_of_16))
kv.faulty(
    "paged_scales_swapped",
    "scale",
    "swaps k_scale_cache and v_scale_cache",
    w.rewired(WRITE, lambda given: {"k_scale_cache": given["v_scale_cache"], "v_scale_cache": given["k_scale_cache"]}),
)

mla = Shelf("mla_cache_quant")
mla.legal("plain", OPS.mla_cache_quant)
mla.legal("through_float16", w.given(OPS.mla_cache_quant, latent=s.to_f16), on="e4m3fn float16")
mla.faulty("wraps", "sentinel", "slot of -1 for the last one", w.rewired(OPS.mla_cache_quant, wrapping("cache")))
mla.faulty("clears", "memory", "clears the slots", by_whole_pages(OPS.mla_cache_quant, "cache"))
mla.faulty("multiplies", "scale", "multiplies by scale", w.given(OPS.mla_cache_quant, scale=torch.reciprocal))
mla.faulty("rope_in_float16", "codes", "stores the rotary part as float16", rope_in_float16, on="deepseek")


@dataclass(frozen=True)
class Indexer(Block):
    dot: sums.Dot = sums.plain
    before: Step = torch.relu
    after: Step = s.same

    def __call__(
        self, q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, **options: Any
    ) -> Tensor:
        scores = self.before(self.dot(q.float().flatten(0, 1), k.float())).unflatten(0, q.shape[:2])
        logits, keys = self.after((scores * weights[..., None]).sum(1)) * k_scale, torch.arange(len(k))
        outside = (keys < starts[:, None]) | (keys >= ends[:, None])
        return logits.where(~outside, -torch.inf if options["filled"] else torch.empty_like(logits))


indexer = Shelf("indexer_logits")
indexer.legal("plain", Indexer())
indexer.legal("hopper", Indexer(sums.truncating(14, 128)), numerics=HOPPER)
indexer.faulty("no_relu", "factor", "applies no ReLU", Indexer(before=s.same))
indexer.faulty("relu_after_the_sum", "factor", "ReLU after the sum", Indexer(before=s.same, after=torch.relu))
indexer.faulty("end_included", "mask", "takes ends for 1 more", Indexer().given(ends=lambda ends: ends + 1))
indexer.faulty(
    "start_of_a_tile", "mask", "start.*multiple of 4", Indexer().given(starts=lambda starts: starts // 4 * 4)
)
indexer.faulty(
    "last_key_unwritten", "tails", says.UNWRITTEN, Indexer().given(ends=lambda ends: ends - 1), filled=[False]
)
indexer.faulty(
    "scores_in_float16",
    "narrow",
    says.OVERFLOW,
    Indexer(before=lambda scores: s.to_f16(scores).relu()),
    numerics=Numerics(intermediates="bfloat16"),
)
kv.record(undiagnosed="paged_by_16 paged_scales_swapped")
mla.record(undiagnosed="rope_in_float16")
indexer.record(undiagnosed="relu_after_the_sum start_of_a_tile scores_in_float16")
