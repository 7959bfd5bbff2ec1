"""The same tokens in another batch, for kernels that claim batch invariance."""

from dataclasses import dataclass, replace
from typing import Any

from conformance.formats import Array
from conformance.op.problem import Problem, Rng


@dataclass(frozen=True)
class Rebatch:
    """Along `axis`, entry i of the `problem`'s outputs is entry `picks[i]` of the original's."""

    problem: Problem
    axis: str
    picks: Array

    @classmethod
    def of(cls, problem: Problem, axis: str, picks: Array, arguments: dict[str, Any], **sizes: Any) -> "Rebatch":
        return cls(replace(problem.changed(**arguments), params=problem.params.changed(**sizes)), axis, picks)


def redrawn(problem: Problem, rng: Rng, axis: str, size: int) -> Rebatch | None:
    """`size` entries of an axis, drawn at random. None if neighbours along it share a scale, or there are none."""
    p, length = problem.params, problem.size_of(axis)
    if not length or any(extent.per > 1 or extent.padded_to or extent.plus for extent in p.extents_of(axis)):
        return None
    picks = rng.integers(0, length, size)
    places = {name: tensor.place_of(axis) for name, tensor in p.input_tensors.items()}
    taken = {name: problem.arguments[name].take(picks, place) for name, place in places.items() if place is not None}
    return Rebatch.of(problem, axis, picks, taken, **{axis: size})
