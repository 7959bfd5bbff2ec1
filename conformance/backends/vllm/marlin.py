"""Marlin's layouts, and its calls."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.backends.torch.awq import awq_columns
from conformance.backends.torch.layout import fields
from conformance.backends.vllm import kernels
from conformance.backends.vllm.experts import Gate, Order, Routing

# vLLM's ids of scalar types: exponent bits, mantissa bits, signed, bias, no Inf, and how NaN is written.
UINT4 = 4 << 8 | 1 << 50
E4M3FN = 4 | 3 << 8 | 1 << 16 | 1 << 49 | 2 << 50
_E2M1 = 2 | 1 << 8 | 1 << 16 | 1 << 49
KINDS = {
    "uint4": UINT4,
    "uint4b8": UINT4 | 8 << 17,
    "uint8b128": 8 << 8 | 128 << 17 | 1 << 50,
    "mxfp4": _E2M1,
    "nvfp4": _E2M1,
}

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
    return _tiled_codes(awq_columns(weight))


def _tiled_codes(codes: Tensor) -> Tensor:
    k = len(codes)
    # Rows split as (half, pair, row of the pair) and columns as (quarter, half, column).
    tiles = codes.reshape(k // 16, 2, 4, 2, -1, 4, 2, 8)
    return _words(tiles.permute(0, 4, 7, 2, 5, 6, 1, 3).reshape(k // 16, -1))


def _repacked(weight: Tensor) -> Tensor:
    if kernels.has("awq_marlin_repack"):
        return kernels.awq_marlin_repack(weight, len(weight), 8 * weight.shape[1], 4, False)
    return tiled(weight)


def repacked_rows(weight: Tensor, bits: int) -> Tensor:
    """`[N,K]`, with each row a stream of codes, in Marlin's tiles."""
    words = weight.view(torch.int32)
    if bits == 4 and not kernels.has("gptq_marlin_repack"):
        return _tiled_codes(fields(words, 4).T)
    n, k = len(words), words.shape[1] * 32 // bits
    return kernels.gptq_marlin_repack(words.T.contiguous(), words.new_empty(0), k, n, bits, False)


def _by_thread(rows: Tensor) -> Tensor:
    return rows.reshape(-1, 8, 8).transpose(1, 2).reshape(rows.shape)


def scales(rows: Tensor) -> Tensor:
    """`[...,groups,N]` in Marlin's order, which is another if there is one group."""
    if rows.shape[-2] > 1:
        return _by_thread(rows)
    return rows.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(rows.shape)


def biases(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else scales(bias.unsqueeze(-2)).squeeze(-2)


def _byte_scales(rows: Tensor) -> Tensor:
    """Scales of one byte also have the middle two of each four exchanged."""
    return scales(rows).reshape(-1, 2, 2).transpose(1, 2).reshape(rows.shape)


def _nvfp4_scales(rows: Tensor, global_scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The block scales as unsigned E5M3, and the global scales, which make up for all shifts of exponents.

    As vLLM does, it moves the greatest block scale up to the top binade for bfloat16, and drops those left subnormal.
    """
    wide, is_half = rows.float(), dtype == torch.float16
    greatest = float(wide.max())
    factor = 1.0 if is_half or not greatest > 0 else 2.0 ** math.floor(math.log2(448 / greatest))
    halves = (wide * (128 * factor)).half()
    codes = (halves.masked_fill(halves < 2, 0).view(torch.int16) >> 7).byte()
    return _byte_scales(codes).view(rows.dtype), global_scale.flatten() * 2.0 ** (7 if is_half else 119) / factor


@dataclass(frozen=True)
class Layer:
    """A layer, or a stack of them, as Marlin takes it."""

    kind: int
    weight: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    bias: Tensor | None = None
    global_scale: Tensor | None = None

    @classmethod
    def of_awq(cls, weight: Tensor, group_scales: Tensor, zeros: Tensor) -> "Layer":
        packed = _repacked(weight) if weight.ndim == 2 else torch.stack([_repacked(expert) for expert in weight])
        return cls(UINT4, packed, scales(group_scales), _words(_by_thread(awq_columns(zeros))))

    @classmethod
    def of(
        cls,
        format: str,
        dtype: torch.dtype,
        weight: Tensor,
        scale: Tensor,
        zero_point: Tensor | None,
        global_scale: Tensor | None,
        bias: Tensor | None,
    ) -> "Layer":
        """From the arguments of `weight_matmul`, for activations of `dtype`."""
        bits = 8 if format == "uint8b128" else 4
        packed = (
            repacked_rows(weight, bits) if weight.ndim == 2 else torch.stack([repacked_rows(w, bits) for w in weight])
        )
        if global_scale is not None:
            scale, global_scale = _nvfp4_scales(scale.mT, global_scale, dtype)
        else:
            scale = _byte_scales(scale.mT).view(torch.float8_e8m0fnu) if format == "mxfp4" else scales(scale.mT)
        zeros = None if zero_point is None else _words(_by_thread(zero_point.mT)).contiguous()
        return cls(KINDS[format], packed, scale.contiguous(), zeros, biases(bias), global_scale)

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        """With no scales of activations, and no order of groups."""
        return self.weight, self.bias, self.scales, None, self.global_scale, self.zeros, None, None


def locks(device: torch.device) -> Tensor:
    count = 4 * torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(count, dtype=torch.int32, device=device)


def product(x: Tensor, layer: Layer, lock: Tensor) -> Tensor:
    sizes = (len(x), layer.scales.shape[-1], x.shape[1])
    return kernels.marlin_gemm(x, None, *layer.operands, lock, layer.kind, *sizes, *_FLAGS)


def order(routing: Routing) -> Order:
    """In the least tiles that an expert's share of the choices fits."""
    share = routing.ids.numel() / routing.local_experts
    return routing.sorted(next((rows for rows in (8, 16, 32, 48) if share < 0.9 * rows), 64))


def expert_product(x: Tensor, layer: Layer, lock: Tensor, order: Order, weights: Tensor, *, weigh: bool) -> Tensor:
    """`[M·T,N]`, for `x` with a row for each token or for each choice."""
    choices, n = weights.numel(), layer.scales.shape[-1]
    routing = (*order.tables, weights, order.block, choices // len(x), weigh)
    operands, sizes = (x, order.output(x, choices, n), *layer.operands, lock), (len(x), n, x.shape[1])
    return kernels.moe_wna16_marlin_gemm(*operands, *routing, layer.kind, *sizes, *_FLAGS, -1, -1, -1)


def mixture(
    x: Tensor, first: Layer, second: Layer, lock: Tensor, routing: Routing, weights: Tensor, gate: Gate
) -> Tensor:
    sorted_ = order(routing)
    hidden = gate(expert_product(x, first, lock, sorted_, weights, weigh=False))
    return expert_product(hidden, second, lock, sorted_, weights, weigh=True).unflatten(0, weights.shape).sum(1)
