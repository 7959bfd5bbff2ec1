"""The `certification` section of `suites.yaml`: precision classes and tiers."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from conformance.api import Numerics
from conformance.files.document import listed

_Listed = BeforeValidator(listed)
_ACCUMULATOR_FIELDS = ("accumulator_bits", "promote_every")


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Accumulator(Frozen):
    """At least `bits` wide and, if that is set, added into float32 at least every `promote_every` products."""

    bits: int
    promote_every: int | None = None

    def admits(self, numerics: Numerics) -> bool:
        period = numerics.promote_every
        promoted = self.promote_every is None or (period is not None and period <= self.promote_every)
        return numerics.accumulator_bits >= self.bits and promoted


class PrecisionClass(Frozen):
    """A cap on `Numerics`. A field that is in neither `allows` nor `at_most` must keep its default."""

    title: str
    allows: dict[str, list[Any]] = {}
    at_most: dict[str, float] = {}
    accumulators: list[Accumulator]

    def admits(self, numerics: Numerics) -> bool:
        declared = {name: value for name, value in numerics.declared().items() if name not in _ACCUMULATOR_FIELDS}
        return any(accumulator.admits(numerics) for accumulator in self.accumulators) and all(
            value in self.allows.get(name, ()) or (name in self.at_most and value <= self.at_most[name])
            for name, value in declared.items()
        )


class Selector(Frozen):
    """The cases of `op` whose parameters have one of the values in `having`, and whose shapes meet `where`."""

    op: Annotated[list[str], _Listed]
    having: dict[str, Annotated[list[Any], _Listed]] = {}
    where: str | None = None

    def takes(self, op: str, values: Mapping[str, Any]) -> bool:
        return op in self.op and all(values.get(name) in allowed for name, allowed in self.having.items())


class Tier(Frozen):
    title: str
    precision: str = Field(description="The loosest class that it admits.")
    cases: list[Selector] = Field(min_length=1)


class Rules(Frozen):
    profile: str
    fresh_seeds: int = Field(ge=0, le=8)
    fresh_cases: int = Field(description="A method's least number of cases under each fresh seed.")
    model_ops: list[str] = []
    beyond_tiers: list[str] = Field([], description="A case that sets one of these parameters is in no tier.")
    sizes: dict[str, list[int]] = Field({}, description="Extents that a tier's claims must also take in.")
    precision_classes: dict[str, PrecisionClass] = Field(description="In alphabetical order, tightest first.")
    tiers: dict[str, Tier] = {}

    def precision_of(self, numerics: Numerics) -> str | None:
        """The tightest class that admits `numerics`, if any does."""
        classes = self.precision_classes
        return next((name for name in sorted(classes) if classes[name].admits(numerics)), None)
