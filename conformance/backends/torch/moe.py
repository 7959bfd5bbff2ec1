"""Mixtures of experts in any format, their grouped products and their routers."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import implements
from conformance.backends.torch.awq import AwqOps, routes
from conformance.backends.torch.fused import gated, quantized
from conformance.backends.torch.gguf_blocks import decode
from conformance.backends.torch.layout import dequantized
from conformance.backends.torch.weights import decoded

_ACTIVATIONS = {"tensor": "tensor", "channel": "token", "block": "group"}


def _as_quantized(x: Tensor, given: Tensor | None, options: dict[str, Any]) -> Tensor:
    if not (name := options["a_format"]):
        return x
    granularity, is_global = _ACTIVATIONS.get(options["granularity"], "group"), name == "nvfp4"
    scales = {"global_scale" if is_global else "scale": given}
    q, scale = quantized(x, name, granularity, 128, options["scale_rule"], options["ue8m0"], None, **scales)
    return decoded(q, scale, name, global_scale=given if is_global else None, granularity=granularity)


def _projected(x: Tensor, layer: str, expert: int, options: dict[str, Any]) -> Tensor:
    parts = {part: options[f"{layer}_{part}"] for part in ("scale", "zero_point", "global_scale", "bias")}
    parts = {part: stack[expert] for part, stack in parts.items() if stack is not None}
    bias, shared = parts.pop("bias", 0), {name: options[name] for name in ("format", "group_size", "granularity")}
    return x @ decoded(options[layer][expert], **shared, **parts).T + bias


class MoeOps(AwqOps):
    @implements("moe")
    def moe(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None, **options: Any
    ) -> Tensor:
        ids = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        y = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.float32)
        for expert, tokens, places in routes(ids):
            weight = topk_weights[tokens, places, None]
            before, after = (weight, 1) if options["weight_on_input"] else (1, weight)
            both = _projected(
                _as_quantized(x[tokens].float() * before, options["x_scale"], options), "w13", expert, options
            )
            hidden = _as_quantized(
                gated(both, options["activation"], options["limit"]), options["hidden_scale"], options
            )
            y[tokens, places] = _projected(hidden, "w2", expert, options) * after
        return (y.sum(1) * (options["routed_scale"] or 1)).to(x.dtype)

    @implements("gguf_expert_matmul")
    def gguf_expert_matmul(
        self, x: Tensor, blocks: Tensor, topk_ids: Tensor, qtype: str, per_choice: bool | None
    ) -> Tensor:
        y = x.new_empty((*topk_ids.shape, blocks.shape[1]))
        for expert, tokens, places in routes(topk_ids):
            rows = x[tokens, places] if per_choice else x[tokens]
            y[tokens, places] = (rows.float() @ decode(blocks[expert], qtype).T).to(x.dtype)
        return y

    @implements("grouped_scaled_mm")
    def grouped_scaled_mm(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        offsets: Tensor,
        granularity: str,
        out_dtype: torch.dtype,
        masked: bool | None,
        align: int | None,
    ) -> Tensor:
        y, start = a.new_empty((*a.shape[:-1], b.shape[1]), dtype=out_dtype), 0
        for expert, end in enumerate(offsets.tolist()):
            rows = (expert, slice(end)) if masked else slice(start, end)
            scale = a_scale[rows] if granularity != "tensor" else a_scale[expert] if masked else a_scale
            left = dequantized(a[rows], scale, granularity.replace("block", "group"), 128)
            y[rows], start = left @ dequantized(b[expert], b_scale[expert], granularity, 128).T, end
        return y

    @implements("moe_topk")
    def moe_topk(
        self,
        x: Tensor,
        topk: int,
        renormalize: bool | None,
        scoring: str | None = None,
        bias: Tensor | None = None,
        groups: int | None = None,
        topk_groups: int | None = None,
        routed_scale: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not (scoring or groups or routed_scale) and bias is None:
            return super().moe_topk(x, topk, renormalize)
        scores = x.float().sigmoid() if scoring else x.float().softmax(1)
        keys = scores if bias is None else scores + bias
        if groups and topk_groups:
            grouped = keys.unflatten(1, (groups, keys.shape[1] // groups))
            best = grouped.topk(1 if bias is None else 2).values.sum(2).topk(topk_groups).indices
            closed = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
            keys = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        ids = keys.topk(topk).indices
        weights = scores.gather(1, ids)
        return (weights / weights.sum(1, keepdim=True) if renormalize else weights) * (routed_scale or 1), ids.int()
