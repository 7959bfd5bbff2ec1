"""CUTLASS's grouped FP8 product, and the mixture of experts around it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels
from conformance.backends.vllm.experts import Gate, Routing
from conformance.backends.vllm.quantizers import HALVES, LEAST_TOKEN_SCALE, fp8_rows

_HARDWARE = "(sm==90 or sm==100)"
_COMMON: dict[str, Any] = {
    "format": ["e4m3fn"],
    "where": "m > 0 and n % 16 == 0 and k % 16 == 0 and experts <= 1024",
    "layouts": ["contiguous"],
}
# Up to this many rows the kernel exchanges its operands, and wants their sizes so.
_FEW_ROWS = 64


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
    """`starts` is int64, and also holds the end of the last group."""
    experts, n, k = b.shape
    # It gives the sizes of both products of a mixture. The second goes from its `n` to its `k`.
    unused, sizes = (starts.new_empty((experts, 3), dtype=torch.int32) for _ in range(2))
    kernels.get_cutlass_moe_mm_problem_sizes_from_expert_offsets(starts, unused, sizes, k, n, len(a) <= _FEW_ROWS)
    out, strides = a.new_empty((len(a), n), dtype=dtype), (starts.new_full((experts,), each) for each in (k, k, n))
    per_row = b_scale.shape[1] > 1
    kernels.cutlass_moe_mm(out, a, b, a_scale, b_scale, starts[:-1], sizes, *strides, per_row, per_row)
    return out


def _starts(offsets: Tensor) -> dict[str, Tensor]:
    return {"starts": F.pad(offsets.long(), (1, 0))}


def _routed(w13: Tensor, topk_ids: Tensor, expert_map: Tensor | None) -> dict[str, Routing]:
    return {"routing": Routing.of(topk_ids, len(w13), expert_map)}


def _permuted(q: Tensor, scale: Tensor, routing: Routing) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A row and a scale for each choice, sorted by expert; where each expert starts; and each choice's row."""
    ids, choices, topk = routing.ids, routing.ids.numel(), routing.ids.shape[1]
    rows, starts = q.new_empty((choices, q.shape[1])), ids.new_empty(routing.local_experts + 1, dtype=torch.int64)
    places, sources = torch.empty_like(ids), ids.new_full((choices,), choices)
    numbers = torch.arange(choices, dtype=torch.int32, device=ids.device).view_as(ids)
    counts = (routing.experts, routing.local_experts, topk)
    kernels.moe_permute(q, ids, numbers, routing.expert_map, *counts, rows, starts, places, sources)
    return rows, scale[sources.clamp(max=choices - 1) // topk] if scale.ndim > 1 else scale, starts, places.flatten()


class CutlassMoeKernels(Backend):
    @implements(
        "grouped_scaled_mm",
        granularity=["tensor", "token"],
        out_dtype=HALVES,
        numerics=Numerics(accumulator_bits=14),
        requires=kernels.needs("cutlass_moe_mm", hardware=_HARDWARE),
        prepare=_starts,
        **_COMMON,
    )
    def cutlass_grouped(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        starts: Tensor,
        out_dtype: torch.dtype,
        align: int | None,
    ) -> Tensor:
        return _product(a, a_scale, b, b_scale, starts, out_dtype)

    @implements(
        "moe",
        granularity=["tensor", "channel"],
        a_format=["e4m3fn"],
        dtype=HALVES,
        numerics=Numerics(intermediates="input", accumulator_bits=14, min_scale=LEAST_TOKEN_SCALE),
        requires=kernels.needs("cutlass_moe_mm", "moe_permute", "silu_and_mul_with_clamp", hardware=_HARDWARE),
        prepare=_routed,
        **_COMMON,
    )
    def cutlass_mixture(
        self,
        x: Tensor,
        w13: Tensor,
        w13_scale: Tensor,
        w2: Tensor,
        w2_scale: Tensor,
        topk_weights: Tensor,
        routing: Routing,
        x_scale: Tensor | None,
        hidden_scale: Tensor | None,
        activation: str,
        limit: float | None,
    ) -> Tensor:
        rows, scale, starts, places = _permuted(*fp8_rows(x, x_scale), routing)
        hidden = Gate(activation, limit)(_product(rows, scale, w13, w13_scale, starts, x.dtype))
        shares, out = _product(*fp8_rows(hidden, hidden_scale), w2, w2_scale, starts, x.dtype), torch.empty_like(x)
        kernels.moe_unpermute(shares, topk_weights, places, starts, topk_weights.shape[1], out)
        return out
