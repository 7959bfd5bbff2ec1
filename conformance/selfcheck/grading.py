"""Whether what the harness said of a faulty kernel is true of it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from conformance.diagnosis.declarations import looser_fields
from conformance.op import Finding
from conformance.selfcheck.shelf import Kernel


class Grade(NamedTuple):
    """The diagnosis of one kernel.

    Attributes:
        named: A finding states its own cause or its true place.
        misnamed: The causes, lists of causes and advice that are not true of it.
        against_record: 1 or -1 if this is better or worse than its shelf records, else 0.
    """

    named: bool
    misnamed: list[str]
    against_record: int


def grade(kernel: Kernel, findings: Iterable[Finding]) -> Grade:
    """Grade the findings of all the cases that `kernel` failed. A legal kernel has nothing to diagnose."""
    if kernel.kind is None:
        return Grade(False, [], 0)
    named, misnamed = False, []
    for finding in findings:
        if _is_true(kernel, finding):
            named |= not finding.ambiguous  # a list of causes chooses none
        elif finding.cause or finding.ambiguous or finding.advice:
            misnamed.append(str(finding))
    changes = (named - (not kernel.undiagnosed), kernel.misdiagnosed - bool(misnamed))
    return Grade(named, misnamed, -1 if -1 in changes else max(changes))


def _is_true(kernel: Kernel, finding: Finding) -> bool:
    if finding.advice:
        return bool(kernel.legal_under and finding.declares and not looser_fields(finding.declares, kernel.legal_under))
    return bool(kernel.says and re.search(kernel.says, str(finding)))
