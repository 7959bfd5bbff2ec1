"""Keep the quantized layers that a model is built of, and call them on given inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from conformance.cases import Declined
from conformance.formats import Array
from conformance.models.architecture import Executor, Mixture, Product
from conformance.references.checkpoint.layers import Layer

# By name: a linear layer's function of x, a stack of experts' of x, ids and weights, or a KV cache's of k and v.
Functions: TypeAlias = Mapping[str, Callable[..., Any]]

INPUTS = "inputs.npz"
# The last tokens are given one at a time, since decoding often has kernels of its own.
DECODED = 4


class Recorder:
    """Another executor, whose layers it keeps as `functions`."""

    def __init__(self, inner: Executor) -> None:
        self.inner, self.plan, self.device = inner, inner.plan, inner.device
        self.functions: dict[str, Callable[..., Any]] = {}

    def keep(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        self.functions[name] = function
        return function

    def product(self, layer: Layer) -> Product:
        product = self.inner.product(layer)
        return self.keep(layer.name, product) if self.plan.scheme(layer).weight else product

    def weight(self, layer: Layer) -> Tensor:
        """One that the model only looks at, as an embedding, is checked as a product too."""
        weight = self.inner.weight(layer)
        self.keep(layer.name, lambda x: x @ weight.T)
        return weight

    def mixture(self, experts: Sequence[Sequence[Layer]]) -> Mixture | None:
        mixture = self.inner.mixture(experts)
        return mixture and self.keep(stack_name(experts), mixture)

    def cached(self, owner: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.keep(owner, lambda k, v: self.inner.cached(owner, k, v))
        return self.inner.cached(owner, k, v)


def stack_name(experts: Sequence[Sequence[Layer]]) -> str:
    return experts[0][0].name.rsplit(".", 2)[0]


@dataclass(frozen=True)
class Answer:
    """A layer's `outputs`, with a row for each token, from calls of these `sizes`."""

    outputs: list[Array]
    sizes: list[int]


def read_inputs(folder: Path) -> Iterator[tuple[str, list[Tensor]]]:
    """Each layer's name and arguments, in the order of the model."""
    with np.load(folder / INPUTS) as stored:
        keys: dict[str, list[str]] = {}
        for key in stored.files:
            keys.setdefault(key.rpartition("/")[0], []).append(key)
        for name, own in keys.items():
            yield name, [torch.from_numpy(stored[key]) for key in own]


def answers(functions: Functions, folder: Path, call: Callable[..., list[Array]]) -> dict[str, Answer]:
    """What `call(name, *arguments)` gives for each layer. Kernels that claim no such prompt get single tokens."""
    found = {}
    for name, arguments in read_inputs(folder):
        rows = len(arguments[0])
        for sizes in ([rows - DECODED, *[1] * DECODED], [1] * rows) if name in functions else ():
            try:
                parts = [call(name, *part) for part in zip(*(each.split(sizes) for each in arguments), strict=True)]
            except Declined:
                continue
            found[name] = Answer([np.concatenate(output) for output in zip(*parts, strict=True)], sizes)
            break
    return found
