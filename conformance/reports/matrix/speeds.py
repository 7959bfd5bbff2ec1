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
    method: str | None = None
    hardware: str | None = None
    peer: str | None = None
    peer_method: str | None = None
    speedup: float | None = Field(None, gt=0, allow_inf_nan=False)
    median_seconds: float | None = Field(None, allow_inf_nan=False)
    bandwidth_share: float | None = Field(None, allow_inf_nan=False)
    flop_share: float | None = Field(None, allow_inf_nan=False)


class Bench(BaseModel):
    rows: list[Speed]


def typical_speedup(speeds: Sequence[Speed]) -> float | None:
    """The geometric mean over the shapes that have a peer, each by the backend's fastest method."""
    best: dict[str, float] = {}
    for speed in speeds:
        if speed.speedup:
            shape = repr(speed.params)
            best[shape] = max(best.get(shape, 0.0), speed.speedup)
    return statistics.geometric_mean(best.values()) if best else None
