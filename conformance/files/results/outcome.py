"""What makes a run fail, beyond its failing cases."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence

from conformance.files.results.model import SKIPPED, Brief, CaseResult


def matches(pattern: str, result: CaseResult | Brief) -> bool:
    """Whether a `--require` pattern takes in a case: as a glob or a part of its id, or as its suite, op or backend."""
    names = (result.id, result.suite, result.backend, result.id.partition("-")[0])
    return pattern in result.id or any(fnmatch.fnmatchcase(name, pattern) for name in names)


def is_required_skip(result: CaseResult | Brief, patterns: Iterable[str]) -> bool:
    return result.status in SKIPPED and any(matches(pattern, result) for pattern in patterns)


def objections(
    results: Sequence[CaseResult | Brief], asked_for: Iterable[str], required: Iterable[str]
) -> Iterator[str]:
    """Why a run without a failing case is still not green. `asked_for` are the backends that the user named."""
    passed = {result.backend for result in results if result.status == "passed"}
    idle = [name for name in asked_for if name not in passed]
    for name in idle:
        yield f"backend {name} passed no case"
    if not passed and not idle:
        yield "no case passed"
    for pattern in required:
        if not any(matches(pattern, result) for result in results):
            yield f"--require {pattern} matches no case"
