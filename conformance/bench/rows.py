"""What a benchmark finds, as `--results` writes it."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, Field


class Entry(BaseModel):
    id: str
    op: str
    params: dict[str, Any]
    backend: str
    method: str


class Untimed(Entry):
    status: str
    message: str


class Row(Entry):
    hardware: str
    threads: int | None = Field(description="On a CPU, how many torch may use.")
    numerics: dict[str, Any]
    clock: str = Field(description="`graph` for device events around a CUDA graph, or `wall`.")
    samples: int
    median_seconds: float
    spread: float = Field(description="The interquartile range over the median.")
    bytes: int
    flops: int
    bandwidth_share: float = Field(description="Bytes a second over those of a large copy.")
    flop_share: float | None = Field(description="FLOP/s over those of a large dense product.")
    peer: str | None = Field(default=None, description="The fastest other backend.")
    peer_method: str | None = None
    speedup: float | None = Field(default=None, description="The peer's median over this one.")


class BenchResults(BaseModel):
    format: int = 1
    complete: bool = False
    environment: dict[str, Any]
    ceilings: dict[str, dict[str, float]] = Field(
        default={}, description="By device: `copy` in bytes/s, the rest in FLOP/s."
    )
    rows: list[Row] = []
    untimed: list[Untimed] = []


def name_peers(rows: Sequence[Row]) -> None:
    """Compare each row of one case with the fastest of another backend."""
    for row in rows:
        if others := [other for other in rows if other.backend != row.backend]:
            peer = min(others, key=lambda other: other.median_seconds)
            row.peer, row.peer_method = peer.backend, peer.method
            row.speedup = peer.median_seconds / row.median_seconds
