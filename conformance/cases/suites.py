"""Expand a suite file into cases, and report all its mistakes at once."""

import itertools
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from conformance.cases.case import PROFILES, Case, Source
from conformance.cases.fitting import KINDS, Fit, can_fit
from conformance.cases.limits import objections
from conformance.cases.suite_model import EntryModel, SuiteModel
from conformance.errors import InputError, suggest
from conformance.files.document import Document, Location, listed
from conformance.files.tensors.reading import matching_names, tensor_headers
from conformance.gating import requires
from conformance.op import Op
from conformance.ops import get_op
from conformance.ops.registry import added_ops
from conformance.references import JUDGE, LIBRARIES

MOST_CASES = 200_000
EXTENSIONS = "extensions"

_T = TypeVar("_T")
_Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Suite:
    """The cases of all profiles, and the entries whose cases hang on a method's claims."""

    cases: list[Case]
    fits: list[Fit]


def load_suite(path: Path) -> list[Case]:
    """The cases that hang on no method."""
    return read_suite(path).cases


def read_suite(path: Path, ops: Collection[str] = ()) -> Suite:
    """A case that is declared twice keeps its smallest profile. With `ops`, others' entries are not even checked."""
    document = Document.read(path)
    suite = document.validate(SuiteModel, document.data)
    entries = [_Entry(document, *each, suite.suite if suite else "") for each in document.entries("cases", EntryModel)]
    entries = [each for each in entries if not ops or {*ops, EXTENSIONS}.intersection(map(str.lower, each.entry.op))]
    blocks = [block for entry in entries if entry.entry.fit is None for block in entry.blocks()]
    total = 0
    for block in blocks:
        total += block.size
        if total > MOST_CASES:
            message = f"this brings the file to {total:,} cases, over the limit of {MOST_CASES:,}"
            document.complain(block.entry.location, message)
            raise document.error()
    cases: dict[str, Case] = {}
    for block in blocks:
        for case in block.cases():
            block.entry.attempt(("source",), add_case, cases, case)
    fits = [fit for entry in entries if entry.entry.fit is not None for fit in entry.fits(cases.values())]
    document.finish()
    return Suite(list(cases.values()), fits)


def add_case(cases: dict[str, Case], case: Case) -> bool:
    """Put a case under its id, unless it is there with as small a profile. Gives whether it was put.

    Raises `InputError` if that id stands for other tensors, since one of the two would never run.
    """
    other = cases.get(case.id)
    if other is not None and other.source != case.source:
        raise InputError(f"{case.id} is also the id of other tensors, at {other.file}:{other.line}; rename one of them")
    if other is None or not other.in_profile(case.profile):
        cases[case.id] = case
    return cases[case.id] is case


def make_case(op_name: str, pattern: str = "normal", **values: Any) -> Case:
    """One case outside any file, checked as a suite's would be."""
    op = get_op(op_name)
    for name in values.keys() - op.parameters.keys():
        raise InputError(f"{op.name} has no parameter {name!r}; {suggest(name, op.parameters)}")
    parsed = {name: param.parse(values.get(name, param.default)) for name, param in op.parameters.items()}
    case = Case(op.name, parsed, _named("input", pattern, list(op.patterns)))
    for _, objection in objections(op, case.params, case.pattern):
        raise InputError(objection)
    return case


def _named(what: str, name: str, valid: Sequence[str]) -> str:
    if name.lower() not in valid:
        raise InputError(f"there is no {what} {name!r}; {suggest(name, valid)}")
    return name.lower()


def _stored_dtype(op: Op, source: Source | None) -> _Axes:
    """Where a local file gives all the arguments, `dtype` defaults to that of the tensor that it stands for."""
    if source is None or source.hub or "dtype" not in op.parameters or op.laid_out[0] not in source.arguments:
        return {}
    path = Path(source.file)
    dtype = tensor_headers(path)[matching_names(path, source.arguments[op.laid_out[0]])[0]].dtype
    try:
        return {"dtype": [op.parameters["dtype"].parse("float32" if dtype == "float64" else dtype)]}
    except InputError:
        return {}


@dataclass(frozen=True)
class _Block:
    """One op's grid, read and counted but not yet expanded."""

    entry: "_Entry"
    op: Op
    inputs: list[tuple[str, Source | None]]
    axes: _Axes
    places: Mapping[str, Location]
    shared: Mapping[str, Any]

    @property
    def size(self) -> int:
        return max(len(self.inputs), 1) * math.prod(map(len, self.axes.values()))

    def cases(self) -> Iterator[Case]:
        for combination in itertools.product(*self.axes.values()):
            values = dict(zip(self.axes, combination, strict=True))
            # Where no input is valid, the grid's own mistakes are still shown.
            for pattern, source in self.inputs or [("", None)]:
                found = objections(self.op, self.op.signature(**values), pattern)
                for name, objection in found:
                    self.entry.complain(self.places.get(name, ("grid",)), objection)
                if self.inputs and not found:
                    yield Case(self.op.name, values, pattern, source, **self.shared)


