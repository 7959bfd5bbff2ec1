"""The mixture of experts through the Triton `fused_moe_kernel`, in its default tiles."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics
from conformance.backends.libraries import implements_each
from conformance.backends.vllm import kernels, sources
from conformance.backends.vllm.experts import SORTABLE, Gate, Order, Routing
from conformance.backends.vllm.quantizers import (
    FP8_MAX,
    LEAST_GROUP_AMAX,
    LEAST_POWER_SCALE,
    LEAST_TOKEN_SCALE,
    fp8_groups,
    fp8_rows,
)

_BLOCK = 128
_ARITHMETIC: dict[tuple[str, str], dict[str, Any]] = {
    ("e4m3fn", "tensor"): {"accumulator_bits": 14},
    ("e4m3fn", "channel"): {"accumulator_bits": 14, "min_scale": LEAST_TOKEN_SCALE},
    ("e4m3fn", "block"): {"accumulator_bits": 14, "promote_every": _BLOCK, "min_scale": LEAST_GROUP_AMAX / FP8_MAX},
    ("int8", "tensor"): {},
    ("int8", "channel"): {"min_scale": LEAST_GROUP_AMAX / 127, "ties": "away"},
    ("int8", "block"): {"min_scale": LEAST_GROUP_AMAX / 127},
}


def _quantized(
    x: Tensor, scale: Tensor | None, format: str, granularity: str, ue8m0: bool | None
) -> tuple[Tensor, Tensor]:
    if format != "int8":
        return fp8_groups(x, _BLOCK, ue8m0) if granularity == "block" else fp8_rows(x, scale)
    if granularity == "channel":
        q, scale = sources.int8_utils.per_token_quant_int8(x)
        return q, scale
    q = torch.empty_like(x, dtype=torch.int8)
    if scale is not None:
        kernels.static_scaled_int8_quant(q, x, scale, None)
        return q, scale.view(1)
    scale = x.new_empty((len(x), x.shape[1] // _BLOCK), dtype=torch.float32)
    kernels.per_token_group_quant_int8(x, q, scale, _BLOCK, LEAST_GROUP_AMAX, -128.0, 127.0)
    return q, scale


def _order(routing: Routing, block: int) -> Order:
    """Choices that are few beside the experts are not sorted: each has a tile to itself."""
    ids = routing.ids
    if routing.expert_map is None and 4 * ids.numel() <= routing.experts:
        return Order((None, ids.view(-1), ids.new_full((1,), ids.numel() * block)), block, is_whole=True)
    return routing.sorted(block)


def _planned(
    x: Tensor, w2: Tensor, topk_ids: Tensor, expert_map: Tensor | None, format: str, granularity: str
) -> dict[str, Any]:
    (experts, k, n), is_fp8 = w2.shape, format != "int8"
    block_shape = [_BLOCK, _BLOCK] if granularity == "block" else None
    sizes = (len(x), experts, n, k, topk_ids.shape[1])
    options = {
        "config": sources.fused_moe.get_default_config(*sizes, "fp8_w8a8" if is_fp8 else None, block_shape),
        "compute_type": getattr(sources.fused_moe.tl, str(x.dtype).removeprefix("torch.")),
        "use_fp8_w8a8": is_fp8,
        "use_int8_w8a8": not is_fp8,
        "use_int8_w8a16": False,
        "use_int4_w4a16": False,
        "per_channel_quant": granularity == "channel",
        "block_shape": block_shape,
    }
    return {"routing": Routing.of(topk_ids, experts, expert_map), "options": options}


def _declarations() -> Iterator[dict[str, Any]]:
    for (format, granularity), arithmetic in _ARITHMETIC.items():
        hardware, files = ("sm>=80", ["int8_utils"]) if format == "int8" else ("sm>=89", [])
        libraries = kernels.needs("moe_align_block_size", "silu_and_mul_with_clamp", hardware=hardware)
        step = _BLOCK if granularity == "block" else 1
        claims = {
            "format": [format],
            "a_format": [format],
            "granularity": [granularity],
            "where": f"m > 0 and n % {step} == 0 and k % {step} == 0 and {SORTABLE}",
            "layouts": ["contiguous"],
            "numerics": Numerics(intermediates="input", **arithmetic),
            "requires": f"{libraries} and {sources.needs('fused_moe', *files)}",
            "prepare": _planned,
        }
        yield {**claims, "ue8m0": [None]}
        if (format, granularity) == ("e4m3fn", "block"):
            powers: dict[str, Any] = {**arithmetic, "min_scale": LEAST_POWER_SCALE}
            yield {**claims, "ue8m0": [True], "numerics": Numerics(intermediates="input", **powers)}


class TritonMoeKernels(Backend):
    @implements_each("moe", _declarations())
    def triton_mixture(
        self,
        x: Tensor,
        w13: Tensor,
        w13_scale: Tensor,
        w13_bias: Tensor | None,
        w2: Tensor,
        w2_scale: Tensor,
        w2_bias: Tensor | None,
        topk_weights: Tensor,
        x_scale: Tensor | None,
        hidden_scale: Tensor | None,
        format: str,
        granularity: str,
        activation: str,
        limit: float | None,
        ue8m0: bool | None,
        weight_on_input: bool | None,
        routing: Routing,
        options: dict[str, Any],
    ) -> Tensor:
        order = _order(routing, options["config"]["BLOCK_SIZE_M"])

        def product(
            a: Tensor, static: Tensor | None, b: Tensor, b_scale: Tensor, bias: Tensor | None, *, weigh: bool
        ) -> Tensor:
            (q, a_scale), c = (
                _quantized(a, static, format, granularity, ue8m0),
                order.output(x, *routing.ids.shape, b.shape[1]),
            )
            b_scale = b_scale.flatten() if granularity == "tensor" else b_scale
            choices = (topk_weights, *order.tables, weigh, routing.ids.numel() // len(a))
            sources.fused_moe.invoke_fused_moe_triton_kernel(
                q, b, c, a_scale, b_scale, *choices, B_bias=bias, **options
            )
            return c

        both = product(x, x_scale, w13, w13_scale, w13_bias, weigh=bool(weight_on_input))
        hidden, out = Gate(activation, limit)(both.flatten(0, 1)), torch.empty_like(x)
        kernels.moe_sum(product(hidden, hidden_scale, w2, w2_scale, w2_bias, weigh=not weight_on_input), out)
        return out
