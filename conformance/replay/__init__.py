"""Rerun one case in the foreground, shrink its failure, and write it out as a script.

The scripts that it writes import the two functions here.
"""

from collections.abc import Mapping
from typing import Any


def call_backend(backend: str, op: str, method: str, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """Set a backend up, and call one of its methods on torch tensors. Gives its outputs as tensors on the host."""
    from conformance.engine.foreground import Foreground

    return Foreground(backend).call(op, method, arguments)


def judge_backend(backend: str, case_id: str, method: str, arguments: Mapping[str, Any], *, dense: bool) -> str:
    """Run all checks on these arguments, which have the shapes of `case_id`. Gives what is wrong, or ""."""
    from conformance.cases.ids import parse_id
    from conformance.engine.foreground import Foreground

    return Foreground(backend).judge(parse_id(case_id), method, arguments, dense=dense)
