"""Sort results into rows and columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from conformance.cases import data_root
from conformance.files.document import Document
from conformance.files.results import BACKEND_FAULTS, SKIPPED, CaseResult, Results
from conformance.op.signature import Param
from conformance.ops import all_ops
from conformance.reports.markup import one_line
from conformance.reports.matrix.cells import EXECUTED, LABELS, Cell, make_cell
from conformance.reports.matrix.declarations import Declaration, bearing_on
from conformance.reports.matrix.speeds import Speed
from conformance.reports.records import items, methods, pairs, table

_TRADE_WORDS = re.compile(r"\((R|TM)\)| (Processor|CPU|@)(?= |$)")
# A pass outranks a skip: the case did run once.
_WORST_FIRST = (*BACKEND_FAULTS, "known_failure", "unexpected_pass", "error", "passed", "not_run", *SKIPPED[::-1])


@dataclass(frozen=True)
class Source:
    """The runs of one file. `tiers` is set for a bundle that verifies, and lists those that it was awarded."""

    runs: Sequence[Results]
    tiers: Sequence[str] | None = None


@dataclass
class Column:
    """A backend on one kind of hardware. Where files disagree on a case, the worst result stands.

    Attributes:
        recorded: Its methods, as its runs gave them.
        unfinished: The ops that some run did not get to the end of.
        filtered: All its runs were filtered, so cases may be missing.
    """

    backend: str
    hardware: str
    complete: bool = False
    unfinished: set[str] = field(default_factory=set)
    filtered: bool = False
    tiers: Sequence[str] | None = None
    facts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    methods: list[Declaration] = field(default_factory=list)
    recorded: list[Mapping[str, Any]] = field(default_factory=list)
    declared: dict[tuple[str, str], Sequence[Declaration]] = field(default_factory=dict)
    results: dict[tuple[str, str], CaseResult] = field(default_factory=dict)
    speeds: list[Speed] = field(default_factory=list)

    @property
    def tested(self) -> bool:
        return any(result.status in EXECUTED for result in self.results.values())

    @property
    def short_hardware(self) -> str:
        return one_line(_TRADE_WORDS.sub("", self.hardware)) or self.hardware

    @property
    def filters(self) -> str:
        """Those of each run that had any."""
        return "; ".join(self.facts.get("filters", ()))

    def add(self, result: CaseResult, of_op: Sequence[Declaration]) -> None:
        """`of_op` is what the result's own run recorded, which another run's declarations may differ from."""
        key = result.id, result.method
        if key not in self.results or _badness(result) > _badness(self.results[key]):
            self.results[key], self.declared[key] = result, bearing_on(result, of_op)

    def refusal(self, op: str, variant: str) -> str:
        """Why its recorded claims rule out a format, if they do."""
        name, of_op = _variant_param(op).name, [each for each in self.methods if each.op == op]
        if not self.methods or any(each.admits({name: variant or None}) for each in of_op):
            return ""
        return f"{name} {variant} is not claimed" if of_op else f"{op} is not implemented"

    def note(self, label: str, value: object) -> None:
        if value and one_line(value) not in self.facts[label]:
            self.facts[label].append(one_line(value))


@dataclass(frozen=True)
class Row:
    """One format of an op; or all of them, as the `formats` under it."""

    op: str
    format: str
    cells: list[Cell]
    formats: Sequence["Row"] = ()


@dataclass(frozen=True)
class Matrix:
    title: str
    columns: list[Column]
    ops: list[Row]
    by_op: bool = False

    @property
    def rows(self) -> list[Row]:
        return self.ops if self.by_op else [row for op in self.ops for row in op.formats]

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for column in self.columns for result in column.results.values())


def build_matrix(
    sources: Iterable[Source],
    speeds: Iterable[Speed] = (),
    untested: Iterable[str] = (),
    title: str = "Capability matrix",
    *,
    by_op: bool = False,
) -> Matrix:
    """`untested` names backends that get an empty column if they have no results."""
    found: dict[tuple[str, str], Column] = {}
    for source in sources:
        for run in source.runs:
            _enter(found, run, source.tiers)
    for name in untested:
        if not any(column.backend == name for column in found.values()):
            found[name, ""] = Column(name, "")
    columns = _in_order(list(found.values()))
    for speed in speeds:
        own = [column for column in columns if column.backend == speed.backend and column.tested]
        if len(own := [column for column in own if speed.hardware in (None, column.hardware)]) == 1:
            own[0].speeds.append(speed)
    return Matrix(title, columns, _rows(columns), by_op)


def _badness(result: CaseResult) -> tuple[int, float]:
    return -_WORST_FIRST.index(result.status), result.share or 0.0


def _enter(columns: dict[tuple[str, str], Column], run: Results, tiers: Sequence[str] | None) -> None:
    groups: dict[tuple[str, str], list[CaseResult]] = defaultdict(list)
    for result in run.cases:
        groups[result.backend, result.machine].append(result)
    whole = run.complete and table(run.environment.get("shard")).get("count", 1) == 1
    planned = table(table(run.environment.get("selection")).get("ops"))
    short = {op for op, count in Counter(result.op for result in run.cases).items() if count != planned.get(op)}
    filters = _filters(run)
    for (name, machine), results in groups.items():
        described, machines = run.backends.get(name, {}), table(run.environment.get("machines"))
        description = table(described.get("description"))
        host = table(machines.get(machine)) or run.environment
        stated = description.get("device") if len(machines) > 1 else described.get("hardware")
        hardware = one_line(stated or _hardware(str(described.get("device")), host))
        column = columns.setdefault((name, hardware), Column(name, hardware, complete=True, filtered=True))
        column.filtered &= bool(filters)
        column.complete &= whole
        column.unfinished |= set() if whole else short
        column.tiers = column.tiers if tiers is None else tiers
        column.recorded += [each for each in methods(described) if each not in column.recorded]
        by_op: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in map(Declaration.read, methods(described)):
            by_op[declaration.op].append(declaration)
            if declaration not in column.methods:
                column.methods.append(declaration)
        for label, value in description.items():
            column.note(label, value)
        column.note("profile", run.environment.get("profile"))
        column.note("filters", filters)
        column.note("date", str(run.environment.get("date", ""))[:10])
        column.note("versions", pairs(host.get("versions")))
        for result in results:
            column.add(result, by_op[result.op])


def _filters(run: Results) -> str:
    stated = table(run.environment.get("filters")).items()
    return pairs({name: " or ".join(map(str, items(value))) or value for name, value in stated if value})


def _hardware(device: str, environment: Mapping[str, Any]) -> str:
    """For a backend that was never started, and so did not say."""
    gpus = environment.get("gpus")
    if device.startswith("cuda"):
        return str(table(gpus[0]).get("name")) if gpus and isinstance(gpus, list) else "no GPU"
    return str(environment.get("cpu", "unknown hardware"))


def _in_order(columns: list[Column]) -> list[Column]:
    """Those that pass the most rows first, with a backend's columns together and the untested last."""
    breadth: Counter[str] = Counter()
    for column in columns:
        rows = {(result.op, result.variant) for result in column.results.values() if result.status == "passed"}
        breadth[column.backend] = max(breadth[column.backend], len(rows))
    return sorted(columns, key=lambda c: (not c.tested, -breadth[c.backend], c.backend, c.hardware))


