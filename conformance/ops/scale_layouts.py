"""Ops whose scales may be stored in a `scale_layout`. Such a problem is judged as the plain one that it stands for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from conformance.api import Numerics
from conformance.files.tensors import Stored
from conformance.formats import Array
from conformance.formats.scale_layouts import TILES, laid_out, with_padding
from conformance.op import Arguments, Comparison, Hypothesis, Op, Outputs, Pattern, Problem, Refuted, Relation, Rng
from conformance.op.signature import Objections, Signature, Tensor, Tensors, choice, flag, split

_O = TypeVar("_O", bound=type[Op])


def power_scales(since: int = 1) -> Any:
    return flag(claimable=True, exclusive=True, guessed=False, since=since)


def scale_layout(*layouts: str, since: int = 1) -> Any:
    return choice(layouts, None, exclusive=True, since=since)


class LaidOut(Signature):
    """The first base of a signature that has the field `scale_layout`."""

    scale_layout: str | None

    @property
    def plain(self) -> Signature:
        return self.changed(scale_layout=None)

    def in_layout(self, tensors: Tensors, *names: str) -> Tensors:
        """With the named scales as they are stored."""
        if not (layout := self.scale_layout):
            return tensors
        return {**tensors, **{name: _stored(layout, tensors[name]) for name in names}}

    def rules(self) -> Objections:
        yield from super().rules()
        if self.scale_layout == "packed" and not self.is_set("ue8m0"):
            yield "scale_layout", "only ue8m0 scales can be packed"

    def multiple_of(self, axis: str) -> int:
        return self.plain.multiple_of(axis) if self.scale_layout else super().multiple_of(axis)

    def indivisible(self) -> Objections:
        return self.plain.indivisible() if self.scale_layout else super().indivisible()

    @property
    def has_padding(self) -> bool:
        return any(tensor.layout for tensor in self.output_tensors.values())


def _stored(layout: str, plain: Any) -> Tensor:
    (rows, columns), (tall, wide) = plain.lengths, TILES[layout]
    rows = split(rows, tall, times=tall, ragged=True)
    columns = split(columns, wide, times=1 if layout == "packed" else wide, ragged=True)
    lengths = (rows, columns) if layout == "swizzled" else (columns, rows)
    return Tensor("int32" if layout == "packed" else plain.dtype, *lengths, is_scale=True, layout=layout)


def _laid_out(p: Signature, arguments: Arguments) -> dict[str, Any]:
    stored = {name: laid_out(each.layout, arguments[name]) for name, each in p.input_tensors.items() if each.layout}
    return {**arguments, **stored}


def _cropped(padded: Array, plain: Tensor, p: Signature) -> Array:
    rows, columns = plain.shape(p.size_of)
    return np.ascontiguousarray(padded[:rows, :columns])


def _plain(problem: Problem) -> Problem:
    def build() -> Problem:
        scales = {
            name: _cropped(with_padding(each.layout, problem.arguments[name]), p.plain.input_tensors[name], p)
            for name, each in p.input_tensors.items()
            if each.layout
        }
        return problem.changed(**scales, scale_layout=None)

    p = problem.params
    return problem.once("plain", build) if p.scale_layout else problem


def _like(problem: Problem, plain: Problem) -> Problem:
    """A plain problem in the layout of another."""
    if plain is _plain(problem):
        return problem
    if not (layout := problem.params.scale_layout):
        return plain
    stored = plain.changed(**_laid_out(problem.params, plain.arguments) | {"scale_layout": layout})
    stored.once("plain", lambda: plain)
    return stored


def _pattern(plain: Pattern) -> Pattern:
    def build(p: LaidOut, rng: Rng) -> Arguments | Sequence[Arguments]:
        if not p.scale_layout:
            return plain.build(p, rng)
        built = plain.build(p.plain, rng)
        return [_laid_out(p, call) for call in ([built] if isinstance(built, Mapping) else built)]

    pattern, reason = replace(plain, build=build), "this input goes with no scale_layout"
    return pattern.needing("scale_layout", lambda p: not p.scale_layout, reason) if plain.examiner else pattern


class _ScaleLayouts(Op):
    def judged(self, problem: Problem, outputs: Outputs) -> Outputs:
        p, plain = problem.params, list(outputs)
        for place, (name, tensor) in enumerate(p.output_tensors.items()):
            if tensor.layout:
                padded = with_padding(tensor.layout, outputs[place])
                plain[place] = _cropped(padded, p.plain.output_tensors[name], p)
                rows, columns = plain[place].shape
                if tensor.layout == "swizzled" and padded[:rows, columns:].view(np.uint8).any():
                    raise Refuted("contract", f"the columns that pad {name} are not zero")
        return tuple(plain)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        return super().compare(_plain(problem), outputs, numerics)

    def anticipate(self, problem: Problem, numerics: Numerics) -> None:
        super().anticipate(_plain(problem), numerics)

    def readings(self, problem: Problem, numerics: Numerics) -> Sequence[Problem]:
        return [_like(problem, each) for each in super().readings(_plain(problem), numerics)]

    def with_terms(self, problem: Problem, terms: Array) -> Problem:
        return _like(problem, super().with_terms(_plain(problem), terms))

    def from_tensor(self, p: LaidOut, rng: Rng, tensor: Stored) -> Arguments:
        layout, p.scale_layout = p.scale_layout, None
        arguments = super().from_tensor(p, rng, tensor)
        p.scale_layout = layout
        return _laid_out(p, arguments)

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        for relation in super().relations(_plain(problem), rng):
            arguments = _laid_out(problem.params, relation.arguments) | {"scale_layout": problem.params.scale_layout}
            yield replace(relation, arguments=arguments)

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        p, plain = problem.params, _plain(problem)
        for name in (name for name, each in p.input_tensors.items() if each.layout == "swizzled"):
            as_stored = _cropped(problem.arguments[name], p.plain.input_tensors[name], p)
            yield Hypothesis(f"reads {name} as if it were not swizzled", plain.changed(**{name: as_stored}))
        yield from super().hypotheses(plain, outputs)

    def rare_hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        return super().rare_hypotheses(_plain(problem), outputs)

    def features(self, problem: Problem) -> Iterator[tuple[str, Array]]:
        return super().features(_plain(problem))


def with_scale_layouts(op: _O) -> _O:
    """For an op that is written for plain scales, and whose signature is `LaidOut`."""
    patterns = {name: _pattern(each) for name, each in op.patterns.items()}
    members = {"patterns": patterns, "has_fixed_limits": op.compare is Op.compare, "__module__": op.__module__}
    return type(op.__name__, (_ScaleLayouts, op), members)  # type: ignore[return-value]
