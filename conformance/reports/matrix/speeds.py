"""The rows of a `conformance bench --results` file."""

import statistics
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, Field


class Speed(BaseModel):
    """One backend's time on one shape. `speedup` is the time of `peer` over its own."""

    op: str
    backend: str
    params: dict[str, Any] = {}
    hardware: str | None = None
    peer: str | None = None
    speedup: float | None = Field(None, gt=0, allow_inf_nan=False)
    seconds: float | None = Field(None, allow_inf_nan=False)
    ceiling_share: float | None = Field(None, allow_inf_nan=False)


class Bench(BaseModel):
    rows: list[Speed]


def typical_speedup(speeds: Sequence[Speed]) -> float | None:
    """The geometric mean, over the shapes that have a peer."""
    ratios = [speed.speedup for speed in speeds if speed.speedup]
    return statistics.geometric_mean(ratios) if ratios else None
