"""A stack of experts as the arguments of one kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.models.operands import Operand, Toolkit
from conformance.models.plan import Plan
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.schemes import Scheme, Spec

Stack = Sequence[Sequence[Layer]]
# How `moe` quantizes activations beside 8-bit weights of each granularity and group size, and beside FP4.
_PARTNERS = {
    ("tensor", None): Spec("", "tensor", static=True),
    ("channel", None): Spec("", "token"),
    ("block", 128): Spec("", "group", 128),
}
_FP4_PARTNERS = {"mxfp4": (None, "mxfp4", "mxfp8_e4m3"), "nvfp4": (None, "nvfp4")}


@dataclass(frozen=True)
class Fused:
    """A function of x, the chosen experts and their weights."""

    tools: Toolkit
    op: str
    name: str
    arguments: Mapping[str, Any]

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.tools.kernels.layer = self.name
        routing = {"topk_ids": ids.int(), "topk_weights": weights.float()}
        return self.tools.values(self.op, x=self.tools.narrow(x), **routing, **self.arguments)


def mixture_makers(plan: Plan, toolkits: Sequence[Toolkit], experts: Stack) -> list[Callable[[], Fused]]:
    """One for each op that has the experts' scheme and each of the `toolkits`, their own tool's op first."""
    layers, scheme = [layer for expert in experts for layer in expert], plan.scheme(experts[0][0])
    is_regular = all(plan.scheme(layer) == scheme and layer.has_inputs_in_order for layer in layers)
    if scheme.weight is None or not is_regular or len({tuple(layer.shape for layer in each) for each in experts}) > 1:
        return []
    ways: list[Callable[[Toolkit], Fused]] = []
    if scheme.weight.family == "gguf":
        ways.append(partial(_gguf, experts))
    if stated := len(experts[0]) > 1 and _stated(scheme, experts):
        ways.append(partial(_moe, plan, experts, stated))
    if scheme.weight.family == "int4" and not scheme.activation and len(experts[0]) == 3:
        ways.insert(len(ways) * (layers[0].method == "gptq"), partial(_awq, experts))
    return [partial(way, tools) for way in ways for tools in toolkits]


def _operands(tools: Toolkit, op: str, experts: Stack) -> list[list[Operand]]:
    tools.kernels.require(op)  # before the weights are read
    return [[tools.stored(layer.read(), layer.shape) for layer in expert] for expert in experts]


def _name(experts: Stack) -> str:
    return experts[0][0].name.rsplit(".", min(len(experts[0]), 2))[0]


def _gguf(experts: Stack, tools: Toolkit) -> Fused:
    operands = [operand for (operand,) in _operands(tools, "gguf_expert_matmul", experts)]
    given = {"blocks": torch.stack([operand.data for operand in operands]), "qtype": operands[0].spec.format}
    return Fused(tools, "gguf_expert_matmul", _name(experts), given)


def _awq(experts: Stack, tools: Toolkit) -> Fused:
    operands = _operands(tools, "awq_moe", experts)
    given = {"group_size": operands[0][0].as_awq["group_size"]}
    for suffix, field in (("", "data"), ("_scales", "scale"), ("_zeros", "zero")):
        parts = [[getattr(operand, field) for operand in expert] for expert in operands]
        given[f"w13{suffix}"] = torch.stack([torch.cat([gate, up], 1) for gate, up, _ in parts])
        given[f"w2{suffix}"] = torch.stack([down for *_, down in parts])
    return Fused(tools, "awq_moe", _name(experts), given)


def _stated(scheme: Scheme, experts: Stack) -> dict[str, Any] | None:
    """The parameters of `moe`, if it has such a scheme and such sizes."""
    weight, activation = scheme.weight, scheme.activation
    assert weight is not None
    stated: dict[str, Any] = {"format": weight.format, "a_format": activation and activation.format}
    if weight.format in ("e4m3fn", "int8"):
        stated["granularity"] = weight.granularity
        if weight.granularity == "tensor" and not (activation and activation.static):
            stated["granularity"] = "channel"
        partner = _PARTNERS.get((stated["granularity"], weight.group_size))
        fits = weight.symmetric and partner is not None
        fits &= activation is None or replace(activation, format="", ue8m0=False) == partner
        fits &= stated["a_format"] in (None, weight.format)
    elif weight.family == "int4":
        stated |= {"format": weight.weight_format, "granularity": "group", "group_size": weight.group_size}
        fits = not activation and weight.group_size is not None
    else:
        rule = activation.scale_rule if activation and activation.family == "mx" else None
        stated |= {"granularity": "group", "scale_rule": rule}
        fits = stated["a_format"] in _FP4_PARTNERS.get(weight.format, ()) and all(map(_has_one_global_scale, experts))
    return stated if fits and not any(size % (weight.group_size or 1) for size in experts[0][-1].shape) else None


def _has_one_global_scale(expert: Sequence[Layer]) -> bool:
    return len({layer.number("global_scale") for layer in expert[:-1] if "global_scale" in layer.tensors}) < 2


def _moe(plan: Plan, experts: Stack, stated: Mapping[str, Any], tools: Toolkit) -> Fused:
    """Where the op has one scale and the checkpoint several, it gets the greatest, as in an engine."""
    operands = _operands(replace(tools, by_row=stated["format"].startswith("uint")), "moe", experts)
    settings, given = plan.checkpoint.settings, {**stated, "activation": "silu"}
    if settings.get("model_type") == "gpt_oss":
        given |= {"activation": "swiglu_oai", "limit": float(settings.get("swiglu_limit") or 7)}
    for prefix, static, part in (("w13", "x_scale", slice(-1)), ("w2", "hidden_scale", slice(-1, None))):
        layers = [layer for expert in experts for layer in expert[part]]
        joined = [_joined(expert[part], stated["granularity"]) for expert in operands]
        given |= {prefix + suffix: torch.stack([each[suffix] for each in joined]) for suffix in joined[0]}
        if all("bias" in layer.tensors for layer in layers):
            biases = [tools.narrow(tools.placed(layer.tensors["bias"].read())) for layer in layers]
            given[f"{prefix}_bias"] = torch.cat(biases).view(len(experts), -1)
        if stated["a_format"] and (activation := layers[0].scheme.activation) and activation.static:
            given[static] = tools.tensor([[max(layer.number("input_scale") for layer in layers)]], "float32")
    return Fused(tools, "moe", _name(experts), given)


def _joined(shards: Sequence[Operand], granularity: str) -> dict[str, Tensor]:
    """One expert's matrices, one under the other, by the suffixes of `moe`'s arguments."""
    scales = [each.by_row["scale"] if each.by_row else each.scale for each in shards]
    if granularity == "channel":
        scales = [scale.expand(each.shape[0], 1) for scale, each in zip(scales, shards, strict=True)]
    scale = torch.cat(scales)
    joined = {
        "": torch.cat([each.data for each in shards]),
        "_scale": scale.amax(0, True) if granularity == "tensor" else scale,
    }
    if shards[0].zero is not None:
        joined["_zero_point"] = torch.cat([each.zero for each in shards])
    if shards[0].spec.family == "nvfp4":
        joined["_global_scale"] = shards[0].global_scale
    return joined
