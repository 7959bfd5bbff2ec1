"""What a fault depends on: the kernel is called on arguments that leave one kind of mistake no room to show."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from conformance.diagnosis.operands import Factor, factors, scaled_part, summed_axes, tails
from conformance.formats import FLOAT_DTYPES, load, store
from conformance.op import Finding, Problem

# Whether the kernel passes with these arguments in place of the problem's.
Passes = Callable[..., bool]


def dependence(problem: Problem, passes: Passes) -> Finding | None:
    text = next((text for find in (_by_index, _by_terms, _by_size, _by_factor) for text in find(problem, passes)), None)
    return Finding(text.partition(":")[0], text, cause=True, keyed=False) if text else None


def _uniform(factor: Factor, place: int | None) -> Iterator[Any]:
    """Its first entries throughout; then the last and the extreme ones, in case it is their value that counts."""
    value = factor.value
    flat = (0, value.size - 1, np.argmin(load(value)), np.argmax(load(value)), np.argmin(np.abs(load(value))))
    for index in dict.fromkeys(np.unravel_index(each, value.shape) for each in flat):
        yield np.broadcast_to(value[index] if place is None else value.take([index[place]], place), value.shape).copy()


def _by_index(problem: Problem, passes: Passes) -> Iterator[str]:
    for factor in factors(problem):
        axes = list(factor.axes())
        for place, axis in [*axes, *[(None, "")] * (len(axes) > 1)]:
            if all(passes(**{factor.name: value}) for value in _uniform(factor, place)):
                along = f" along {axis}" if axis else ""
                yield f"takes {factor.name} from the wrong index{along}: it passes where all those are equal"


def _by_terms(problem: Problem, passes: Passes) -> Iterator[str]:
    for axis, length, name, place in summed_axes(problem) if problem.dense else ():
        for tail in tails(length):
            changed = scaled_part(problem.arguments[name], place, length, range(length - tail, length))
            if 2 * tail <= length and changed is not None and passes(**{name: changed}):
                yield f"gets the last {tail} of {axis.upper()} wrong: it passes where those of {name} are zero"


def _by_size(problem: Problem, passes: Passes) -> Iterator[str]:
    """An integer sum or a clamp that small operands do not reach."""
    name = next((name for _, _, name, _ in summed_axes(problem)), None)
    value = problem.arguments[name] if name else np.zeros(0)
    if value.dtype.name == "int8" and np.abs(load(value)).max(initial=0) > 32:
        divisor, smaller = 8, (load(value) / 8).astype(np.int8)
    elif value.dtype.name in FLOAT_DTYPES and np.abs(load(value)).max(initial=0) > 16:
        divisor, smaller = 256, store(load(value) / 256, value.dtype.name)
    else:
        return
    if name and passes(**{name: smaller}):
        yield f"an intermediate overflows or saturates: with {name} / {divisor} it passes"


def _by_factor(problem: Problem, passes: Passes) -> Iterator[str]:
    """Only for what is added: a scale of 1 also changes the size of all that follows it."""
    for factor in factors(problem):
        if factor.is_added and not factor.is_packed and passes(**{factor.name: factor.neutral}):
            yield f"misapplies {factor.name}: it passes where that is zero"
