"""What examining one problem comes to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance.checks.diagnosis import Finding
from conformance.checks.limits import Measure


@dataclass(frozen=True)
class Verdict:
    """The measure that failed or, after a pass, the one nearest to its limit.

    Attributes:
        details: Further fields of the case's result, such as `behaviour` or `error_map`.
    """

    measure: Measure
    findings: list[Finding] = field(default_factory=list)
    details: Mapping[str, Any] = field(default_factory=dict)
