"""What examining one problem comes to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.api import Numerics
from conformance.bounds import Expected, Measure
from conformance.formats import Array
from conformance.op.calls import Call, Outputs

# A pattern in fewer wrong elements than this could be chance.
LEAST_EVIDENCE = 4


@dataclass(frozen=True)
class Finding:
    """One statement about a failure. Those with the same `kind` are reported together.

    Attributes:
        cause: It names a mechanism. Any other finding describes the evidence.
        ambiguous: It names several mechanisms, each of which fits.
        advice: It suggests a declaration with wider limits.
        between_calls: Only a comparison of several calls shows it, so one call's outputs cannot.
        faint: It may be chance, so no message shows it.
        keyed: It may be the result's `cause`. One that only some runs look for, or that is new, is not.
        declares: The declaration that it suggests.
        inexcusable: Its cause is no rounding, though wider limits may hide it.
    """

    kind: str
    text: str = ""
    cause: bool = False
    ambiguous: bool = False
    advice: bool = False
    between_calls: bool = False
    faint: bool = False
    keyed: bool = True
    declares: Numerics | None = None
    inexcusable: bool = False

    def __str__(self) -> str:
        return self.text or self.kind


@dataclass(frozen=True)
class Verdict:
    """The measure that failed or, after a pass, the one nearest to its limit.

    Attributes:
        details: Further fields of the case's result, such as `behaviour` or `error_map`.
        call: After a failure of the limits, the call that failed them, whose results are `outputs`.
        comparisons: What each of that call's outputs may hold, beside what it does hold.
        inconclusive: It is no pass, and shows no fault either.
        relative_error: The norm of the error over that of the reference, on dense data.
    """

    measure: Measure
    findings: list[Finding] = field(default_factory=list)
    details: Mapping[str, Any] = field(default_factory=dict)
    call: Call | None = None
    outputs: Outputs = ()
    comparisons: Sequence[tuple[Expected, Array]] = ()
    inconclusive: bool = False
    relative_error: float | None = None

    @property
    def shown(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.faint]

    @classmethod
    def refuted(cls, check: str, cause: str, evidence: str) -> "Verdict":
        """For a fault that needs no limit to show it."""
        return cls(Measure(check, math.inf, evidence), [Finding(cause)])
