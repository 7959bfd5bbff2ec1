"""The view by model: whether a column has passed each kernel that a model needs, and what it lacks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.cases import BackendInfo
from conformance.models.serving.dispatch import Dispatcher, Result
from conformance.models.serving.steps import Model
from conformance.models.serving.table import call_words
from conformance.ops import get_op
from conformance.reports.matrix.cells import LABELS, Cell, State
from conformance.reports.matrix.evidence import Evidence, claims_of
from conformance.reports.matrix.model import Column


class Gap(NamedTuple):
    """What keeps a model from passing: the state that it gives the cell, its field in CSV, and its words in a note."""

    state: State
    field: str
    words: str


# By a kernel's state, the worst first.
GAPS = {
    "failed": Gap("failed", "failed", "fails"),
    "known_failure": Gap("known_failure", "known_failure", "known failure of"),
    "unsupported": Gap("partial", "lacks", "lacks"),
    "gated": Gap("gated", "gated", "needs other hardware for"),
    "not_run": Gap("not_run", "not_run", "has not run"),
    "no_op": Gap("not_run", "no_op", "the harness has no op for"),
}


@dataclass(frozen=True)
class Kernel:
    """An op in one format, as a model calls it.

    Attributes:
        name: As much of it as tells what is lacking.
        variant: Its row under the op.
        evidence: Its state, and the cases that show that.
        uses: The steps that call it so, each with its shape, and with the numbers of tokens unless those are all.
    """

    name: str
    op: str
    format: str
    variant: str
    optional: bool
    replaces: Sequence[str]
    evidence: Cell
    uses: list[str] = field(default_factory=list)

    @property
    def counts(self) -> bool:
        """One that the model can do without counts only if it is wrong, since an engine would still call it."""
        return not self.optional or self.evidence.state in ("failed", "known_failure")


@dataclass(frozen=True)
class ModelCell:
    """`gaps` has the names of what is in each state of `GAPS`."""

    state: State
    note: str
    kernels: Sequence[Kernel] = ()
    gaps: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        return sorted({name for kernel in self.kernels if kernel.counts for name in kernel.evidence.classes})

    @property
    def text(self) -> str:
        return "known" if self.state == "known_failure" else LABELS[self.state]


@dataclass(frozen=True)
class ModelRow:
    name: str
    form: str
    model: Model
    cells: list[ModelCell]


def model_rows(models: Mapping[tuple[str, str], Model], columns: Sequence[Column]) -> list[ModelRow]:
    """`models` are by their names and the forms in which they are served."""
    rows = [ModelRow(name, form, model, []) for (name, form), model in models.items()]
    for column in columns if rows else ():
        backend = claims_of(column)
        evidence = backend and Evidence(column, backend)
        for row in rows:
            if backend and evidence:
                row.cells.append(_cell(list(_kernels(row.model, backend, evidence)), row.model.uncovered))
            else:
                why = "its results hold no claims that can be read" if column.results else "there are no results"
                row.cells.append(ModelCell("not_run", why))
    return rows


def _kernels(model: Model, backend: BackendInfo, evidence: Evidence) -> Iterator[Kernel]:
    dispatcher, kernels = Dispatcher(backend, model.dtype), dict[tuple[object, ...], Kernel]()
    for step in model.steps:
        tokens: dict[tuple[tuple[object, ...], str], dict[int, None]] = defaultdict(dict)
        for count, ways in step.ways.items():
            for result in dispatcher.serve(ways, evidence.examine):
                format, shape = call_words(result, model.dtype)
                kernel = _kernel(result, format, evidence)
                key = kernel.name, format, kernel.optional, kernel.replaces, kernel.evidence.state, kernel.evidence.note
                kernels.setdefault(key, kernel)
                tokens[key, shape][count] = None
        for (which, shape), counts in tokens.items():
            at = f" at {', '.join(map(str, counts))} tokens" * (len(counts) < len(step.ways))
            kernels[which].uses.append(f"{step.name} ({shape}){at}" if shape else step.name + at)
    yield from kernels.values()


def _kernel(result: Result, format: str, evidence: Evidence) -> Kernel:
    call, case, op = result.call, result.case, get_op(result.call.op)
    variant = str(case.values.get(op.variant) or "") if case else ""
    if result.state == "not claimed":
        cell, words = Cell("unsupported", result.reason), "at its shapes" if result.is_refused_by_shape else format
    else:
        cell = evidence.of(case) if case else Cell("not_run", result.reason)
        words = variant if variant in format.split() else ""
    name = f"{op.name} {words}".strip() if case else op.name
    return Kernel(name, op.name, format, variant, call.optional, result.replaces, cell)


def _cell(kernels: Sequence[Kernel], uncovered: Sequence[str]) -> ModelCell:
    counting = [kernel for kernel in kernels if kernel.counts]
    if not (counting or uncovered):
        return ModelCell("not_run", "no layer is quantized, so it needs no kernel", kernels)
    found = {gap: [kernel.name for kernel in counting if kernel.evidence.state == gap] for gap in GAPS}
    found["no_op"] = [part.partition(":")[0] for part in uncovered]
    gaps = {gap: list(dict.fromkeys(names)) for gap, names in found.items() if names}
    parts = [f"{GAPS[gap].words} {', '.join(names)}" for gap, names in gaps.items()]
    for kernel in (kernel for kernel in counting if kernel.evidence.state == "passed"):
        parts += [f"{kernel.op} in place of {' and '.join(kernel.replaces)}"] * bool(kernel.replaces)
        parts += [f"{kernel.op} {kernel.evidence.note}"] * bool(kernel.evidence.note)
    claims_none = counting and all(kernel.evidence.state == "unsupported" for kernel in counting)
    state: State = "unsupported" if claims_none else next((GAPS[gap].state for gap in gaps), "passed")
    return ModelCell(state, "; ".join(dict.fromkeys(parts)), kernels, gaps)
