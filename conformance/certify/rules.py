"""The `certification` section of `suites.yaml`: what is run, and the tiers."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from conformance.api import Numerics
from conformance.cases.precision import Frozen, PrecisionClass, tightest
from conformance.files.document import listed

_Listed = BeforeValidator(listed)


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

    def precision_of(self, numerics: Numerics, op: str = "") -> str | None:
        return tightest(self.precision_classes, numerics, op)
