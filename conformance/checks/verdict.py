"""What examining one problem comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.checks.calls import Call, Outputs
from conformance.checks.diagnosis import Finding
from conformance.checks.limits import Expected, Measure
from conformance.formats import Array


@dataclass(frozen=True)
class Verdict:
    """The measure that failed or, after a pass, the one nearest to its limit.

    Attributes:
        details: Further fields of the case's result, such as `behaviour` or `error_map`.
        call: After a failure of the limits, the call that failed them, whose results are `outputs`.
        comparisons: What each of that call's outputs may hold, beside what it does hold.
    """

    measure: Measure
    findings: list[Finding] = field(default_factory=list)
    details: Mapping[str, Any] = field(default_factory=dict)
    call: Call | None = None
    outputs: Outputs = ()
    comparisons: Sequence[tuple[Expected, Array]] = ()
