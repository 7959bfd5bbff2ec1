"""AWQ's decoder and products, and `awq_moe`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.steps import F32, Allocate, Binary, Stage, Step, Store, cast, same, staged
from conformance.selfcheck.kernels.sums import Dot, plain

# The nibble that holds each of eight columns.
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def unpack(words: Tensor, nibbles: tuple[int, ...] = AWQ_NIBBLES) -> Tensor:
    return (words[..., None] >> 4 * torch.tensor(nibbles, dtype=torch.int32) & 15).flatten(-2).float()


def plain_order(words: Tensor) -> Tensor:
    return unpack(words, tuple(range(8)))


def folded_in_half(q: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    return (q * scale - (zero * scale).half()).half().float()


@dataclass(frozen=True)
class Layer:
    """One expert's projection. `group` gives each input row its group."""

    codes: Step = unpack
    zeros: Step = unpack
    scales: Step = same
    group: Callable[[Tensor, int], Tensor] = lambda row, size: row // size
    decode: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda q, zero, scale: (q - zero) * scale
    activations: Step = same
    dot: Dot = plain

    def matrix(self, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        group = self.group(torch.arange(len(weight)), len(weight) // len(scales)).clamp(0, len(scales) - 1)
        return self.decode(self.codes(weight), self.zeros(zeros)[group], self.scales(scales.float())[group])

    def __call__(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, keep: Step) -> Tensor:
        return self.dot(self.activations(x), keep(self.matrix(weight, scales, zeros)).T)


@dataclass(frozen=True)
class Awq:
    """`served` picks which of an expert's (token, slot) pairs are computed."""

    layer: Layer = field(default_factory=Layer)
    stage: Stage = F32
    store: Store = cast
    served: Step = same
    buffer: Allocate = torch.zeros

    def dequant(self, weight: Tensor, scales: Tensor, zeros: Tensor, **_: object) -> Tensor:
        return self.store(self.layer.matrix(weight, scales, zeros), scales.dtype)

    def matmul(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, **_: object) -> Tensor:
        return self.store(self.layer(x.float(), weight, scales, zeros, staged(self.stage, x.dtype)), x.dtype)

    def experts(
        self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, topk_ids: Tensor, **_: object
    ) -> Tensor:
        out = self.buffer((*topk_ids.shape, scales.shape[-1])).to(x.dtype)
        for e in topk_ids[topk_ids >= 0].unique().tolist():
            token, slot = self.served((topk_ids == e).nonzero()).T
            out[token, slot] = self.matmul(x[token], weight[e], scales[e], zeros[e])
        return out


@dataclass(frozen=True)
class Moe(Block):
    """`served` picks which of an expert's (token, slot) pairs are computed, and `source` whose weights it uses."""

    first: Layer = field(default_factory=Layer)
    second: Layer = field(default_factory=Layer)
    stage: Stage = F32
    local: Binary = lambda ids, table: torch.where(ids < 0, -1, table[ids])
    served: Step = same
    source: Callable[[int], int] = int
    gate: Step = silu
    hidden: Step = same
    weight_first: bool = False
    slots: Allocate = torch.zeros
    combine: Step = lambda slots: slots.sum(1)
    store: Store = cast

    def __call__(
        self,
        x: Tensor,
        w13: Tensor,
        w13_scales: Tensor,
        w13_zeros: Tensor,
        w2: Tensor,
        w2_scales: Tensor,
        w2_zeros: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        group_size: int,
        expert_map: Tensor | None,
    ) -> Tensor:
        keep = staged(self.stage, x.dtype)
        ids = topk_ids if expert_map is None else self.local(topk_ids, expert_map)
        slots = self.slots((*ids.shape, x.shape[1]))
        for expert in ids[ids >= 0].unique().tolist():
            token, slot = self.served((ids == expert).nonzero()).T
            e, weight = self.source(expert), topk_weights[token, slot, None]
            gate, up = keep(self.first(x[token].float(), w13[e], w13_scales[e], w13_zeros[e], keep)).chunk(2, -1)
            hidden = self.hidden(keep(self.gate(gate)) * up)
            hidden = keep(hidden * weight if self.weight_first else hidden)
            out = keep(self.second(hidden, w2[e], w2_scales[e], w2_zeros[e], keep))
            slots[token, slot] = out if self.weight_first else keep(out * keep(weight))
        return self.store(self.combine(slots), x.dtype)

    def layers(self, **steps: Any) -> "Moe":
        """With these steps in both projections."""
        return self.but(first=Layer(**steps), second=Layer(**steps))


def both(layer: Layer, **steps: Any) -> Moe:
    return Moe(layer, layer, **steps)
