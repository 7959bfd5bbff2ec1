"""A large problem as shuffled copies of a small one, which the float64 judge can afford.

The entries of a signature's independent axes do not affect each other, so a problem that repeats them has results
that repeat too. The kernel runs at full size, and reduced axes such as K are never shortened.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from conformance.cases import Case, build_problems
from conformance.formats import Array
from conformance.op import Problem
from conformance.op.signature import Tensor


@dataclass(frozen=True)
class Repetition:
    """Unit i of the full axis is unit `order[i] % units` of the sample, in copy `order[i] // units`.

    Attributes:
        arguments: Where the axis lies in the arguments that have it. The others are shared by all copies.
        outputs: The same for the outputs.
        ids: The arguments whose values name entries of this axis.
    """

    units: int
    order: Array
    arguments: Mapping[str, int]
    outputs: Mapping[str, int]
    ids: tuple[str, ...]

    @property
    def copies(self) -> int:
        return len(self.order) // self.units


@dataclass(frozen=True)
class Sample:
    problem: Problem
    repetitions: tuple[Repetition, ...]


def _units(case: Case, axis: str, enough: int) -> int | None:
    """The sample's length in units: the least that is enough and divides the axis. None if that is all of it."""
    p, unit = case.params, case.params.unit_of(axis)
    whole, ragged = divmod(case.values[axis], unit)
    divisors = (units for units in range(max(-(-enough // unit), 2), whole // 2 + 1) if whole % units == 0)
    valid = (
        units for units in divisors if not any(case.op.objections(p.changed(**{axis: units * unit}), case.pattern))
    )
    return None if ragged else next(valid, None)


def shortened(case: Case) -> tuple[Case, dict[str, int]]:
    """The case that is judged, and its length in units along each axis on which it is shorter."""
    p = case.params
    if case.source is not None or p.layout:
        return case, {}
    short = {axis: units for axis, enough in p.independent().items() if (units := _units(case, axis, enough))}
    lengths = {axis: units * p.unit_of(axis) for axis, units in short.items()}
    return replace(case, values={**case.values, **lengths}), short


def _places(tensors: Mapping[str, Tensor], axis: str) -> dict[str, int]:
    return {name: place for name, tensor in tensors.items() if (place := tensor.place_of(axis)) is not None}


def build_sample(case: Case, seed: int) -> Sample:
    """Of a case with several calls, the first is taken."""
    (small, short), p, rng = shortened(case), case.params, case.rng(seed)
    repetitions = (
        Repetition(
            units,
            rng.permutation(case.values[axis] // p.unit_of(axis)),
            _places(p.input_tensors, axis),
            _places(p.output_tensors, axis),
            tuple(name for name, tensor in p.input_tensors.items() if tensor.indexes == axis),
        )
        for axis, units in short.items()
    )
    return Sample(build_problems(small, seed)[0], tuple(repetitions))
