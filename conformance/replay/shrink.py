"""Make a failure as small as it will go: a smaller case, then a crop of its tensors, then zeros for what is idle."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from conformance.cases import Case, build_problems, make_case
from conformance.engine import Outcome, Runner
from conformance.errors import InputError
from conformance.files.results import BACKEND_FAULTS
from conformance.formats import Array
from conformance.op import Problem

# A pattern that needs all of some values makes up for a smaller shape by more calls.
_MOST_CALLS = 64
_TILES = (1, 8, 32, 64, 128, 256)


@dataclass(frozen=True)
class Shrunk:
    """The smallest failing `case`, whose id replays it, and the `smallest` failure, on a `problem` of its own."""

    case: Case
    smallest: Outcome
    problem: Problem
    finished: bool


def shrink(runner: Runner, failure: Outcome, problem: Problem, seconds: float) -> Shrunk:
    deadline = time.monotonic() + seconds
    searches = [_Search(runner, failure, problem, deadline, drops_options=True).run()]
    if _options(searches[0].case) != _options(failure.task.case):  # an option, as a static scale, may need less data
        searches.append(_Search(runner, failure, problem, deadline, drops_options=False).run())
    search = min(searches, key=lambda each: problem.op.elements(each.problem.params))
    finished, explained = not search.late, runner.examine(search.best.task, [search.problem], deep=True)
    smallest = explained if explained.status in BACKEND_FAULTS else search.best
    if not any(finding.cause for finding in smallest.verdict.findings):  # too little evidence may be left
        causes = [replace(each, text=f"in the whole case: {each}") for each in failure.verdict.findings if each.cause]
        smallest = replace(smallest, verdict=replace(smallest.verdict, findings=causes + smallest.verdict.findings))
    return Shrunk(search.case, smallest, search.problem, finished)


def _symptom(failure: Outcome) -> tuple[object, ...]:
    """What must stay the same, so that the search does not slip to another fault."""
    verdict = failure.verdict
    if verdict.comparisons:
        return "limits", bool(np.isinf(verdict.measure.share))
    first = [finding.kind for finding in verdict.findings[:1]]
    return failure.status, verdict.measure.check, verdict.measure.check == "repeat" or first


def _smaller_sizes(size: int) -> list[int]:
    """About half, then a tile less, for each usual tile."""
    sizes = [-(-size // (2 * tile)) * tile for tile in _TILES] + [size - tile for tile in _TILES]
    return sorted({smaller for smaller in sizes if smaller > 0 and size / 2 <= smaller < size})


def _simpler_values(case: Case) -> Iterator[Mapping[str, Any]]:
    for name, param in case.op.parameters.items():
        value = case.values[name]
        if param.kind == "count" and param.from_source and value:
            yield from ({name: size} for size in _smaller_sizes(value))
    lengths = {name: value for name, value in case.values.items() if isinstance(value, tuple)}
    for index in range(len(first := next(iter(lengths.values()), ()))):
        if len(first) > 1:
            yield {name: value[:index] + value[index + 1 :] for name, value in lengths.items()}
        for name, value in lengths.items():
            yield from ({name: (*value[:index], size, *value[index + 1 :])} for size in _smaller_sizes(value[index]))


def _options(case: Case) -> list[str]:
    """The parameters that are set and need not be."""
    optional = (name for name, param in case.op.parameters.items() if param.default is None and name != "repeat")
    return [name for name in optional if case.values[name] is not None]


def _window(array: Array, shape: Sequence[int], *, at_end: bool) -> Array:
    spans = (slice(have - want, None) if at_end else slice(want) for have, want in zip(array.shape, shape, strict=True))
    return np.ascontiguousarray(array[tuple(spans)])


_Candidate = tuple[Case, Sequence[Problem]]


@dataclass
class _Search:
    runner: Runner
    best: Outcome
    problem: Problem
    deadline: float
    drops_options: bool
    case: Case = field(init=False)

    def run(self) -> Self:
        if self.best.task.case.source is None:
            self.descend(self.smaller_cases)
        self.case = self.best.task.case
        self.descend(self.crops)
        scales = [name for name, tensor in self.problem.params.input_tensors.items() if tensor.is_scale]
        for name in self.case.op.laid_out:
            if name not in scales:
                self.clear(name)
        return self

    @property
    def late(self) -> bool:
        return time.monotonic() > self.deadline

    def accept(self, case: Case, problems: Sequence[Problem]) -> bool:
        """Take this candidate if it fails in the same way."""
        outcome = self.runner.examine(replace(self.best.task, case=case), problems, explain=False)
        if outcome.status not in BACKEND_FAULTS or _symptom(outcome) != _symptom(self.best):
            return False
        self.best, self.problem = outcome, outcome.problem or problems[0]
        return True

    def descend(self, candidates: Callable[[], Iterator[_Candidate]]) -> None:
        while any(self.late or self.accept(*candidate) for candidate in candidates()) and not self.late:
            pass

    def _changed(self, changes: Mapping[str, Any]) -> Case | None:
        """The best case with other values, if the op allows them."""
        case = self.best.task.case
        pattern = next(iter(case.op.patterns)) if case.source else case.pattern
        try:
            made = make_case(case.op_name, pattern, **{**self.problem.params.stated(), **changes})
        except InputError:
            return None
        return replace(made, reference=case.reference, tolerances=case.tolerances)

    def smaller_cases(self) -> Iterator[_Candidate]:
        unset = [{name: None} for name in _options(self.best.task.case) if self.drops_options]
        for case in filter(None, map(self._changed, [*_simpler_values(self.best.task.case), *unset])):
            claimed = (method := self.best.task.method) and not method.refusal(case.params)
            if claimed and len(problems := build_problems(case, self.runner.seed)) <= _MOST_CALLS:
                yield case, problems

    def crops(self) -> Iterator[_Candidate]:
        """Any window of the tensors is a valid input too, but along an axis that ids would then point outside of."""
        problem, named = self.problem, {tensor.indexes or tensor.splits for tensor in self.problem.params.tensors}
        axes = (name for name, param in problem.op.parameters.items() if param.kind == "count" and param.from_source)
        named |= {"spare"}  # it decides how many pages there are
        sizes = [(name, problem.size_of(name) or 0) for name in axes if name not in named]
        changes = ({name: smaller} for name, size in sizes for smaller in _smaller_sizes(size))
        for case in filter(None, map(self._changed, changes)):
            shapes = self._shapes(case)
            for at_end in (False, True) if shapes else ():
                windows = {
                    name: _window(problem.arguments[name], shape, at_end=at_end) for name, shape in shapes.items()
                }
                yield case, [replace(problem.changed(**windows), params=case.params, title="")]

    def _shapes(self, case: Case) -> dict[str, tuple[int, ...]]:
        """The shapes of a smaller case's tensors; none if they do not fit."""
        shapes, present = case.op.shapes(case.params), self.problem.arguments
        fits = all(
            isinstance(present[name], np.ndarray) and np.less_equal(shape, present[name].shape).all()
            for name, shape in shapes.items()
        )
        return shapes if fits else {}

    def clear(self, name: str) -> None:
        """Zero ever shorter runs of one tensor's elements, and keep each that leaves the failure."""
        places = np.flatnonzero(self.problem.arguments[name].astype(np.float32) != 0)
        runs = [places]
        while runs and not self.late:
            run = runs.pop()
            cleared = self.problem.arguments[name].copy()
            cleared.flat[run] = 0
            # With most terms gone, rounding errors are no longer known to be independent.
            candidate = replace(self.problem.changed(**{name: cleared}), dense=False)
            if len(run) and not self.accept(self.best.task.case, [candidate]) and len(run) > max(len(places) // 256, 1):
                runs += np.array_split(run, 2)
