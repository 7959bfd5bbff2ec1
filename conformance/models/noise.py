"""How far a legal backend may stray at each step. The twins of the reference run stray that far."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from conformance.api import Numerics
from conformance.formats import FLOAT16, FLOAT32, float_format


@dataclass(frozen=True)
class Noise:
    """The loosest of the arithmetics that a run used.

    Attributes:
        unit: The relative error of one rounding. It is never under float16's: smaller errors change a code so
            rarely that a few twins would not show how much that matters.
        engine: The backend chose its own scales and fused layers.
        dtypes: Those that its kernels take and give.
        intermediates: Those that they round to inside; an engine computes in its dtype.
        activation_unit: That of the FP8 format of `activation_block`, if it has one.
        fnuz: It quantized to e4m3fnuz.
    """

    unit: float
    engine: bool = False
    activation_block: int | None = None
    operands: str | None = None
    accumulator_bits: int = 24
    promote_every: int | None = None
    min_scale: float = 0.0
    flush_subnormals: bool = False
    activation_unit: float = 0.0
    dtypes: tuple[str, ...] = ()
    intermediates: tuple[str, ...] = ()
    offsets: tuple[str, ...] = ()
    split_k: int = 1
    fnuz: bool = False
    full_range: bool = False
    ties_away: bool = False
    amax_bits: int | None = None

    @property
    def activations_in_fp8(self) -> bool:
        return self.activation_unit > 0

    @property
    def inner_unit(self) -> float:
        return _coarsest(self.intermediates)

    @property
    def offset_unit(self) -> float:
        return _coarsest([*self.intermediates, *self.offsets])

    @property
    def rounding(self) -> float:
        """As `unit`, but of one rounding however many parts a sum has."""
        return _coarsest(["float16", *self.dtypes, *self.intermediates])

    @property
    def has_float16(self) -> bool:
        return "float16" in (*self.dtypes, *self.intermediates)

    @property
    def chooses_scales(self) -> bool:
        """Whether a scale that is not stored may be other than amax over the format's maximum, in float32."""
        return self.engine or self.fnuz or self.full_range or self.min_scale > 0 or self.inner_unit > FLOAT32.unit

    @classmethod
    def of(
        cls, dtypes: Collection[str], declared: Collection[Numerics], *, engine: bool = False, fnuz: bool = False
    ) -> "Noise":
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
            max((float_format(n.activation_format).unit for n in declared if n.activation_format != "int8"), default=0),
            tuple(sorted(dtypes)),
            tuple(sorted({*(n.intermediates for n in declared), *(dtypes if engine else ())})),
            tuple(sorted({n.offsets for n in declared if n.offsets})),
            max(n.split_k or 1 for n in declared),
            fnuz,
            any(n.full_range for n in declared),
            any(n.ties == "away" for n in declared),
            min((n.amax_bits for n in declared if n.amax_bits is not None), default=None),
        )


def _coarsest(dtypes: Collection[str]) -> float:
    return max(float_format(dtype).unit for dtype in ["float32", *dtypes])
