"""The AWQ kernels, and Marlin on AWQ layers."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels, marlin
from conformance.backends.vllm.experts import Gate, Routing
from conformance.backends.vllm.marlin import Layer

_SPLIT_K = 8
_AWQ: dict[str, Any] = {"dtype": ["float16"], "layouts": ["contiguous"], "requires": kernels.needs("awq_gemm")}
_MARLIN: dict[str, Any] = {
    "group_size": [-1, 32, 64, 128],
    "where": "m > 0 and n % 64 == 0 and k % 128 == 0",
    "layouts": ["contiguous"],
}
_DENSE = {"requires": kernels.needs("marlin_gemm", hardware="sm>=80"), **_MARLIN}
_EXPERTS = {"requires": kernels.needs("moe_wna16_marlin_gemm", hardware="sm>=80"), **_MARLIN}
_MIXTURE = {"requires": kernels.needs("moe_wna16_marlin_gemm", "silu_and_mul", hardware="sm>=80"), **_MARLIN}


def _routed(dtype: str) -> dict[str, Any]:
    """Tokens are sorted by expert with atomics, so which tile holds one, and how its K is split, varies."""
    return {"dtype": [dtype], "numerics": Numerics(intermediates=dtype, deterministic=False)}


def _dense(weight: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Any]:
    return {"layer": Layer.of_awq(weight, scales, zeros), "locks": marlin.locks(weight.device)}


def _experts(weight: Tensor, scales: Tensor, zeros: Tensor, topk_ids: Tensor) -> dict[str, Any]:
    return {
        **_dense(weight, scales, zeros),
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
        "first": Layer.of_awq(w13, w13_scales, w13_zeros),
        "second": Layer.of_awq(w2, w2_scales, w2_zeros),
        "locks": marlin.locks(w13.device),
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
        return marlin.product(x, layer, locks)

    @implements("awq_expert_matmul", prepare=_experts, **_routed("float16"), **_EXPERTS)
    @implements("awq_expert_matmul", prepare=_experts, **_routed("bfloat16"), **_EXPERTS)
    def marlin_experts(self, x: Tensor, layer: Layer, locks: Tensor, routing: Routing, ones: Tensor) -> Tensor:
        return marlin.expert_product(x, layer, locks, marlin.order(routing), ones, weigh=False).unflatten(0, ones.shape)

    @implements("awq_moe", prepare=_mixture, **_routed("float16"), **_MIXTURE)
    @implements("awq_moe", prepare=_mixture, **_routed("bfloat16"), **_MIXTURE)
    def marlin_moe(
        self, x: Tensor, first: Layer, second: Layer, locks: Tensor, routing: Routing, topk_weights: Tensor
    ) -> Tensor:
        return marlin.mixture(x, first, second, locks, routing, topk_weights, Gate("silu"))
