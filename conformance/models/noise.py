"""How far a legal backend may stray at each step. The twins of the reference run stray that far."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from conformance.api import Numerics
from conformance.formats import FLOAT16, float_format


@dataclass(frozen=True)
class Noise:
    """The loosest of the arithmetics that a run used.

    Attributes:
        unit: The relative error of one rounding. It is never under float16's: smaller errors change a code so
            rarely that a few twins would not show how much that matters.
        engine: The backend chose its own scales and fused layers.
    """

    unit: float
    engine: bool = False
    activation_block: int | None = None
    operands: str | None = None
    accumulator_bits: int = 24
    promote_every: int | None = None
    min_scale: float = 0.0
    flush_subnormals: bool = False
    activations_in_fp8: bool = False

    @classmethod
    def of(cls, dtypes: Collection[str], declared: Collection[Numerics], *, engine: bool = False) -> "Noise":
        declared = list(declared) or [Numerics()]
        units = [FLOAT16.unit, *(float_format(dtype).unit for dtype in dtypes)]
        units += [float_format(n.intermediates).unit * math.sqrt(max((n.split_k or 1) / 2, 1)) for n in declared]
        operands = [name for n in declared for name in (n.operands, n.probabilities) if name and name.startswith("e")]
        narrowest = min(declared, key=lambda n: (n.accumulator_bits, -(n.promote_every or math.inf)))
        return cls(
            max(units),
            engine,
            max(n.activation_block or 0 for n in declared) or None,
            max(sorted(operands), key=lambda name: float_format(name).unit, default=None),
            min(narrowest.accumulator_bits, 24),
            narrowest.promote_every if narrowest.accumulator_bits < 24 else None,
            max(n.min_scale for n in declared),
            any(n.flush_subnormals for n in declared),
            any(n.activation_format != "int8" for n in declared),
        )
