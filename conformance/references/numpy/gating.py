"""Gated activations: a function of the gate, times up."""

import math
from dataclasses import dataclass

import numpy as np

from conformance.formats import Array

_erfc = np.frompyfunc(math.erfc, 1, 1)
OAI_ALPHA = 1.702


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.maximum(small, x >= 0) / (1 + small))


def gelu_share(g: Array, *, tanh: bool) -> Array:
    """What GELU multiplies its argument by."""
    if tanh:
        return sigmoid(2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))
    return np.asarray(_erfc(-g / math.sqrt(2)), np.float64) / 2


@dataclass(frozen=True)
class Gating:
    """`f(clamp(gate)) * (clamp(up) + up_offset)`, where f is `g * sigmoid(alpha * g)` unless it is a GELU.

    Attributes:
        interleaved: Gate and up take turns. Otherwise each is one half of a row.
        swapped: Up comes first.
    """

    function: str = "silu"
    alpha: float = 1.0
    gate_range: tuple[float, float] = (-math.inf, math.inf)
    up_range: tuple[float, float] = (-math.inf, math.inf)
    up_offset: float = 0.0
    interleaved: bool = False
    swapped: bool = False

    @classmethod
    def of(cls, activation: str, limit: float | None = None) -> "Gating":
        most = limit or math.inf
        if activation == "swiglu_oai":
            return cls("silu", OAI_ALPHA, (-math.inf, most), (-most, most), 1.0, interleaved=True)
        return cls(activation, 1.0, (-math.inf, most), (-most, most))

    def columns(self, width: int) -> tuple[slice, slice]:
        """Of the gate and of up, in a row that holds both."""
        parts = (
            (slice(0, None, 2), slice(1, None, 2)) if self.interleaved else (slice(width // 2), slice(width // 2, None))
        )
        return parts[::-1] if self.swapped else parts

    def joined(self, gate: Array, up: Array) -> Array:
        """Along the last axis."""
        both = np.empty((*up.shape[:-1], 2 * up.shape[-1]))
        for columns, part in zip(self.columns(both.shape[-1]), (gate, up), strict=True):
            both[..., columns] = part
        return both

    def __call__(self, both: Array) -> Array:
        gate, up = (both[:, columns] for columns in self.columns(both.shape[1]))
        g = np.clip(gate, *self.gate_range)
        share = sigmoid(self.alpha * g) if self.function == "silu" else gelu_share(g, tanh=self.function != "gelu")
        return np.asarray(g * share * (np.clip(up, *self.up_range) + self.up_offset))
