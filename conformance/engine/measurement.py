"""What `conformance measure` finds of each method, and how it says so."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from conformance.api import Numerics
from conformance.cases import Case, Task
from conformance.cases.precision import precision_class
from conformance.diagnosis.declarations import looser_fields
from conformance.engine.outcome import Outcome
from conformance.engine.runner import Runner
from conformance.files.known_failures.matching import KnownFailures
from conformance.files.results import SKIPPED
from conformance.measuring import Measured, measure

_INVARIANCE_CASES = 6


@dataclass
class Measurement:
    """`is_skipped` if the method cannot run here. `notes` are lines for its reader."""

    task: Task
    numerics: Numerics | None = None
    notes: list[str] = field(default_factory=list)
    is_skipped: bool = False

    def to_json(self) -> dict[str, Any]:
        method = self.task.method
        assert method is not None
        return {
            "backend": self.task.backend.name,
            "method": method.name,
            "op": method.op,
            "numerics": self.numerics and self.numerics.declared(),
            "claims": {name: list(values) for name, values in method.claims.items()},
            "declared": method.numerics.declared(),
            "notes": self.notes,
        }

    def __str__(self) -> str:
        backend, method = self.task.backend, self.task.method
        assert method is not None
        twins = [other for other in backend.methods if (other.name, other.op) == (method.name, method.op)]
        own = {name: v for name, v in method.claims.items() if any(other.claims.get(name) != v for other in twins)}
        claims = "".join(f", {name} {' '.join(map(str, values))}" for name, values in own.items())
        found = "not measured" if self.is_skipped else "no legal arithmetic explains it"
        heading = f"{backend.name}.{method.name} ({method.op}{claims}): "
        return "\n  ".join([heading + (f"numerics={self.numerics!r}" if self.numerics else found), *self.notes])


def measurement(runner: Runner, task: Task, known: KnownFailures) -> Measurement:
    """The task's case only names the op."""
    found = runner.attempt(task, partial(_measure, runner, task, known))
    if isinstance(found, Outcome):
        return Measurement(task, notes=[f"{found.status}: {found.message}"], is_skipped=found.status in SKIPPED)
    return found


def _measure(runner: Runner, task: Task, known: KnownFailures) -> Measurement:
    assert task.method is not None
    runner.admit(task)
    declared, bench = task.method.numerics, runner.workbench(task)
    holds = partial(runner.gate.holds, backend_facts=runner.backend_facts[task.backend.name])

    def is_listed(case: Case) -> bool:
        return any(all(map(holds, entry.conditions)) for entry in known.listing(case.id, *task.key[1:]))

    bench.is_excused = is_listed
    measured = measure(bench, declared)
    numerics = measured.numerics
    if numerics and declared.batch_invariant and numerics.deterministic:
        claiming = replace(task.method, numerics=replace(numerics, batch_invariant=True))
        cases = bench.ordinary_cases()[:_INVARIANCE_CASES]
        if all(runner.examine(Task(case, task.backend, claiming), explain=False).passed for case in cases):
            numerics = claiming.numerics
    notes = list(_on_declaration(numerics, measured, task) if numerics else _why_not(runner, measured, task))
    if bench.skipped:
        notes.append(f"it gives no answer to judge in {len(bench.skipped)} calls, such as {bench.skipped[0]}")
    return Measurement(task, numerics, notes)


def _on_declaration(numerics: Numerics, measured: Measured, task: Task) -> Iterator[str]:
    assert task.method is not None
    declared, precision = task.method.numerics, precision_class(numerics, task.method.op)
    yield f"{f'class {precision}' if precision else 'no precision class'}, from {measured.samples} calls"
    if measured.follows_input:
        yield 'it computes in its input\'s type, so intermediates="input" passes too, and is tighter'
    if measured.unseen:
        yield f"{' and '.join(measured.unseen)} is inferred from its errors alone; check that against its source"
    yield from (f"it departs from the op: it {convention}" for convention in numerics.conventions())
    if needless := looser_fields(declared, numerics):
        fields = ", ".join(f"{name}={getattr(declared, name)!r}" for name in needless)
        yield f"its declaration is looser than it needs, in {fields}"
    if declared.declared() and (lacking := looser_fields(numerics, declared)):
        yield f"its declaration, {declared!r}, does not cover its {' and '.join(lacking)}"


def _why_not(runner: Runner, measured: Measured, task: Task) -> Iterator[str]:
    if measured.unexplained is None:
        yield measured.reason
        return
    assert task.method is not None
    sample, so_far = measured.unexplained
    under = Task(task.case, task.backend, replace(task.method, numerics=so_far))
    said = runner.examine(under, [sample.problem], deep=True).message or sample.judge(so_far).worst.message
    yield f"{sample.title}" + (
        f", under the {so_far!r} that {measured.samples - 1} calls before it pass:" if so_far.declared() else ":"
    )
    yield from said.splitlines()
