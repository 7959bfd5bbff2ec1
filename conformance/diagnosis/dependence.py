"""What a fault depends on: the kernel is called on arguments that leave one kind of mistake no room to show."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance.diagnosis.operands import Factor, factors, scaled_part, summed_axes
from conformance.formats import FLOAT_DTYPES, load, store
from conformance.op import Finding, Problem

# Whether the kernel passes with these arguments in place of the problem's.
Passes = Callable[..., bool]
_MIXTURES = 4


def dependence(problem: Problem, passes: Passes) -> Finding | None:
    text = next((text for find in (_by_index, _by_terms, _by_size, _by_factor) for text in find(problem, passes)), None)
    return Finding(text.partition(":")[0], text, cause=True, keyed=False) if text else None


def _uniform(factor: Factor, place: int | None) -> Iterator[Any]:
    """Its first entries throughout; then the last, the extreme and the middle ones, in case their value counts."""
    value = factor.value
    ranked = np.argsort(load(value), axis=None)
    flat = (0, value.size - 1, ranked[0], ranked[-1], ranked[value.size // 2], np.argmin(np.abs(load(value))))
    for index in dict.fromkeys(np.unravel_index(each, value.shape) for each in flat):
        yield np.broadcast_to(value[index] if place is None else value.take([index[place]], place), value.shape).copy()


def _mixed(uniform: Sequence[Any], place: int | None) -> Iterator[Any]:
    """Values that each pass alone, side by side. A fault that hangs on a value passes these too."""
    rng, shape = np.random.default_rng(0), uniform[0].shape
    along = [length if place in (None, axis) else 1 for axis, length in enumerate(shape)]
    for _ in range(_MIXTURES):
        choice = np.broadcast_to(rng.integers(0, len(uniform), along), shape)
        yield np.take_along_axis(np.stack(uniform), choice[None], 0)[0]


def _by_index(problem: Problem, passes: Passes) -> Iterator[str]:
    for factor in factors(problem):
        axes = list(factor.axes())
        for place, axis in [*axes, *[(None, "")] * (len(axes) > 1)]:
            uniform = list(_uniform(factor, place))
            if all(passes(**{factor.name: value}) for value in uniform) and not all(
                passes(**{factor.name: value}) for value in _mixed(uniform, place)
            ):
                along = f" along {axis}" if axis else ""
                yield f"takes {factor.name} from the wrong index{along}: it passes where all those are equal"


def _by_terms(problem: Problem, passes: Passes) -> Iterator[str]:
    for axis, length, name, place in summed_axes(problem) if problem.dense else ():

        def cures(start: int, stop: int, name: str = name, place: int = place, length: int = length) -> bool:
            changed = scaled_part(problem.arguments[name], place, length, range(start, stop))
            return changed is not None and passes(**{name: changed})

        if (part := _least_part(length, cures)) and 2 * len(part) <= length and not _is_any_part(part, length, cures):
            span = f"term {part.start}" if len(part) == 1 else f"terms {part.start} to {part[-1]}"
            span = f"the last {len(part)}" if part.stop == length else span
            yield f"gets {span} of {axis.upper()} wrong: it passes where those of {name} are zero"


def _least_part(length: int, cures: Callable[[int, int], bool]) -> range:
    start = bisect_left(range(1, length), True, key=lambda start: not cures(start, length))
    return range(start, start + 1 + bisect_left(range(start + 1, length), True, key=partial(cures, start)))


def _is_any_part(part: range, length: int, cures: Callable[[int, int], bool]) -> bool:
    """A sum that is merely too long is cured by leaving out others, too."""
    return not cures(part.start, part.stop) or cures(0, part.start) or cures(part.stop, length)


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
        cause = "is wrong only on large values, as when an intermediate overflows or saturates"
        yield f"{cause}: with {name} / {divisor} it passes"


def _by_factor(problem: Problem, passes: Passes) -> Iterator[str]:
    """Only for what is added: a scale of 1 also changes the size of all that follows it."""
    for factor in factors(problem):
        if factor.is_added and not factor.is_packed and passes(**{factor.name: factor.neutral}):
            yield f"misapplies {factor.name}: it passes where that is zero"
