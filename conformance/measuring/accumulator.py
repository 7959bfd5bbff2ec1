"""The width of an accumulator and how often it is promoted, read from outside.

A large term and its negative cancel, and a small one between them is all that the sum should hold. It is lost if
it shares an accumulator with the large one, and lies more bits below it than that keeps.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from conformance.api import Numerics
from conformance.formats import Array
from conformance.formats.numbers import binade
from conformance.measuring.samples import Bench
from conformance.op import Problem

_LARGE = 256.0
# The bits from the large term down to the small ones, and those from which a loss is float32's own.
_DEPTHS, _FLOAT32_DEPTH = np.arange(6, 22), 21
_PLACES = (1, 32, 64, 96, 128, 192, 256, 384, 512)
_MOST_FORMATS, _SHIFTS = 5, 6


@dataclass(frozen=True)
class Accumulator:
    bits: int
    promote_every: int | None


def narrow_accumulator(bench: Bench) -> Accumulator | None:
    """The narrowest among its formats; None if no term is lost, or the op has no sum to probe."""
    if bench.op.long_sum is None:
        return None
    problems = itertools.islice(bench.variants(*bench.op.long_sum), _MOST_FORMATS)
    found = [each for problem in problems if (each := _probe(bench, problem))]
    if not found:
        return None
    periods = [each.promote_every for each in found]
    return Accumulator(min(each.bits for each in found), None if None in periods else max(filter(None, periods)))


def _probe(bench: Bench, problem: Problem) -> Accumulator | None:
    widths: list[int] = []
    for place in (place for place in _PLACES if place + _SHIFTS < problem.op.terms_shape(problem)[1] // 2):
        kept, lost = _depths_at(bench, problem, place)
        if not (kept.size and np.any((lost > kept.max()) & (lost < _FLOAT32_DEPTH))):
            return Accumulator(min(widths), place) if widths else None
        widths.append(math.ceil(kept.max() - 1e-9) + 1)
    return Accumulator(min(widths), None) if widths else None


def _depths_at(bench: Bench, problem: Problem, place: int) -> tuple[Array, Array]:
    """How many bits below the large product the small ones lie that are kept, and those that are lost.

    Truncation shows only on a term of the sum's own sign, and a weight may be zero. So others nearby are tried.
    """
    rows, length = problem.op.terms_shape(problem)
    for shift, sign in itertools.product(range(_SHIFTS), (1, -1)):
        terms = np.zeros((-(-len(_DEPTHS) // rows) * rows, length))
        terms[:, shift], terms[:, length // 2 + shift] = _LARGE, -_LARGE
        terms[:, place + shift] = sign * _LARGE * np.exp2(-np.resize(_DEPTHS, len(terms)))
        first, *others = np.split(terms, len(terms) // rows)
        if (found := _outcome(bench, problem, first))[0].size:
            depths, is_kept = map(
                np.concatenate, zip(found, *(_outcome(bench, problem, t) for t in others), strict=True)
            )
            return depths[is_kept], depths[~is_kept]
    return np.zeros(0), np.zeros(0)


def _outcome(bench: Bench, problem: Problem, terms: Array) -> tuple[Array, Array]:
    op = problem.op
    whole, alone = op.with_terms(problem, terms), op.with_terms(problem, terms * (terms == _LARGE))
    outputs = bench.call(whole)
    (large, _), (small, got) = (op.compare(each, outputs, Numerics())[0] for each in (alone, whole))
    right, peak = small.estimate.value, large.estimate.value
    usable = (right * peak > 0) & (np.abs(right) > 4 * small.format.ulp(right)) & ~small.unbound
    return np.log2(binade(peak[usable]) / np.abs(right[usable])), np.abs(got[usable] / right[usable] - 1) < 0.6
