"""The AWQ kernels, Marlin and routing."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels, marlin
from conformance.backends.vllm.marlin import Layer, Routing

_SPLIT_K = 8
_AWQ: dict[str, Any] = {"dtype": ["float16"], "layouts": ["contiguous"], "requires": kernels.needs("awq_gemm")}
_MARLIN: dict[str, Any] = {
    "group_size": [-1, 32, 64, 128],
    "where": "m > 0 and n % 64 == 0 and k % 128 == 0",
    "layouts": ["contiguous"],
}
_DENSE = {"requires": kernels.needs("marlin_gemm", hardware="sm>=80"), **_MARLIN}
_EXPERTS = {"requires": kernels.needs("topk_softmax", hardware="sm>=80"), **_MARLIN}
_MIXTURE = {"requires": kernels.needs("topk_softmax", "awq_gemm", hardware="sm>=80"), **_MARLIN}


def _routed(dtype: str) -> dict[str, Any]:
    """Tokens are sorted by expert with atomics, so which tile holds one, and how its K is split, varies."""
    return {"dtype": [dtype], "numerics": Numerics(intermediates=dtype, deterministic=False)}


def _dense(weight: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Any]:
    return {"layer": Layer.of(weight, scales, zeros), "locks": marlin.locks(weight.device)}


def _experts(weight: Tensor, scales: Tensor, zeros: Tensor, topk_ids: Tensor) -> dict[str, Any]:
    return {
        "layer": Layer.of(weight, scales, zeros),
        "routing": Routing.of(topk_ids, len(weight), None),
        "ones": torch.ones_like(topk_ids, dtype=torch.float32),
    }


def _mixture(
    w13: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
) -> dict[str, Any]:
    return {
        "first": Layer.of(w13, w13_scales, w13_zeros),
        "second": Layer.of(w2, w2_scales, w2_zeros),
        "routing": Routing.of(topk_ids, len(w13), expert_map),
    }


class AwqKernels(Backend):
    @implements("awq_dequant", where="n % 64 == 0 and k % 8 == 0", **_AWQ)
    def awq_dequantize(self, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return kernels.awq_dequantize(weight, scales, zeros, 0, 0, 0)

    @implements(
        "awq_matmul",
        group_size=[32, 64, 128],
        where="m > 0 and n % 64 == 0 and n % group_size == 0",
        numerics=Numerics(intermediates="float16", split_k=_SPLIT_K),
        **_AWQ,
    )
    def awq_gemm(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return kernels.awq_gemm(x, weight, scales, zeros, _SPLIT_K)

    @implements("awq_matmul", prepare=_dense, **marlin.FLOAT16, **_DENSE)
    @implements("awq_matmul", prepare=_dense, **marlin.BFLOAT16, **_DENSE)
    def marlin_gemm(self, x: Tensor, layer: Layer, locks: Tensor) -> Tensor:
        return marlin.product(x, layer.weight, layer.scales, layer.zeros, None, locks, marlin.UINT4)

    @implements("awq_expert_matmul", prepare=_experts, **_routed("float16"), **_EXPERTS)
    @implements("awq_expert_matmul", prepare=_experts, **_routed("bfloat16"), **_EXPERTS)
    def marlin_experts(self, x: Tensor, layer: Layer, routing: Routing, ones: Tensor) -> Tensor:
        return routing.product(x, layer, routing.sorted(), ones, weigh=False).unflatten(0, ones.shape)

    @implements("awq_moe", prepare=_mixture, **_routed("float16"), **_MIXTURE)
    @implements("awq_moe", prepare=_mixture, **_routed("bfloat16"), **_MIXTURE)
    def marlin_moe(self, x: Tensor, first: Layer, second: Layer, routing: Routing, topk_weights: Tensor) -> Tensor:
        order = routing.sorted()
        hidden = routing.product(x, first, order, topk_weights, weigh=False)
        activated = x.new_empty((len(hidden), hidden.shape[1] // 2))
        kernels.silu_and_mul(activated, hidden)
        return routing.product(activated, second, order, topk_weights, weigh=True).unflatten(0, (len(x), -1)).sum(1)

    @implements("moe_topk", where="m > 0", layouts=["contiguous"], requires=kernels.needs("topk_softmax"))
    def topk_softmax(self, x: Tensor, topk: int, renormalize: bool | None) -> tuple[Tensor, Tensor]:
        weights, ids = (x.new_empty((len(x), topk), dtype=dtype) for dtype in (torch.float32, torch.int32))
        kernels.topk_softmax(weights, ids, torch.empty_like(ids), x, bool(renormalize), None)
        return weights, ids
