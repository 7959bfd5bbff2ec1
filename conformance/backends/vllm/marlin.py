"""Marlin's layouts, and its calls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.backends.torch.awq import awq_columns
from conformance.backends.vllm import kernels

# vLLM's ids of scalar types: exponent bits, mantissa bits, signed, no Inf, and how NaN is written.
UINT4 = 4 << 8 | 1 << 50
E4M3FN = 4 | 3 << 8 | 1 << 16 | 1 << 49 | 2 << 50

FLOAT16: dict[str, Any] = {"dtype": ["float16"], "numerics": Numerics(intermediates="float16")}
BFLOAT16: dict[str, Any] = {"dtype": ["bfloat16"], "numerics": Numerics(intermediates="bfloat16")}

# vLLM's defaults: K is whole, parts are added in float32 and without atomics, and zero points are integers.
_FLAGS = (True, False, True, False)


def _words(nibbles: Tensor) -> Tensor:
    """The inverse of `awq_columns`. Marlin interleaves a word as AWQ does."""
    shifts = nibbles.new_tensor([0, 16, 4, 20, 8, 24, 12, 28])
    return (nibbles.unflatten(-1, (-1, 8)) << shifts).sum(-1, dtype=torch.int32)


def tiled(weight: Tensor) -> Tensor:
    """AWQ's `[K,N/8]` in tiles of 16 × 64, ordered as the threads of a warp read them."""
    k = len(weight)
    # Rows split as (half, pair, row of the pair) and columns as (quarter, half, column).
    tiles = awq_columns(weight).view(k // 16, 2, 4, 2, -1, 4, 2, 8)
    return _words(tiles.permute(0, 4, 7, 2, 5, 6, 1, 3).reshape(k // 16, -1))


def _repacked(weight: Tensor) -> Tensor:
    if kernels.has("awq_marlin_repack"):
        return kernels.awq_marlin_repack(weight, len(weight), 8 * weight.shape[1], 4, False)
    return tiled(weight)


def _by_thread(rows: Tensor) -> Tensor:
    return rows.reshape(-1, 8, 8).transpose(1, 2).reshape(rows.shape)


def scales(rows: Tensor) -> Tensor:
    """`[...,groups,N]` in Marlin's order, which is another if there is one group."""
    if rows.shape[-2] > 1:
        return _by_thread(rows)
    return rows.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(rows.shape)


@dataclass(frozen=True)
class Layer:
    """An AWQ layer, or a stack of them, as Marlin takes it."""

    weight: Tensor
    scales: Tensor
    zeros: Tensor

    @classmethod
    def of(cls, weight: Tensor, group_scales: Tensor, zeros: Tensor) -> "Layer":
        packed = _repacked(weight) if weight.ndim == 2 else torch.stack([_repacked(expert) for expert in weight])
        return cls(packed, scales(group_scales), _words(_by_thread(awq_columns(zeros))))


def locks(device: torch.device) -> Tensor:
    count = 4 * torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(count, dtype=torch.int32, device=device)


def product(
    x: Tensor, weight: Tensor, scale: Tensor, zeros: Tensor | None, bias: Tensor | None, lock: Tensor, kind: int
) -> Tensor:
    sizes = (len(x), scale.shape[-1], x.shape[1])
    return kernels.marlin_gemm(x, None, weight, bias, scale, None, None, zeros, None, None, lock, kind, *sizes, *_FLAGS)


@dataclass(frozen=True)
class Routing:
    """Which expert each (token, choice) goes to.

    Attributes:
        experts: How many ids there are, those that `expert_map` drops included.
        block: The rows of one tile.
    """

    ids: Tensor
    experts: int
    expert_map: Tensor | None
    block: int
    lock: Tensor

    @classmethod
    def of(cls, ids: Tensor, local_experts: int, expert_map: Tensor | None) -> "Routing":
        experts = local_experts if expert_map is None else len(expert_map)
        if bool((ids < 0).any()):  # vLLM has no id of -1, so it becomes one more expert that is not here
            here = torch.arange(experts).to(ids) if expert_map is None else expert_map
            ids, expert_map = ids.masked_fill(ids < 0, experts), torch.cat([here, ids.new_tensor([-1])])
            experts += 1
        block = next((rows for rows in (8, 16, 32, 48) if ids.numel() < 0.9 * rows * local_experts), 64)
        return cls(ids, experts, expert_map, block, locks(ids.device))

    def sorted(self) -> tuple[Tensor, Tensor, Tensor]:
        """The choices sorted by expert and padded to tiles, each tile's expert, and the padded length."""
        choices = self.ids.numel()
        most = choices + min(choices, self.experts) * (self.block - 1)
        order = self.ids.new_empty(most), self.ids.new_empty(-(-most // self.block)), self.ids.new_empty(1)
        kernels.moe_align_block_size(self.ids, self.experts, self.block, *order, self.expert_map)
        return order

    def product(self, x: Tensor, layer: Layer, order: tuple[Tensor, ...], weights: Tensor, *, weigh: bool) -> Tensor:
        """`[M·T,N]`, for `x` with a row for each token or for each choice."""
        choices, n = self.ids.numel(), layer.scales.shape[-1]
        out = x.new_empty((choices, n)) if self.expert_map is None else x.new_zeros((choices, n))
        operands = (x, out, layer.weight, None, layer.scales, None, None, layer.zeros, None, None, self.lock)
        routing = (*order, weights, self.block, choices // len(x), weigh)
        return kernels.moe_wna16_marlin_gemm(*operands, *routing, UINT4, len(x), n, x.shape[1], *_FLAGS, -1, -1, -1)
