"""Weight-only products and mixtures of experts, through Marlin and Machete."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import implements_each
from conformance.backends.vllm import kernels, marlin
from conformance.backends.vllm.experts import SORTABLE, Gate, Routing
from conformance.backends.vllm.marlin import Layer
from conformance.backends.vllm.quantizers import HALVES

_TILES = "m > 0 and n % 64 == 0 and k % 128 == 0"
_ROUNDINGS: dict[str, Any] = {"intermediates": "input", "bias_after_rounding": True}


def _formats(integers: list[str], *, deterministic: bool, **common: Any) -> list[dict[str, Any]]:
    """Marlin makes an MX scale into the exponent of a bfloat16."""
    plain, mx = (Numerics(**_ROUNDINGS, deterministic=deterministic, e8m0_zero=zero) for zero in (False, True))
    common |= {"layouts": ["contiguous"]}
    return [
        {
            "format": [*integers, "nvfp4"],
            "group_size": [None, 32, 64, 128],
            "dtype": HALVES,
            "numerics": plain,
            **common,
        },
        {"format": ["mxfp4"], "dtype": ["bfloat16"], "numerics": mx, **common},
    ]


def _for_marlin(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    format: str,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
) -> dict[str, Any]:
    layer = Layer.of(format, x.dtype, weight, scale, zero_point, global_scale, bias)
    return {"layer": layer, "locks": marlin.locks(x.device)}


def _for_marlin_moe(
    x: Tensor,
    format: str,
    w13: Tensor,
    w13_scale: Tensor,
    w13_zero_point: Tensor | None,
    w13_global_scale: Tensor | None,
    w13_bias: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor,
    w2_zero_point: Tensor | None,
    w2_global_scale: Tensor | None,
    w2_bias: Tensor | None,
    topk_ids: Tensor,
    expert_map: Tensor | None,
) -> dict[str, Any]:
    return {
        "first": Layer.of(format, x.dtype, w13, w13_scale, w13_zero_point, w13_global_scale, w13_bias),
        "second": Layer.of(format, x.dtype, w2, w2_scale, w2_zero_point, w2_global_scale, w2_bias),
        "locks": marlin.locks(x.device),
        "routing": Routing.of(topk_ids, len(w13), expert_map),
    }


def _for_machete(x: Tensor, weight: Tensor, scale: Tensor, format: str, zero_point: Tensor | None) -> dict[str, Any]:
    """A zero point becomes an offset, in the type of the scales."""
    return {
        "weight": kernels.machete_prepack_B(weight.view(torch.int32).T, x.dtype, marlin.KINDS[format], x.dtype),
        "scale": scale.T.contiguous(),
        "offsets": None if zero_point is None else (-scale * zero_point.to(scale.dtype)).T.contiguous(),
    }


_DENSE = _formats(
    ["uint4b8", "uint8b128", "uint4"],
    deterministic=True,
    where=_TILES,
    requires=kernels.needs("marlin_gemm", "gptq_marlin_repack", hardware="sm>=80"),
    prepare=_for_marlin,
)
_MIXTURES = _formats(
    ["uint4b8", "uint4"],
    deterministic=False,
    where=f"{_TILES} and n % group_size == 0 and {SORTABLE}",
    requires=kernels.needs("moe_wna16_marlin_gemm", "silu_and_mul_with_clamp", hardware="sm>=80"),
    prepare=_for_marlin_moe,
)


class WeightKernels(Backend):
    @implements_each("weight_matmul", _DENSE)
    def marlin_weights(self, x: Tensor, layer: Layer, locks: Tensor, group_size: int | None) -> Tensor:
        return marlin.product(x, layer, locks)

    @implements(
        "weight_matmul",
        format=["uint4b8", "uint8b128", "uint4"],
        group_size=[None, 64, 128],
        dtype=HALVES,
        where="m > 0 and n % 128 == 0 and k % 64 == 0 and k % group_size == 0",
        layouts=["contiguous"],
        numerics=Numerics(**_ROUNDINGS),
        requires=kernels.needs("machete_mm", hardware="sm==90"),
        prepare=_for_machete,
    )
    def machete(
        self,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        offsets: Tensor | None,
        format: str,
        group_size: int | None,
        bias: Tensor | None,
    ) -> Tensor:
        y = kernels.machete_mm(
            x, weight, marlin.KINDS[format], None, scale, offsets, group_size or -1, None, None, None
        )
        return y if bias is None else y.add_(bias)

    @implements_each("moe", _MIXTURES)
    def marlin_mixture(
        self,
        x: Tensor,
        first: Layer,
        second: Layer,
        locks: Tensor,
        routing: Routing,
        topk_weights: Tensor,
        group_size: int | None,
        activation: str,
        limit: float | None,
    ) -> Tensor:
        return marlin.mixture(x, first, second, locks, routing, topk_weights, Gate(activation, limit))
