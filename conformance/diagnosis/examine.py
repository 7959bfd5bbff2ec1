"""Check one problem, and diagnose a failure."""

from dataclasses import replace
from functools import partial

import numpy as np

from conformance.diagnosis.causes import diagnose
from conformance.diagnosis.error_map import error_map
from conformance.diagnosis.values import describe_values
from conformance.judging.checks import outputs_of, run_checks
from conformance.judging.standard import Standard
from conformance.op import Caller, Problem, Refuted, Verdict


def examine(
    problem: Problem,
    caller: Caller,
    standard: Standard,
    *,
    relations: bool = True,
    explain: bool = True,
    deep: bool = False,
) -> Verdict:
    """Judge a backend, reached through `caller`, on one problem. A failure is diagnosed if `explain`."""
    with np.errstate(all="ignore"):
        try:
            if problem.examiner is not None:
                verdict = problem.examiner(problem, caller, standard.numerics)
                described = [finding for pair in verdict.comparisons for finding in describe_values(*pair)]
                return replace(verdict, findings=verdict.findings or described)
            verdict = run_checks(problem, caller, standard, relations=relations)
            if verdict.call is None:
                return verdict
            findings = []
            if explain:
                judgement, rerun = standard.judge(problem, verdict.outputs), partial(outputs_of, problem, caller)
                findings = diagnose(judgement, standard, rerun, verdict.call, verdict.outputs, deep=deep)
            return replace(verdict, findings=findings, details={"error_map": error_map(verdict.comparisons)})
        except Refuted as refuted:
            return Verdict.refuted(refuted.check, refuted.cause, refuted.detail)
