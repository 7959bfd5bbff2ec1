"""`awq_moe`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import silu

from conformance.selfcheck.kernels.steps import F32, Stage, Step, Store, cast, same, staged
from conformance.selfcheck.kernels.sums import Dot, plain

# The nibble that holds each of eight columns.
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def unpack(words: Tensor, nibbles: tuple[int, ...] = AWQ_NIBBLES) -> Tensor:
    return (words[..., None] >> 4 * torch.tensor(nibbles, dtype=torch.int32) & 15).flatten(-2).float()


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

    def __call__(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, keep: Step) -> Tensor:
        group = self.group(torch.arange(len(weight)), len(weight) // len(scales)).clamp(0, len(scales) - 1)
        matrix = self.decode(self.codes(weight), self.zeros(zeros)[group], self.scales(scales.float())[group])
        return self.dot(self.activations(x), keep(matrix).T)


@dataclass(frozen=True)
class Moe:
    """`served` picks which of an expert's (token, slot) pairs are computed, and `source` whose weights it uses."""

    first: Layer = field(default_factory=Layer)
    second: Layer = field(default_factory=Layer)
    stage: Stage = F32
    local: Callable[[Tensor, Tensor], Tensor] = lambda ids, table: torch.where(ids < 0, -1, table[ids])
    served: Step = same
    source: Callable[[int], int] = int
    gate: Step = silu
    hidden: Step = same
    weight_first: bool = False
    slots: Callable[[tuple[int, ...]], Tensor] = torch.zeros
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
