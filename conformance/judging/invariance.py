"""Batch invariance: a token's bits depend neither on its neighbours nor on how many there are."""

import math
from collections.abc import Callable

import numpy as np

from conformance.bounds import Measure
from conformance.formats import load
from conformance.judging.checks import SMALL_ELEMENTS, outputs_of
from conformance.judging.standard import identical
from conformance.op import Caller, Finding, Problem, Verdict
from conformance.op.signature import Signature

# On both sides of the numbers of tokens at which kernels change their tiles, or split their sums.
BATCH_SIZES = (1, 3, 8, 16, 17, 33, 64, 65, 129, 300)


def check_invariance(problem: Problem, caller: Caller, is_claimed: Callable[[Signature], bool]) -> Verdict | None:
    """The failure, if the problem's tokens get other bits in some other batch that is claimed."""
    if problem.examiner or problem.driver or problem.op.elements(problem.params) > SMALL_ELEMENTS:
        return None
    rng, outputs = np.random.default_rng(0), outputs_of(problem, caller, problem.call)
    own = problem.size_of(problem.op.tokens) if problem.params.extents_of(problem.op.tokens) else None
    for size in (*BATCH_SIZES, *((own, 2 * own, 8 * own) if own else ())):
        other = problem.op.rebatched(problem, rng, size)
        if other is None or not is_claimed(other.problem.params):
            continue
        if problem.op.elements(other.problem.params) > 4 * SMALL_ELEMENTS:
            continue
        again = outputs_of(other.problem, caller, other.problem.call)
        tensors = problem.params.output_tensors.items()
        each = [(name, t.place_of(other.axis), a, b) for (name, t), a, b in zip(tensors, outputs, again, strict=True)]
        if not all(identical((first,), (second,)) for _, place, first, second in each if place is None):
            continue  # such as one dynamic scale for all tokens, which by definition depends on them all
        for name, place, first, second in each:
            if place is not None and not identical((wanted := first.take(other.picks, place),), (second,)):
                one, two = load(wanted), load(second)
                differing = np.argwhere((one != two) & ~(np.isnan(one) & np.isnan(two)))
                at = tuple(differing[0])
                evidence = (
                    f"{len(differing)} of {one.size} elements of {name} change: token {other.picks[at[place]]} of "
                    f"{first.shape[place]} has {one[at]:.9g}, and {two[at]:.9g} in a batch of {len(other.picks)}"
                )
                finding = Finding("not batch invariant, as it declares", cause=True, between_calls=True)
                return Verdict(Measure("batch invariance", math.inf, evidence), [finding])
    return None
