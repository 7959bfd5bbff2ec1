"""A run with only what `diff` needs of each case, read without ever holding all of it."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from conformance.files.results.files import as_input_errors, check_distinct, read_content, unpacked, validated
from conformance.files.results.model import CaseResult, Results, Status


class SlimCase(NamedTuple):
    id: str
    backend: str
    method: str
    op: str
    message: str
    check: str
    cause: str
    symptom: str
    replay: str
    status: Status
    share: float | None

    @classmethod
    def of(cls, case: CaseResult) -> "SlimCase":
        texts = (case.id, case.backend, case.method, case.op, case.message, case.check, case.cause, case.symptom)
        return cls._make((*map(sys.intern, texts), case.replay, case.status, case.share))


class SlimRun(NamedTuple):
    """The cases of `head` do not count."""

    head: Results
    cases: list[SlimCase]

    @classmethod
    def of(cls, results: Results) -> "SlimRun":
        return cls(results, list(map(SlimCase.of, results.cases)))


def read_slim(path: Path) -> SlimRun:
    """It refuses the same files as `read_results` does, in the same words."""
    name = str(path)
    with as_input_errors(name):
        content = unpacked(read_content(path), name)
        data = json.loads(content, object_hook=_slim_if_a_case)
        cases = data.get("cases") if isinstance(data, dict) else None
        if isinstance(cases, list) and all(isinstance(case, SlimCase) for case in cases):
            head = validated(data | {"cases": []}, name)
        else:  # for the mistake's place
            head, cases = SlimRun.of(validated(json.loads(content), name))
    check_distinct((case[:3] for case in cases), name)
    return SlimRun(head, cases)


def _slim_if_a_case(fields: dict[str, Any]) -> object:
    try:
        return SlimCase.of(CaseResult.model_validate(fields)) if "status" in fields else fields
    except ValidationError:
        return fields
