"""Decide whether a task can run on this machine."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from conformance.cases import Task
from conformance.cases.sample import stored_bytes
from conformance.executors.executor import Executor
from conformance.executors.pace import Pace
from conformance.executors.process import WorkerLost
from conformance.files import hub
from conformance.gating import requires
from conformance.gating.hardware import GIB, lacking_memory
from conformance.gating.requires import Unmet

# An input, the copy that shows whether it was changed, and an output.
_DEVICE_BYTES_PER_ELEMENT, _COPIES = 8, 3


class Gate:
    """Hardware is judged before a backend is started, so that its missing library is not blamed."""

    def __init__(self, pool: Executor, case_timeout: float = 0.0) -> None:
        self._pool, self.pace = pool, Pace(case_timeout)
        self._symbols: dict[str, str | None] = {}

    @cached_property
    def facts(self) -> dict[str, Any]:
        return self._pool.machine.facts()

    def unreachable(self, task: Task) -> str | None:
        """Why the task's method can have no case here, although its backend can run."""
        reason = task.unreachable
        if task.is_least and not self.unmet(_requirements(task)) and (lacking := self._lacking_memory(task)):
            reason = f"the least shape that it claims {lacking}"
        return f"no case can reach {task.key[2]}: {reason}" if reason else None

    def declines(self, task: Task) -> bool:
        return bool(self.unreachable(task) or self.before_start(task))

    def before_start(self, task: Task) -> Unmet | None:
        if task.backend.device.startswith("cuda") and not self.facts["gpus"]:
            return Unmet("gated", f"{task.backend.name} needs a GPU, and torch finds none")
        if reason := self._lacking_memory(task) or self.pace.too_slow(task):
            return Unmet("gated", reason, is_by_size=True)
        return None if task.backend.has_facts else self.unmet(_requirements(task))

    def _lacking_memory(self, task: Task) -> str | None:
        case, p, on_gpu = task.case, task.case.params, task.backend.device.startswith("cuda")
        if not case.source and case.op.patterns[case.pattern].examiner:
            return None  # it gates itself
        judged = case.judged
        read = case.op.elements(judged.costed())
        if reason := lacking_memory(read, self.facts["memory"], copied=case.op.elements(judged) - read):
            return reason
        needed = _COPIES * stored_bytes(p) if p.sampled else _DEVICE_BYTES_PER_ELEMENT * case.op.elements(p)
        have = self.facts.get("gpu_memory" if on_gpu else "memory")
        if have and needed > have:
            place = "on the GPU" if on_gpu else "of memory"
            return f"needs about {needed / GIB:.0f} GiB {place}; here there are {have / GIB:.0f}"
        return None

    def after_start(self, task: Task, backend_facts: Mapping[str, Any]) -> Unmet | None:
        return self.unmet(_requirements(task), backend_facts) if task.backend.has_facts else None

    def holds(self, text: str, backend_facts: Mapping[str, Any]) -> bool:
        """Whether a `requires` expression is true here."""
        return self.unmet([text], backend_facts) is None

    def unmet(self, texts: Iterable[str | None], backend_facts: Mapping[str, Any] = {}) -> Unmet | None:
        """The first of these `requires` that is false here."""
        parsed, facts = [requires.parse(text) for text in texts if text], {**self.facts, **backend_facts}
        found = (requirement.unmet(facts, software) for software in (None, self) for requirement in parsed)
        return next(filter(None, found), None)

    def missing_symbol(self, name: str) -> str | None:
        if name not in self._symbols:
            try:
                self._symbols[name] = self._pool.ask_once("missing_symbol", name)
            except WorkerLost as lost:
                self._symbols[name] = f"the process that imported {name} {lost.cause}"
        return self._symbols[name]

    def missing_repo(self, repo: str) -> str | None:
        return None if hub.is_cached(repo) else hub.missing_repo(repo)


def _requirements(task: Task) -> list[str | None]:
    return [task.case.requires, task.method.requires if task.method else None]
