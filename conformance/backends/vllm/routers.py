"""The choice of experts."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels

_UNGROUPED: dict[str, Any] = {"where": "m > 0", "layouts": ["contiguous"]}


def _chosen(
    kernel: Any, x: Tensor, topk: int, renormalize: bool | None, bias: Tensor | None, routed_scale: float | None
) -> tuple[Tensor, Tensor]:
    weights, ids = (x.new_empty((len(x), topk), dtype=dtype) for dtype in (torch.float32, torch.int32))
    kernel(weights, ids, torch.empty_like(ids), x, bool(renormalize), bias)
    return weights.mul_(routed_scale) if routed_scale else weights, ids


class RouterKernels(Backend):
    @implements("moe_topk", requires=kernels.needs("topk_softmax"), **_UNGROUPED)
    def topk_softmax(
        self, x: Tensor, topk: int, renormalize: bool | None, bias: Tensor | None, routed_scale: float | None
    ) -> tuple[Tensor, Tensor]:
        return _chosen(kernels.topk_softmax, x, topk, renormalize, bias, routed_scale)

    @implements("moe_topk", scoring=["sigmoid"], requires=kernels.needs("topk_sigmoid"), **_UNGROUPED)
    def topk_sigmoid(
        self, x: Tensor, topk: int, renormalize: bool | None, bias: Tensor | None, routed_scale: float | None
    ) -> tuple[Tensor, Tensor]:
        return _chosen(kernels.topk_sigmoid, x, topk, renormalize, bias, routed_scale)

    @implements(
        "moe_topk",
        bias=[True],
        groups=range(1, 33),
        where="m > 0 and topk <= 32",
        layouts=["contiguous"],
        numerics=Numerics(intermediates="input"),
        requires=kernels.needs("grouped_topk", hardware="sm>=80"),
    )
    def grouped_topk(
        self,
        x: Tensor,
        topk: int,
        renormalize: bool | None,
        scoring: str | None,
        bias: Tensor,
        groups: int,
        topk_groups: int,
        routed_scale: float | None,
    ) -> Any:
        scores, sigmoid = (x, 1) if scoring else (x.softmax(1), 0)
        return kernels.grouped_topk(
            scores, groups, topk_groups, topk, bool(renormalize), routed_scale or 1.0, bias, sigmoid
        )