@dataclass(frozen=True)
class _Entry:
    document: Document
    location: Location
    entry: EntryModel
    suite: str

    def complain(self, where: Location, message: str) -> None:
        self.document.complain((*self.location, *where), message)

    def attempt(self, where: Location, compute: Callable[..., _T], *arguments: Any) -> list[_T]:
        """`[compute(*arguments)]`, or a complaint and `[]`."""
        try:
            return [compute(*arguments)]
        except InputError as error:
            self.complain(where, str(error))
            return []

    def fits(self, cases: Collection[Case]) -> Iterator[Fit]:
        entry, kinds = self.entry, ["all", *KINDS]
        for name in sorted(entry.model_fields_set - {"op", "fit", "profile"}):
            self.complain((name,), f"{name} does not go with fit, whose cases follow from each method's claims")
        asked = [
            kind for name in entry.fit or () for kind in self.attempt(("fit",), _named, "kind to fit", name, kinds)
        ]
        profile = next(iter(self.attempt(("profile",), _named, "profile", entry.profile, PROFILES)), PROFILES[0])
        place: dict[str, Any] = {"suite": self.suite, "file": str(self.document.path)}
        place |= {"profile": profile, "line": self.document.line(self.location)}
        for name in map(str.lower, entry.op):
            for op in filter(can_fit, added_ops()) if name == EXTENSIONS else self.attempt(("op",), get_op, name):
                if not can_fit(op):
                    self.complain(("op",), f"{op.name} has no signature of tensors, so no case can be fitted to it")
                    continue
                own = (case for case in cases if case.op_name == op.name and case.profile == PROFILES[0])
                examples = [case for case in own if not (case.source or case.requires) and case.reference == JUDGE]
                like = Case(op.name, dict.fromkeys(op.parameters), **place)
                yield Fit(like, tuple(KINDS if "all" in asked else asked), examples)

    def blocks(self) -> Iterator[_Block]:
        entry = self.entry
        profile = self.attempt(("profile",), _named, "profile", entry.profile, PROFILES)
        reference = self.attempt(("reference",), _named, "reference", entry.reference, [JUDGE, "gguf", *LIBRARIES])
        needs = requires.joined("and", entry.requires)
        if needs is not None:
            self.attempt(("requires",), requires.parse, needs)
        shared: dict[str, Any] = {
            "reference": next((name for name in reference if name in LIBRARIES), JUDGE),
            "tolerances": entry.model_dump(include={"atol", "rtol", "nmse"}, exclude_none=True),
            "requires": needs,
            "profile": next(iter(profile), PROFILES[0]),
            "suite": self.suite,
            "file": str(self.document.path),
            "line": self.document.line(self.location),
        }
        if "grid" in entry.model_fields_set and not entry.grid:
            self.complain(("grid",), "the grid is empty; leave it out to take the defaults")
        for op in (op for name in entry.op for op in self.attempt(("op",), get_op, name.lower())):
            inputs = self.inputs(op)
            defaults = {
                name: [None if param.from_source and entry.source else param.default]
                for name, param in op.parameters.items()
            }
            for _, source in inputs[:1]:
                defaults |= _stored_dtype(op, source)
            grid = self.axes(op, entry.grid, ("grid",))
            for index, further in enumerate(entry.each):
                axes = defaults | grid | self.axes(op, further, ("each", index))
                places: dict[str, Location] = {name: ("grid", name) for name in grid}
                places |= {name: ("each", index, name) for name in further}
                yield _Block(self, op, inputs, axes, places, shared)

    def inputs(self, op: Op) -> list[tuple[str, Source | None]]:
        if self.entry.source is not None:
            if self.entry.inputs:
                self.complain(("inputs",), "give either inputs or a source, not both")
            return [("", source) for found in self.attempt(("source",), self.sources, op) for source in found]
        names = enumerate(self.entry.inputs or [next(iter(op.patterns))])
        found = (self.attempt(("inputs", i), _named, f"{op.name} input", name, list(op.patterns)) for i, name in names)
        return [(pattern, None) for pattern in itertools.chain.from_iterable(found)]

    def sources(self, op: Op) -> list[Source]:
        """A local file's patterns are matched now, for a case each; a repo's when the case runs."""
        model = self.entry.source
        assert model is not None
        if not model.file.isprintable():
            raise InputError(f"{model.file!r} is no name of a file; inside double quotes, write \\ as /")
        file = model.file if model.hub else os.path.abspath(self.document.path.parent / os.path.expanduser(model.file))
        if model.revision and not model.hub:
            raise InputError("revision goes with hub")
        if model.arguments and "tensors" in model.model_fields_set:
            raise InputError("give either tensors or arguments, not both")
        for name in model.arguments.keys() - {*op.arguments, *op.optional}:
            raise InputError(f"{op.name} has no argument {name!r}; {suggest(name, [*op.arguments, *op.optional])}")
        names = list(model.arguments.values()) or model.tensors
        if not model.hub:
            names = [name for pattern in names for name in matching_names(Path(file), pattern)]
        if model.arguments and len(names) > len(model.arguments):
            raise InputError(f"each argument takes one tensor, but their patterns match {len(names)}")
        if model.arguments:
            return [Source(file, model.hub, model.revision, arguments=model.arguments)]
        return [Source(file, model.hub, model.revision, name) for name in names]

    def axes(self, op: Op, grid: Mapping[str, Any], where: Location) -> _Axes:
        axes = {}
        for name, raw in grid.items():
            param, place = op.parameters.get(name), (*where, name)
            if param is None:
                self.complain(place, f"{op.name} has no parameter {name!r}; {suggest(name, op.parameters)}")
                continue
            if raw == []:
                self.complain(place, f"{name} has no values, so the grid is empty")
            items = enumerate(listed(raw))
            parsed = (value for index, item in items for value in self.attempt((*place, index), param.parse, item))
            axes[name] = list(dict.fromkeys(parsed))
        return axes
