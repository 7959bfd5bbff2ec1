"""Expand a suite file into cases, and report all its mistakes at once."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from conformance.errors import InputError, suggest
from conformance.gating import requires
from conformance.ops import get_op
from conformance.ops.base import Op
from conformance.ops.params import Params
from conformance.references import JUDGE, LIBRARIES
from conformance.sources.files import matching_names
from conformance.suite.case import PROFILES, Case, Source
from conformance.suite.document import Document, Location
from conformance.suite.models import EntryModel, SuiteModel

_T = TypeVar("_T")


def load_suite(path: Path) -> list[Case]:
    """The cases of all profiles. One that is declared twice keeps its smallest profile."""
    document = Document.read(path)
    suite = document.validate(SuiteModel, document.data)
    entries = document.data.get("cases") if isinstance(document.data, dict) else None
    cases: dict[str, Case] = {}
    for index, raw in enumerate(entries if isinstance(entries, list) else []):
        location = ("cases", index)
        if entry := document.validate(EntryModel, raw, location):
            for case in _Entry(document, location, entry, suite.suite if suite else "").cases():
                if case.id not in cases or not cases[case.id].in_profile(case.profile):
                    cases[case.id] = case
    document.finish()
    return list(cases.values())


def make_case(op_name: str, pattern: str = "normal", **values: Any) -> Case:
    """One case outside any file, checked as a suite's would be."""
    op = get_op(op_name)
    for name in values.keys() - op.parameters.keys():
        raise InputError(f"{op.name} has no parameter {name!r}; {suggest(name, op.parameters)}")
    parsed = {name: param.parse(values.get(name, param.default)) for name, param in op.parameters.items()}
    case = Case(op.name, parsed, _named("input", pattern, list(op.patterns)))
    for _, objection in op.objections(case.params, case.pattern):
        raise InputError(objection)
    return case


def _named(what: str, name: str, valid: Sequence[str]) -> str:
    if name.lower() not in valid:
        raise InputError(f"there is no {what} {name!r}; {suggest(name, valid)}")
    return name.lower()


@dataclass(frozen=True)
class _Entry:
    document: Document
    location: Location
    entry: EntryModel
    suite: str

    def attempt(self, where: Location, compute: Callable[..., _T], *arguments: Any) -> list[_T]:
        """`[compute(*arguments)]`, or a complaint and `[]`."""
        try:
            return [compute(*arguments)]
        except InputError as error:
            self.document.complain((*self.location, *where), str(error))
            return []

    def cases(self) -> Iterator[Case]:
        entry = self.entry
        profile = self.attempt(("profile",), _named, "profile", entry.profile, PROFILES)
        reference = self.attempt(("reference",), _named, "reference", entry.reference, [JUDGE, "gguf", *LIBRARIES])
        if entry.requires is not None:
            self.attempt(("requires",), requires.parse, entry.requires)
        shared: dict[str, Any] = {
            "reference": next((name for name in reference if name in LIBRARIES), JUDGE),
            "tolerances": entry.model_dump(include={"atol", "rtol", "nmse"}, exclude_none=True),
            "requires": entry.requires,
            "profile": next(iter(profile), PROFILES[0]),
            "suite": self.suite,
            "file": str(self.document.path),
            "line": self.document.line(self.location),
        }
        for op in (op for name in entry.op for op in self.attempt(("op",), get_op, name)):
            inputs = self.inputs(op)
            for values in self.combinations(op):
                for pattern, source in inputs:
                    objections = list(op.objections(Params(**values), pattern))
                    for name, objection in objections:
                        self.document.complain((*self.location, "grid", name), objection)
                    if not objections:
                        yield Case(op.name, values, pattern, source, **shared)

    def inputs(self, op: Op) -> list[tuple[str, Source | None]]:
        if self.entry.source is not None:
            if self.entry.inputs:
                self.document.complain((*self.location, "inputs"), "give either inputs or a source, not both")
            return [("", source) for found in self.attempt(("source",), self.sources, op) for source in found]
        names = enumerate(self.entry.inputs or [next(iter(op.patterns))])
        found = (self.attempt(("inputs", i), _named, f"{op.name} input", name, list(op.patterns)) for i, name in names)
        return [(pattern, None) for pattern in itertools.chain.from_iterable(found)]

    def sources(self, op: Op) -> list[Source]:
        """A local file's patterns are matched now, for a case each; a repo's when the case runs."""
        model = self.entry.source
        assert model is not None
        file = model.file if model.hub else str(self.document.path.parent / Path(model.file).expanduser())
        for name in model.arguments.keys() - {*op.arguments, *op.optional}:
            raise InputError(f"{op.name} has no argument {name!r}; {suggest(name, [*op.arguments, *op.optional])}")
        names = list(model.arguments.values()) or model.tensors
        if not model.hub:
            names = [name for pattern in names for name in matching_names(Path(file), pattern)]
        if model.arguments:
            return [Source(file, model.hub, model.revision, arguments=model.arguments)]
        return [Source(file, model.hub, model.revision, name) for name in names]

    def combinations(self, op: Op) -> Iterator[dict[str, Any]]:
        open_to_source = self.entry.source is not None
        defaults = {
            name: [None if param.from_source and open_to_source else param.default]
            for name, param in op.parameters.items()
        }
        grid = self.axes(op, self.entry.grid, ("grid",))
        if "grid" in self.entry.model_fields_set and not self.entry.grid:
            self.document.complain((*self.location, "grid"), "the grid is empty; leave it out to take the defaults")
        for index, further in enumerate(self.entry.each):
            axes = defaults | grid | self.axes(op, further, ("each", index))
            for values in itertools.product(*axes.values()):
                yield dict(zip(axes, values, strict=True))

    def axes(self, op: Op, grid: Mapping[str, Any], where: Location) -> dict[str, list[Any]]:
        axes = {}
        for name, raw in grid.items():
            param, place = op.parameters.get(name), (*where, name)
            if param is None:
                message = f"{op.name} has no parameter {name!r}; {suggest(name, op.parameters)}"
                self.document.complain((*self.location, *place), message)
                continue
            if raw == []:
                self.document.complain((*self.location, *place), f"{name} has no values, so the grid is empty")
            items = enumerate(raw if isinstance(raw, list) else [raw])
            axes[name] = [value for index, item in items for value in self.attempt((*place, index), param.parse, item)]
        return axes
