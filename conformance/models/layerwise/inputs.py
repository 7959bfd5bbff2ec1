"""The inputs that each quantized layer has in the reference run, made so that legal backends quantize them alike."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.formats import float_format
from conformance.models.architecture import Executor, Mixture, build_model
from conformance.models.layerwise.recording import INPUTS, Recorder, stack_name
from conformance.models.layerwise.rounding import activation_quantizers, between, expert_peers, quotient_error
from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.models.reference import Reference
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.schemes import Spec

PARTS = "parts.json"
# Every expert gets this many tokens, whether or not the router sends it any.
EXPERT_TOKENS = 16


class _Capture(Recorder):
    """The reference, which notes each layer's `arguments`.

    Attributes:
        stacks: The names of each stack's experts' gate, up and down.
        tables: The weights that the model only looks at.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(Reference(plan))
        self.arguments: dict[str, list[Tensor]] = {}
        self.stacks: dict[str, list[list[str]]] = {}
        self.tables: list[str] = []

    def keep(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Tensor) -> Any:
            self.arguments.setdefault(name, [argument.clone() for argument in arguments])
            return function(*arguments)

        return super().keep(name, noted)

    def weight(self, layer: Layer) -> Tensor:
        self.tables.append(layer.name)
        self.arguments[layer.name] = [torch.randn(16, layer.shape[1], generator=torch.Generator().manual_seed(0))]
        return super().weight(layer)

    def mixture(self, experts: Sequence[Sequence[Layer]]) -> Mixture | None:
        if any("bias" in layer.tensors for expert in experts for layer in expert):
            return None  # they are then checked only where the backend also goes one by one
        products = [[self.product(layer) for layer in expert] for expert in experts]

        def mixed(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            y = torch.zeros_like(x)
            for expert in ids.unique().tolist():
                (gate, up, down), (tokens, slots) = products[expert], torch.where(ids == expert)
                inner = torch.nn.functional.silu(gate(x[tokens])) * up(x[tokens])
                y.index_add_(0, tokens, down(inner) * weights[tokens, slots, None])
            return y

        self.stacks[stack_name(experts)] = [[layer.name for layer in expert] for expert in experts]
        return self.keep(stack_name(experts), mixed)

    def cached(self, owner: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.arguments.setdefault(owner, [k, v])
        return super().cached(owner, k, v)


@torch.no_grad()
def save_inputs(host: object, folder: Path, plan: Plan, noise: Noise, text: list[int]) -> None:
    """Write each layer's arguments. A stack of experts has its own, and so has each layer in it."""
    capture, layers = _Capture(plan), plan.checkpoint.layers
    build_model(capture)(torch.tensor([text]), use_cache=False)
    seen, given = capture.arguments, dict[str, list[Tensor]]()
    for name in dict.fromkeys([*seen, *capture.functions]):
        if name in layers:
            peers = [peer.name for peer in expert_peers(plan, layers[name])]
            if rows := [seen[each][0] for each in dict.fromkeys([name, *peers]) if each in seen]:
                x = torch.cat(rows)[: EXPERT_TOKENS if peers else None]
                given[name] = [_for_layer(plan, layers[name], noise, x)]
        elif name in capture.stacks:
            given[name] = _for_stack(plan, [layers[gate] for gate, *_ in capture.stacks[name]], noise, *seen[name])
        else:
            sides = (partial(cache_side, capture.inner, name, index) for index in range(2))
            given[name] = [_settled(x, side, noise) for x, side in zip(seen[name], sides, strict=True)]
    arrays: dict[str, Any] = {f"{name}/{i}": x.numpy() for name in given for i, x in enumerate(given[name])}
    np.savez(folder / INPUTS, **arrays)
    (folder / PARTS).write_text(json.dumps({"stacks": capture.stacks, "tables": capture.tables}))


def cache_side(reference: Executor, owner: str, index: int, x: Tensor, factor: float = 1.0) -> Tensor:
    """`x * factor` after its round trip through the cache of the keys, 0, or of the values, 1."""
    return reference.cached(owner, *[x.double() * factor] * 2)[index]


def _for_layer(plan: Plan, layer: Layer, noise: Noise, x: Tensor) -> Tensor:
    quantizer = activation_quantizers(plan, layer, noise)[0]
    return _settled(x, quantizer, noise, quantizer.spec) if quantizer else _held(x, noise)


def _for_stack(
    plan: Plan, gates: Sequence[Layer], noise: Noise, x: Tensor, ids: Tensor, weights: Tensor
) -> list[Tensor]:
    """Tokens that count for one expert alone, so that a fault shows whose it is; then the router's own choices."""
    count, width = len(gates), ids.shape[1]
    own = [torch.argsort(~(ids == expert).any(1), stable=True)[:EXPERT_TOKENS] for expert in range(count)]
    experts = torch.cat([torch.full_like(tokens, expert) for expert, tokens in enumerate(own)])[:, None]
    offsets = torch.arange(width) - torch.arange(len(experts))[:, None] % width
    rows = [_for_layer(plan, gate, noise, x[tokens]) for gate, tokens in zip(gates, own, strict=True)]
    return [
        torch.cat([*rows, _for_layer(plan, gates[0], noise, x)]),
        torch.cat([(experts + offsets) % count, ids]),
        torch.cat([(offsets == 0).float(), _held(weights, noise)]),
    ]


def _held(x: Tensor, noise: Noise) -> Tensor:
    """The nearest values that each dtype of the backend holds exactly."""
    values = x.nan_to_num().numpy()
    for dtype in noise.dtypes:
        values = float_format(dtype).round(values, saturate=True)
    return torch.from_numpy(values).float()


def _settled(x: Tensor, quantize: Callable[[Tensor, float], Tensor], noise: Noise, spec: Spec | None = None) -> Tensor:
    """`x`, with each value that might get either of two codes moved onto one of them."""
    x = _held(x, noise)
    doubt = between(partial(quantize, x), quotient_error(noise, spec))[1]
    return _held(torch.where(doubt > 2.0**-16 * x.abs(), quantize(x, 1.0), x), noise)
