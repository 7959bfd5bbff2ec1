"""AWQ layers, mixtures of them, and routing."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.layout import fields


def awq_columns(words: Tensor) -> Tensor:
    """A word's low half holds the even columns and its high half the odd ones."""
    return fields(words, 4).unflatten(-1, (words.shape[-1], 2, 4)).transpose(-1, -2).flatten(-3)


def _nibbles(words: Tensor) -> Tensor:
    """In each row the low nibbles of all bytes, and then the high ones. No other order is as quick to unpack."""
    pairs = (words if words.stride(-1) == 1 else words.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
    return torch.cat([pairs & 15, pairs >> 4], dim=-1).view(torch.int8)


@cache
def _orders(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The column that each place of `_nibbles` holds, and the place of each column."""
    columns = torch.arange(n, device=device).view(-1, 2, 2, 2).permute(2, 0, 3, 1).flatten()
    return columns, columns.argsort()


class _Layers:
    """One layer, or one for each expert."""

    def __init__(self, weight: Tensor, scales: Tensor, zeros: Tensor) -> None:
        self._groups, self._n = scales.shape[-2:]
        self._columns, self._places = _orders(self._n, scales.device)
        if weight.ndim == 2:
            weight, scales, zeros = weight[None], scales[None], zeros[None]
        self._weight, self._scales, self._zeros = weight, scales[:, :, None], zeros[:, :, None]
        self._columns = self._columns.expand(self._groups, 1, self._n)

    def _unordered(self, expert: int) -> Tensor:
        """float32 `[in,out]`, which holds every weight exactly."""
        steps = _nibbles(self._weight[expert]).view(self._groups, -1, self._n)
        scales = self._scales[expert].float().gather(2, self._columns)
        return steps.sub_(_nibbles(self._zeros[expert])).float().mul_(scales).flatten(0, 1)

    def _ordered(self, matrix: Tensor) -> Tensor:
        return matrix.gather(1, self._places.expand(matrix.shape))

    def weights(self) -> Tensor:
        return self._ordered(self._unordered(0))

    def product(self, x: Tensor, expert: int = 0) -> Tensor:
        return self._ordered(x @ self._unordered(expert))


def routes(ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert that is used, with its tokens and its place among each token's choices."""
    for expert in ids.unique().tolist():
        if expert >= 0:
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            yield expert, tokens, places


class AwqOps(Backend):
    @implements("awq_dequant")
    def awq_dequant(self, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return _Layers(weight, scales, zeros).weights().to(scales.dtype)

    @implements("awq_matmul")
    def awq_matmul(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return _Layers(weight, scales, zeros).product(x.float()).to(x.dtype)

    @implements("awq_expert_matmul")
    def awq_expert_matmul(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, topk_ids: Tensor) -> Tensor:
        y, layers = x.new_zeros((*topk_ids.shape, scales.shape[-1])), _Layers(weight, scales, zeros)
        for e, tokens, places in routes(topk_ids):
            y[tokens, places] = layers.product(x.index_select(0, tokens).float(), e).to(x.dtype)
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
        wide, first, second = x.float(), _Layers(w13, w13_scales, w13_zeros), _Layers(w2, w2_scales, w2_zeros)
        for e, tokens, places in routes(ids):
            gate, up = first.product(wide.index_select(0, tokens), e).chunk(2, dim=1)
            y[tokens, places] = topk_weights[tokens, places, None] * second.product(F.silu(gate) * up, e)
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
