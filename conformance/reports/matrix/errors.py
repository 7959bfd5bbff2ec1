"""Errors on one scale for all backends: the norm of the error over that of the exact answer."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from conformance.files.results import CaseResult

# From the finest to the coarsest.
OUTPUT_TYPES = ("float32", "float16", "bfloat16")


class Errors(NamedTuple):
    """Of some passed cases."""

    median: float
    worst: float
    cases: int


def errors_by_type(cases: Iterable[CaseResult]) -> dict[str, Errors]:
    """The output's own rounding is most of a good kernel's error, so only errors of one type can be compared.

    Only normal data counts: other inputs are built to be exact or extreme, and backends meet different shares of them.
    """
    found = defaultdict(list)
    for case in (case for case in cases if case.id.endswith("-normal")):
        if case.status == "passed" and case.relative_error is not None and math.isfinite(case.relative_error):
            found[_output_type(case)].append(case.relative_error)
    return {
        name: Errors(float(f"{statistics.median(errors):.3g}"), max(errors), len(errors))
        for name in OUTPUT_TYPES
        if (errors := found[name])
    }


def _output_type(case: CaseResult) -> str:
    return str(case.params.get("out_format") or case.params.get("out_dtype") or case.params.get("dtype") or "float32")
