"""Precision classes: caps on `Numerics`, as `suites.yaml` states them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from conformance.api import Numerics
from conformance.cases.shipped import data_root
from conformance.files.document import Document

_ACCUMULATOR_FIELDS = ("accumulator_bits", "promote_every", "accumulator_rounds")


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Accumulator(Frozen):
    """At least `bits` wide and, if that is set, added into float32 at least every `promote_every` products.

    With `rounds`, it may not truncate.
    """

    bits: int
    promote_every: int | None = None
    rounds: bool | None = None

    def admits(self, numerics: Numerics) -> bool:
        period = numerics.promote_every
        promoted = self.promote_every is None or (period is not None and period <= self.promote_every)
        return numerics.accumulator_bits >= self.bits and promoted and (numerics.accumulator_rounds or not self.rounds)


class PrecisionClass(Frozen):
    """A field that is in none of `free`, `allows` and `at_most` must keep its default."""

    title: str
    free: list[str] = []
    allows: dict[str, list[Any]] = {}
    at_most: dict[str, float] = {}
    at_most_in: dict[str, dict[str, float]] = Field({}, description="For an op, what takes the place of `at_most`.")
    accumulators: list[Accumulator]

    def admits(self, numerics: Numerics, op: str = "") -> bool:
        declared = {
            name: value for name, value in numerics.declared().items() if name not in (*_ACCUMULATOR_FIELDS, *self.free)
        }
        caps = self.at_most | self.at_most_in.get(op, {})
        return any(accumulator.admits(numerics) for accumulator in self.accumulators) and all(
            value in self.allows.get(name, ()) or (name in caps and value <= caps[name])
            for name, value in declared.items()
        )


def tightest(classes: Mapping[str, PrecisionClass], numerics: Numerics, op: str = "") -> str | None:
    """The first class in alphabetical order that admits `numerics`, if any does."""
    return next((name for name in sorted(classes) if classes[name].admits(numerics, op)), None)


@cache
def _shipped() -> dict[str, PrecisionClass]:
    stated = Document.read(data_root() / "suites.yaml").data["certification"]["precision_classes"]
    return {name: PrecisionClass.model_validate(each) for name, each in stated.items()}


@cache
def precision_class(numerics: Numerics, op: str) -> str | None:
    """Under the current edition."""
    return tightest(_shipped(), numerics, op)
