"""What the writers of a paged cache share. They change their tokens' slots, and no other byte."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from conformance.bounds import Estimate, Expected
from conformance.formats import Array, numpy_dtype
from conformance.formats.numbers import INT32
from conformance.op import Arguments, Comparison, Hypothesis, Problem, Rng
from conformance.op.signature import Signature, Tensor

SLOT_AXES = ("written token", "column")


class PagedWrite(Signature):
    """`spare` more pages hold no token. `own_pages` is the number in a user's own cache."""

    m: int
    page_size: int | None
    spare: int | None
    own_pages: int | None = None

    @property
    def pages(self) -> int:
        return self.own_pages or math.ceil((self.m or 0) / (self.page_size or 1)) + 2 + (self.spare or 0)

    def costed(self) -> Self:
        return self.changed(spare=self.spare and 1)

    def read_pages(self, cache: Array) -> Mapping[str, Any]:
        return {"own_pages": len(cache), "page_size": cache.shape[1]}

    def existing(self, rng: Rng) -> dict[str, Array]:
        """The caches, full of any bytes, and distinct slots but for -1. The last slot is free, for a -1 that wraps."""
        slots = self.pages * (self.page_size or 1)
        mapping = rng.choice(slots - 1, self.m, replace=False)
        mapping[mapping == mapping.max(initial=0)] = slots - 2
        mapping[2::7] = -1
        caches = {
            name: _any_bytes(rng, tensor, self) for name, tensor in self.input_tensors.items() if name in self.in_place
        }
        return {**caches, "slot_mapping": mapping.astype(np.int64)}


def _any_bytes(rng: Rng, tensor: Tensor, p: Signature) -> Array:
    shape, dtype = tensor.shape(p.size_of), numpy_dtype(tensor.dtype)
    return np.resize(rng.integers(0, 256, 4099, np.uint8), math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def written(arguments: Arguments, cache: Array) -> Array:
    """A row for each token that has a slot."""
    mapping = arguments["slot_mapping"]
    return cache.reshape(math.prod(cache.shape[:2]), -1)[mapping[mapping >= 0]]


def untouched(problem: Problem, name: str, after: Array) -> Comparison:
    before, mapping = problem.arguments[name], problem.arguments["slot_mapping"]
    rows = (each.reshape(math.prod(before.shape[:2]), -1).view(np.uint8) for each in (before, after))
    changed = np.count_nonzero(np.not_equal(*rows), axis=1)[:, None].astype(np.float64)
    changed[mapping[mapping >= 0]] = 0
    none = Estimate(np.zeros(changed.shape))
    return Expected(f"the bytes changed in other slots of {name}", ("slot", "column"), none, INT32), changed


def misplaced(problem: Problem, slots: int) -> Iterator[Hypothesis]:
    """Of the tokens that have no slot, any may be the last to write the one that is taken for theirs."""
    mapping = problem.arguments["slot_mapping"]
    for words, slot in (("the last one", slots - 1), ("the first one", 0)):
        for token in np.flatnonzero(mapping < 0)[[0, -1]] if (mapping < 0).any() else ():
            taken = np.where(np.arange(len(mapping)) == token, slot, np.where(mapping == slot, -1, mapping))
            yield Hypothesis(f"takes a slot of -1 for {words}", problem.changed(slot_mapping=taken))
    zeroed = {name: np.zeros_like(problem.arguments[name]) for name in problem.params.output_tensors}
    yield Hypothesis("clears the slots that it does not write", problem.changed(**zeroed))
