"""The faults that any op can have in its scales, zero points, sums and ids, derived from its signature."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.formats import E8M0_BIAS, FLOAT_DTYPES, Array, load, store
from conformance.formats.mx import E8M0_NAN
from conformance.formats.numbers import BFLOAT16, FLOAT16
from conformance.op import Hypothesis, Outputs, Problem
from conformance.op.signature import Tensor

_TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_SPREAD = 6


@dataclass(frozen=True)
class Factor:
    """A scale among the arguments or, if it `is_added`, a zero point, an offset or a bias."""

    name: str
    value: Any
    tensor: Tensor | None = None

    @property
    def is_added(self) -> bool:
        return self.tensor is not None and self.tensor.is_added

    @property
    def is_packed(self) -> bool:
        return self.tensor is not None and self.tensor.is_packed

    def mapped(self, change: Callable[[Array], Array]) -> Any:
        """With each number that it stands for changed."""
        if self.tensor is None:
            return float(change(np.asarray(self.value, np.float64)))
        if self.value.dtype.name == "uint8" and not self.is_added:
            exponents = np.log2(np.abs(change(np.exp2(load(self.value) - E8M0_BIAS))))
            codes = np.clip(np.rint(exponents) + E8M0_BIAS, 0, E8M0_NAN - 1).astype(np.uint8)
            return np.where(self.value == E8M0_NAN, self.value, codes)
        if self.value.dtype.kind in "iu":
            return np.asarray(change(self.value.astype(np.float64))).astype(self.value.dtype)
        return store(change(load(self.value)), self.value.dtype.name, saturate=True)

    @property
    def neutral(self) -> Any:
        return self.mapped(np.zeros_like if self.is_added else np.ones_like)

    def axes(self) -> Iterator[tuple[int, str]]:
        """Those with several entries, each as a place and in words."""
        for place, extent in self.tensor.extents if self.tensor else ():
            if self.value.shape[place] > 1:
                yield place, extent.axis if extent.per == 1 or self.is_packed else f"{extent.axis}, by groups"


def factors(problem: Problem) -> list[Factor]:
    declared, given = problem.params.arguments(), problem.arguments
    tensors = {name: each for name, each in problem.params.input_tensors.items() if each.is_scale or each.is_added}
    tensors = {name: each for name, each in tensors.items() if not each.layout}
    found = [Factor(name, given[name], tensor) for name, tensor in tensors.items() if np.size(given.get(name, ()))]
    found = [factor for factor in found if factor.value is not None]
    return found + [Factor(name, given[name]) for name, kind in declared.items() if kind is float and given.get(name)]


def summed_axes(problem: Problem) -> Iterator[tuple[str, int, str, int]]:
    """Each axis that no output has, with its length, and an operand that holds it entry by entry, and where."""
    p = problem.params
    kept = {extent.axis for tensor in p.output_tensors.values() for _, extent in tensor.extents}
    seen = {"pages", "page_size"}  # places in a cache are no terms
    for name, tensor in p.input_tensors.items():
        for place, extent in (
            () if tensor.is_scale or tensor.is_added or tensor.indexes or tensor.splits else tensor.extents
        ):
            if extent.axis not in kept | seen and not extent.plus and p.flops() and not _has_zero_point(problem, name):
                seen.add(extent.axis)
                yield extent.axis, problem.size_of(extent.axis) or 0, name, place


def _has_zero_point(problem: Problem, name: str) -> bool:
    return problem.arguments[name].dtype.kind in "iu" and any(
        factor.is_added and factor.value.dtype.kind in "iu" and factor.name.startswith(name)
        for factor in factors(problem)
    )


def _tails(length: int) -> list[int]:
    return sorted(tail for tail in {1, *_TILES, *(length % tile for tile in _TILES)} if 0 < tail <= length * 3 // 4)


def scaled_part(array: Array, place: int, length: int, part: range, factor: float = 0.0) -> Array | None:
    """With the entries of `part` of an axis multiplied; None if they share words with others, or are codes."""
    start, stop = (end * array.shape[place] / length for end in (part.start, part.stop))
    if not (start.is_integer() and stop.is_integer()) or (factor and array.dtype.name not in FLOAT_DTYPES):
        return None
    changed, index = array.copy(), (*[slice(None)] * place, slice(int(start), int(stop)))
    changed[index] = store(factor * load(array[index]), array.dtype.name) if factor else 0
    return changed


def common_hypotheses(problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
    found = factors(problem)
    for factor in found:
        for cause, value in itertools.chain(_wrong_values(factor), _wrong_indices(factor)):
            if not np.array_equal(value, factor.value):
                yield Hypothesis(cause, problem.changed(**{factor.name: value}))
    scales = [factor for factor in found if not factor.is_added]
    for group in (group for size in (2, 3) for group in itertools.combinations(scales, size)):
        names = " and ".join(factor.name for factor in group)
        yield Hypothesis(f"ignores {names}", problem.changed(**{factor.name: factor.neutral for factor in group}))
    for one, other in itertools.permutations(scales, 2):
        if np.shape(one.value) == np.shape(other.value) and type(one.neutral) is type(other.neutral):
            yield Hypothesis(f"uses {other.name} for {one.name}", problem.changed(**{one.name: other.value}))
    yield from _wrong_sums(problem, outputs) if problem.dense else ()
    yield from _wrong_ids(problem)
    for place, (name, tensor) in enumerate(problem.params.output_tensors.items()):
        if (tensor.is_scale or tensor.is_added) and min((scale := outputs[place]).shape) > 1 and scale.ndim == 2:
            mended = scale.reshape(scale.shape[::-1]).T
            yield Hypothesis(f"stores {name} transposed", outputs=(*outputs[:place], mended, *outputs[place + 1 :]))


def _wrong_values(factor: Factor) -> Iterator[tuple[str, Any]]:
    name = factor.name
    yield f"ignores {name}", factor.neutral
    if factor.is_packed:
        return
    if factor.is_added:
        yield f"applies {name} twice", factor.mapped(lambda x: 2 * x)
        yield f"gives {name} the wrong sign", factor.mapped(np.negative)
        for step in (1, -1) if factor.value.dtype.kind == "i" else ():
            yield f"takes {name} for 1 {'more' if step > 0 else 'less'} than it is", factor.value + step
        return
    yield f"applies {name} twice", factor.mapped(np.square)
    yield f"takes {name} for its reciprocal", factor.mapped(np.reciprocal)
    yield f"drops the sign of {name}", factor.mapped(np.abs)
    for fmt in (FLOAT16, BFLOAT16):
        yield f"rounds {name} to {fmt.name}", factor.mapped(fmt.round)
    for rounding in (np.floor, np.rint, np.ceil):
        powers = factor.mapped(lambda x, r=rounding: np.copysign(np.exp2(r(np.log2(np.abs(x)))), x))  # type: ignore[misc]
        yield f"rounds {name} to a power of two", powers


def _wrong_indices(factor: Factor) -> Iterator[tuple[str, Any]]:
    name, value = factor.name, factor.value
    for place, axis in factor.axes():
        length = value.shape[place]
        index = np.arange(length)
        taken = [("always the first", 0 * index), ("always the last", 0 * index + length - 1)]
        for words, moved in (("the next", index + 1), ("the one before", index - 1), ("twice its own", 2 * index)):
            taken += [(words, moved % length), (words, moved.clip(0, length - 1))]
        if length > 2:
            taken += [("half its own", index // 2), ("in reverse order", index[::-1])]
            taken += [("its neighbour's, in pairs", np.minimum(index ^ 1, length - 1))]
            taken += [(f"its own modulo {tile}", index % tile) for tile in _TILES if tile < length]
        distinct = {indices.tobytes(): (words, indices) for words, indices in reversed(taken)}
        for words, indices in reversed(distinct.values()):
            yield f"takes {name} from the wrong index along {axis}: {words}", value.take(indices, place)
    if np.ndim(value) > 1 and min(value.shape[-2:]) > 1:
        flipped = value.reshape(*value.shape[:-2], *value.shape[:-3:-1]).swapaxes(-1, -2)
        yield f"reads {name} transposed", flipped


def _wrong_ids(problem: Problem) -> Iterator[Hypothesis]:
    """In a tensor that names experts or slots, and where -1 names none."""
    for name, tensor in problem.params.input_tensors.items():
        if tensor.indexes and (ids := problem.arguments.get(name)) is not None:
            wrong = {f"takes -1 in {name} for 0": ids.clip(0)}
            for narrow in ("int8", "uint8", "int16", "uint16"):
                wrong[f"holds {name} in {narrow}"] = np.where(
                    ids < 0, ids, ids.astype(narrow).astype(ids.dtype).clip(-1)
                )
            changed = ((cause, value) for cause, value in wrong.items() if not np.array_equal(value, ids))
            yield from (Hypothesis(cause, problem.changed(**{name: value})) for cause, value in changed)


def _wrong_sums(problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
    """A share of a random sum's terms makes an error of about that share's square root."""
    expected, got = problem.op.compare(problem, outputs, Numerics())[0]
    share = expected.distance(got) ** 2
    for axis, length, name, place in summed_axes(problem):
        for tail in (tail for tail in _tails(length) if share / _SPREAD < tail / length < share * _SPREAD):
            parts = {"last": range(length - tail, length)} | ({"first": range(tail)} if tail in _TILES else {})
            for end, part in parts.items():
                for factor, words in ((0, "leaves the {} out of the sum"), (2, "counts the {} twice")):
                    if (changed := scaled_part(problem.arguments[name], place, length, part, factor)) is not None:
                        yield Hypothesis(
                            words.format(f"{end} {tail} of {axis.upper()}"), problem.changed(**{name: changed})
                        )
