"""What a model op brings back from a backend's worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.op import Verdict


@dataclass(frozen=True)
class Run:
    """One backend's run of one case.

    Attributes:
        plan: What it ran, and so what the reference must.
        audit: The worst verdict on the kernel calls that were held to their own ops' limits.
        details: Further fields of the result.
        layers: The names of those that its worker can be asked to compute one at a time.
    """

    outcome: Any
    plan: Plan
    noise: Noise
    audit: Verdict | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class LayerOutcome:
    """How one layer fared in `check-model`. Those with the same `status` and `reason` are shown together."""

    name: str
    status: str
    reason: str = ""
    evidence: str = ""

    def of(self, name: str) -> "LayerOutcome":
        return replace(self, name=name)
