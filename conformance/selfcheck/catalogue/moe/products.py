"""The products with one matrix for each expert: `grouped_scaled_mm` and `gguf_expert_matmul`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch.gguf_blocks import decode
from conformance.backends.torch.layout import dequantized
from conformance.selfcheck.catalogue.declared import HOPPER
from conformance.selfcheck.catalogue.kit import Block, Numerics, Shelf, Step, ix, s, says, sums
from conformance.selfcheck.catalogue.matmul.weights import in_int8


@dataclass(frozen=True)
class Grouped(Block):
    """`stop` is where a group's rows are taken to end, given where they start and do end."""

    dot: sums.Dot = sums.plain
    stop: Callable[[int, int], int] = lambda start, end: end
    skips_empty: bool = False

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        offsets: Tensor,
        granularity: str,
        out_dtype: torch.dtype,
        masked: bool | None,
        **_: Any,
    ) -> Tensor:
        y, start, skipped = torch.empty((*a.shape[:-1], b.shape[1]), dtype=out_dtype), 0, 0
        for e, end in enumerate(offsets.tolist()):
            own, own_scale, out = (a[e], a_scale[e], y[e]) if masked else (a, a_scale, y)
            rows, source = slice(start, self.stop(start, end)), e - skipped
            left = dequantized(own, own_scale, granularity.replace("block", "group"), 128)[rows]
            if len(left):
                out[rows] = self.dot(left, dequantized(b[source], b_scale[source], granularity, 128))
            start, skipped = 0 if masked else end, skipped + (self.skips_empty and end == start)
        return y


def by_tiles(start: int, end: int) -> int:
    return end + (start - end) % 16


grouped = Shelf("grouped_scaled_mm")
grouped.legal("plain", Grouped())
grouped.legal("hopper", Grouped(sums.truncating(14, 128)), on="e4m3fn", numerics=HOPPER)
grouped.legal("whole_tiles", Grouped(stop=by_tiles), masked=[True])
grouped.faulty("skips_empty_groups", "index", "after an empty group", Grouped(skips_empty=True))
grouped.faulty("first_scale", "index", "takes b_scale from the first expert", Grouped().given(b_scale=ix.clamped(0, 0)))
grouped.faulty("lone_row", "tails", says.UNWRITTEN, Grouped(stop=lambda start, end: end - ((end - start) % 16 == 1)))
grouped.faulty("one_tile_a_group", "tails", says.UNWRITTEN, Grouped(stop=lambda start, end: min(end, start + 128)))
grouped.faulty("offsets_in_int16", "index", says.UNWRITTEN, Grouped().given(offsets=lambda ends: ends.clamp_max(32767)))
grouped.record(undiagnosed="first_scale")


@dataclass(frozen=True)
class MulMatId(Block):
    activations: Step = s.same
    served: Step = s.same

    def __call__(self, x: Tensor, blocks: Tensor, topk_ids: Tensor, qtype: str, per_choice: bool | None) -> Tensor:
        y = x.new_empty((*topk_ids.shape, blocks.shape[1]))
        for e in topk_ids.unique().tolist():
            token, slot = self.served((topk_ids == e).nonzero()).T
            rows = self.activations((x[token, slot] if per_choice else x[token]).float())
            y[token, slot] = (rows @ decode(blocks[e], qtype).T).to(x.dtype)
        return y


ids = Shelf("gguf_expert_matmul", qtype=["Q4_0", "Q4_K", "MXFP4"])
ids.legal("plain", MulMatId())
ids.legal("int8_activations", MulMatId(in_int8), numerics=Numerics(activation_block=32))
ids.faulty(
    "broadcasts",
    "index",
    "first row of x for all",
    MulMatId().given(x=lambda x: x[:, :1].expand_as(x) if x.ndim > 2 else x),
)
ids.faulty("byte_ids", "index", "holds topk_ids in uint8", MulMatId().given(topk_ids=lambda chosen: chosen % 256))
ids.faulty("rows_an_expert", "tails", says.UNWRITTEN, MulMatId(served=lambda pairs: pairs[:4096]))
ids.faulty(
    "sorted_choices",
    "index",
    "sorts a token's experts",
    MulMatId().given(topk_ids=lambda chosen: chosen.sort(1).values),
)
