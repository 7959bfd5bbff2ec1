"""Narrow a wrong product down to one weight, by zeroing half of the activations at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.bounds import error_shares
from conformance.judging.standard import Judgement, Standard
from conformance.op import Call, Finding, Outputs, Problem


def wrong_weight(problem: Problem, standard: Standard, rerun: Callable[[Call], Outputs]) -> Finding | None:
    """For `x @ W.T`: a weight that comes out wrong when it is the only term of its sum."""
    x = problem.arguments["x"]

    def judged(columns: range) -> Judgement:
        kept = np.zeros_like(x)
        kept[:, columns] = x[:, columns]
        part = replace(problem.changed(x=kept), dense=problem.dense and len(columns) > 1)
        return standard.judge(part, rerun(Call(part.arguments)))

    columns, failed = range(x.shape[1]), None
    while len(columns) > 1:
        halves = (columns[len(columns) // 2 :], columns[: len(columns) // 2])
        results = ((half, judged(half)) for half in halves)
        columns, failed = next((result for result in results if not result[1].passed), (range(0), None))
    if failed is None:
        return None
    expected, got = failed.comparisons[0]
    row, n = np.unravel_index(np.argmax(np.where(expected.wrong(got), error_shares(expected, got), -1.0)), got.shape)
    activation, right = problem.values("x")[row, columns[0]], expected.estimate.value[row, n]
    # Within a step of the output, it may be the result's rounding that is wrong.
    if not (activation and expected.format.ulp(right) < abs(got[row, n] - right) < np.inf):
        return None
    seen = f"counts as {got[row, n] / activation:.5g}, not {right / activation:.5g}"
    return Finding("a single product is wrong", f"alone in token {row}'s sum, the weight W[{n}, {columns[0]}] {seen}")
