"""A first known-failures file, from the failures of a run."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import yaml

from conformance.files.results import BACKEND_FAULTS, CaseResult

_HEADER = """\
# Known failures for quant-conformance: pass this file with --known-failures.
# A listed case that passes fails the run, so take each off the list as it is mended.
"""


def draft_entries(results: Iterable[CaseResult]) -> list[dict[str, Any]]:
    """An entry for each method and cause. Cases are listed by id and symptom, so that no new failure is excused."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for result in results:
        status = result.observed if result.status == "known_failure" else result.status
        if status in BACKEND_FAULTS:
            reason = result.known_reason or result.cause or result.message.partition("\n")[0].strip() or status
            groups[result.backend, result.method, str(status), reason, result.symptom].append(result.id)
    return [
        {"backend": backend, "method": method or "*", "status": status, "reason": reason}
        | ({"cause": symptom} if symptom else {})
        | {"cases": sorted(ids)}
        for (backend, method, status, reason, symptom), ids in sorted(groups.items())
    ]


def dump_entries(entries: list[dict[str, Any]]) -> str:
    return _HEADER + yaml.safe_dump({"known_failures": entries}, sort_keys=False, allow_unicode=True, width=120)
