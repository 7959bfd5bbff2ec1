"""What a run takes over from the results file of an earlier one, under `--resume` or `--lf`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from conformance.api import Unavailable
from conformance.errors import InputError
from conformance.executors.pool import Pool
from conformance.executors.process import WorkerLost
from conformance.files.results import CaseResult, Results
from conformance.op import Refuted
from conformance.plugin.messages import Plan
from conformance.reports.records import pairs, table

_RETRIED = ("error", "not_run", "unavailable", "gated")
# A digest of the entries of the known-failure files that apply.
KNOWN_DIGEST = "known_failures_digest"


def finished_cases(earlier: Results) -> list[CaseResult]:
    return [case for case in earlier.cases if case.status not in _RETRIED]


def other_options(earlier: Results, options: Mapping[str, Any]) -> Iterator[str]:
    """How the command lines differ, each as the end of a sentence on the file."""
    for name in ("seed", "profile", "shard", "sanitize"):
        then, now = earlier.environment.get(name), options.get(name)
        if then != now:
            yield f"was run with {_flag(name, then)}, not {_flag(name, now)}"
    name = KNOWN_DIGEST if KNOWN_DIGEST in earlier.environment else "known_failures"
    if (earlier.environment.get(name) or None) != (options.get(name) or None):
        files = _flag("known-failures", earlier.environment.get("known_failures") or None)
        yield f"was run under other known failures: with {files}, as they were then"


def other_plan(earlier: Results, plan: Plan) -> Iterator[str]:
    """How the cases, the claims and the libraries differ."""
    if table(earlier.environment.get("selection")).get("digest") not in (None, plan.digest):
        yield "is a run of other cases: of other suites, backends or filters"
        return
    then, now = (table(each.get("versions")).get("torch") for each in (earlier.environment, plan.environment))
    if then not in (None, now) and not plan.machine:
        yield f"was run with torch {then}, not {now}"
    for name, backend in plan.backends.items():
        recorded = earlier.backends.get(name, backend)
        if recorded.get("methods") != backend["methods"]:
            yield f"was written before the claims of {name} changed"
        elif "description" in recorded and not plan.machine:
            then, now = recorded["description"], _description(backend["spec"])
            if now not in (None, then):
                yield f"holds results of {name} with {pairs(then)}, and it now has {pairs(now)}"


def _description(spec: str) -> dict[str, str] | None:
    """None for a backend that cannot start, which its cases will say."""
    with Pool() as pool, contextlib.suppress(Unavailable, Refuted, WorkerLost, InputError):
        return pool.start(spec).description
    return None


def _flag(name: str, value: Any) -> str:
    if value is None:
        return f"no --{name}"
    words = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return f"--{name} " + ("/" if isinstance(value, dict) else ", ").join(map(str, words))
