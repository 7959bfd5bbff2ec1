"""AWQ layers, mixtures of them, and routing."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.layout import fields


def awq_columns(words: Tensor) -> Tensor:
    """A word's low half holds the even columns and its high half the odd ones."""
    return fields(words, 4).unflatten(-1, (words.shape[-1], 2, 4)).transpose(-1, -2).flatten(-3)


def _weights(weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """float32 `[in,out]`, which holds every weight exactly."""
    steps = awq_columns(weight).unflatten(0, (len(scales), -1)) - awq_columns(zeros)[:, None]
    return (steps * scales.float()[:, None]).flatten(0, 1)


def routes(ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert that is used, with its tokens and its place among each token's choices."""
    for expert in ids.unique().tolist():
        if expert >= 0:
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            yield expert, tokens, places


class AwqOps(Backend):
    @implements("awq_dequant")
    def awq_dequant(self, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return _weights(weight, scales, zeros).to(scales.dtype)

    @implements("awq_matmul")
    def awq_matmul(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return (x.float() @ _weights(weight, scales, zeros)).to(x.dtype)

    @implements("awq_expert_matmul")
    def awq_expert_matmul(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, topk_ids: Tensor) -> Tensor:
        y = x.new_zeros((*topk_ids.shape, scales.shape[-1]))
        for e, tokens, places in routes(topk_ids):
            y[tokens, places] = (x[tokens].float() @ _weights(weight[e], scales[e], zeros[e])).to(x.dtype)
        return y

    @implements("awq_moe")
    def awq_moe(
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
        expert_map: Tensor | None,
    ) -> Tensor:
        ids = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        y = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.float32)
        for e, tokens, places in routes(ids):
            gate, up = (x[tokens].float() @ _weights(w13[e], w13_scales[e], w13_zeros[e])).chunk(2, dim=1)
            down = (F.silu(gate) * up) @ _weights(w2[e], w2_scales[e], w2_zeros[e])
            y[tokens, places] = topk_weights[tokens, places, None] * down
        return y.sum(1).to(x.dtype)

    @implements("moe_topk")
    def moe_topk(self, x: Tensor, topk: int, renormalize: bool | None) -> tuple[Tensor, Tensor]:
        logits, ids = x.float().topk(topk)
        return logits.softmax(-1) if renormalize else x.float().softmax(-1).gather(1, ids), ids.int()


def _int4_packed(weight: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Tensor]:
    """torch's layout, where a weight is `(q - 8) * scale + offset`. In float32 that is exact."""
    wide = scales.float()
    return {
        "weight": torch.ops.aten._convert_weight_to_int4pack_for_cpu(awq_columns(weight).T.contiguous(), 1),
        "scales": torch.stack([wide, (8 - awq_columns(zeros)) * wide], dim=-1).contiguous(),
    }


class CpuAwqKernels(Backend):
    @implements("awq_matmul", group_size=[32, 64, 128], where="n % 16 == 0 and m > 0", prepare=_int4_packed)
    def int4pack_mm(self, x: Tensor, weight: Tensor, scales: Tensor, group_size: int) -> Tensor:
        y = torch.ops.aten._weight_int4pack_mm_for_cpu(x.float().contiguous(), weight, group_size, scales)
        return y.to(x.dtype)
