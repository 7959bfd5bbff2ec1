"""What makes a run fail, beyond its failing cases."""

import fnmatch
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from conformance.files.results.model import API_CHECK, DECLARATION_CHECK, SETUP_CHECK, SKIPPED, Brief, CaseResult


def matches(pattern: str, result: CaseResult | Brief) -> bool:
    """Whether a `--require` pattern takes in a case: as a glob or a part of its id, or as its suite, op or backend."""
    names = (result.id, result.suite, result.backend, result.id.partition("-")[0])
    is_named = pattern in result.id or any(fnmatch.fnmatchcase(name, pattern) for name in names)
    return is_named and result.check != API_CHECK


def is_required_skip(result: CaseResult | Brief, patterns: Iterable[str]) -> bool:
    return result.status in SKIPPED and any(matches(pattern, result) for pattern in patterns)


def is_inconclusive(result: CaseResult | Brief) -> bool:
    """Whether the declared arithmetic loses the answer or rules out the library's, so that the case shows nothing."""
    return result.status == "unsupported" and result.check == DECLARATION_CHECK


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
    for name, count in Counter(result.backend for result in results if result.check == SETUP_CHECK).items():
        if name in passed:
            yield f"backend {name} ran some cases, and was unavailable for {count} others"
    passes = Counter((result.backend, result.method, result.op) for result in results if result.status == "passed")
    for row, count in Counter((r.backend, r.method, r.op) for r in results if is_inconclusive(r)).items():
        if count >= passes[row]:
            yield f"{row[0]}.{row[1]} shows too little of {row[2]}: {count} cases inconclusive, {passes[row]} passed"
    for pattern in required:
        if not any(matches(pattern, result) for result in results):
            yield f"--require {pattern} matches no case"
