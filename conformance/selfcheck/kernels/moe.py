"""`moe`."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from conformance.backends.torch.weights import decoded
from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.fused import Gate, Quantizer
from conformance.selfcheck.kernels.steps import F32, Allocate, Stage, Step, same, staged
from conformance.selfcheck.kernels.sums import Dot, plain


@dataclass(frozen=True)
class AnyMoe(Block):
    """`served` picks which of an expert's (token, slot) pairs are computed.

    Attributes:
        first, second: The quantizers before the two products; None leaves one out.
        operands: The type in which dequantized operands are held.
        weighs: Where the router's weight is applied, if not where the op says.
    """

    stage: Stage = F32
    first: Quantizer | None = field(default_factory=Quantizer)
    second: Quantizer | None = field(default_factory=Quantizer)
    gate: Gate = field(default_factory=Gate)
    dot: Dot = plain
    operands: Stage = F32
    weighs: Literal["", "after the first product", "before the second quantizer", "before the bias"] = ""
    served: Step = same
    slots: Allocate = torch.zeros
    hidden: Step = same

    def __call__(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None, **options: Any
    ) -> Tensor:
        ids = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        slots, keep, held = (
            self.slots((*ids.shape, x.shape[1])),
            staged(self.stage, x.dtype),
            staged(self.operands, x.dtype),
        )
        place = self.weighs or ("input" if options["weight_on_input"] else "output")

        def project(
            a: Tensor, quantizer: Quantizer | None, given: str, layer: str, e: int, factor: Tensor | float = 1.0
        ) -> Tensor:
            parts = {part: options[f"{layer}_{part}"] for part in ("scale", "zero_point", "global_scale", "bias")}
            parts = {part: stack[e] for part, stack in parts.items() if stack is not None}
            bias, shared = (
                parts.pop("bias", 0),
                {name: options[name] for name in ("format", "group_size", "granularity")},
            )
            a = quantizer.there_and_back(a, x.dtype, options[given], options) if quantizer else a
            return keep(self.dot(held(a), held(decoded(options[layer][e], **shared, **parts))) * factor + bias)

        for e in ids[ids >= 0].unique().tolist():
            token, slot = self.served((ids == e).nonzero()).T
            at = {place: topk_weights[token, slot, None]}.get
            both = project(
                keep(x[token].float() * at("input", 1.0)),
                self.first,
                "x_scale",
                "w13",
                e,
                at("after the first product", 1.0),
            )
            hidden = keep(
                self.hidden(self.gate(both, options["activation"], options["limit"], keep))
                * at("before the second quantizer", 1.0)
            )
            slots[token, slot] = keep(
                project(hidden, self.second, "hidden_scale", "w2", e, at("before the bias", 1.0)) * at("output", 1.0)
            )
        return (keep(slots.sum(1)) * (options["routed_scale"] or 1)).to(x.dtype)

    def quantizing(self, **steps: Any) -> "AnyMoe":
        """With these steps in both quantizers."""
        return self.but(first=Quantizer(**steps), second=Quantizer(**steps))