def _rows(columns: Sequence[Column]) -> list[Row]:
    piles: dict[str, dict[str, list[list[CaseResult]]]] = defaultdict(
        lambda: defaultdict(lambda: [[] for _ in columns])
    )
    for index, column in enumerate(columns):
        for result in column.results.values():
            piles[result.op][result.variant or _unstated_variant(result)][index].append(result)
    rows = []
    for op in _in_suite_order({(r.op, r.suite) for column in columns for r in column.results.values()}):
        variants = sorted(piles[op], key=lambda name: (_place(name, _variant_param(op).choices), len(name), name))
        formats = [_row(op, variant, columns, piles[op][variant]) for variant in variants]
        joined = [[case for row in formats for case in row.cells[index].cases] for index in range(len(columns))]
        # A format that only fitted cases have is a row of which the backends that do not claim it have no results.
        for (variant, row), (index, column) in product(zip(variants, formats, strict=True), enumerate(columns)):
            if joined[index] and not row.cells[index].cases and (why := column.refusal(op, variant)):
                row.cells[index] = Cell("unsupported", why)
        cells = _row(op, None, columns, joined).cells if len(formats) > 1 else formats[0].cells
        rows.append(Row(op, "", [_over(cell, formats, index) for index, cell in enumerate(cells)], formats))
    return rows


def _in_suite_order(ops_and_suites: Iterable[tuple[str, str]]) -> list[str]:
    suites, ops = list(Document.read(data_root() / "suites.yaml").data["suites"]), list(all_ops())
    ordered = sorted(ops_and_suites, key=lambda pair: (_place(pair[1], suites), _place(pair[0], ops), pair))
    return list(dict.fromkeys(op for op, _ in ordered))


def _place(name: str, known: Sequence[str]) -> int:
    return known.index(name) if name in known else len(known)


def _over(cell: Cell, formats: Sequence[Row], index: int) -> Cell:
    """An op has not passed in a column that has no results for one of its formats."""
    absent: dict[str, list[str]] = defaultdict(list)
    for row in formats:
        if not row.cells[index].cases:
            absent[LABELS[row.cells[index].state]].append(row.format)
    if cell.state != "passed" or not absent:
        return cell
    note = "; ".join(f"{label}: {', '.join(names)}" for label, names in absent.items())
    return replace(cell, state="partial", note=one_line(note))


def _variant_param(op: str) -> Param:
    """The parameter that names an op's format. If there is none, it has no name and no choices."""
    known, none = all_ops().get(op), Param("", "choice")
    return known.parameters.get(known.variant, none) if known else none


def _row(op: str, variant: str | None, columns: Sequence[Column], cases: Sequence[Sequence[CaseResult]]) -> Row:
    cells = []
    for column, own in zip(columns, cases, strict=True):
        speeds = [speed for speed in column.speeds if speed.op == op and variant in (None, _variant(speed))]
        cells.append(make_cell(own, speeds, complete=op not in column.unfinished, declared=column.declared))
    return Row(op, format_label(op, variant or ""), cells)


def _unstated_variant(result: CaseResult) -> str:
    """For results that another program wrote with the required fields alone: the format that the id names."""
    param, words = _variant_param(result.op), result.id.split("-")
    return next((name for name in param.choices if param.word(name) in words and not result.suite), "")


def _variant(speed: Speed) -> str:
    param = _variant_param(speed.op)
    return str(speed.params.get(param.name, param.default) or "")


def format_label(op: str, variant: str) -> str:
    """A bare number gets its parameter's name."""
    known = all_ops().get(op)
    return f"{known.variant} {variant}" if known and variant.lstrip("-").isdigit() else variant
