"""The pytest items: one task each, or one method's share of `--explore`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from conformance.cases import Case, Task
from conformance.cases.fitting import can_fit
from conformance.engine.exploring import explore
from conformance.files.results import FAILING, CaseResult

if TYPE_CHECKING:
    from conformance.plugin.session import Run

RUN: "pytest.StashKey[Run]" = pytest.StashKey()


class TaskItem(pytest.Item):
    """One case on one method. Its results travel on its report, and the last of them decides its outcome."""

    results: Sequence[CaseResult] = ()
    batch: int | None = None

    def __init__(self, *, task: Task, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.task = task

    @classmethod
    def of(cls, parent: Any, task: Task, **kwargs: Any) -> "TaskItem":
        method = f".{task.method.name}" if task.method else ""
        return cls.from_parent(parent, name=f"{task.case.id}[{task.backend.name}{method}]", task=task, **kwargs)

    def runtest(self) -> None:
        self.results = [self.config.stash[RUN].run(self.task)]

    def reportinfo(self) -> tuple[Path, int, str]:
        # The heading is not the name, in which `-v` would turn each dot into `::`.
        case_id, *method = self.task.key
        return self.path, max(self.task.case.line - 1, 0), f"{case_id} on {'.'.join(filter(None, method))}"


class ExploreItem(TaskItem):
    """Its task's case only names the op."""

    def __init__(self, *, seconds: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seconds = seconds

    def runtest(self) -> None:
        run = self.config.stash[RUN]
        results = list(explore(self.task, self.seconds, run.option("seed"), run.run, run.taken))
        for result in results:
            result.explored = True
        self.results = sorted(results, key=lambda result: (result.status in FAILING, result.status == "passed"))


def explore_items(items: Sequence[TaskItem], seconds: float, processes: int) -> Iterator[TaskItem]:
    """One for each method that has some of the `items`, so that the user's filters hold for them too."""
    firsts = {
        (item.task.backend.name, item.task.method.key): item
        for item in reversed(items)
        if item.task.method and not item.task.unreachable and can_fit(item.task.case.op)
    }
    for item in reversed(firsts.values()):
        case = item.task.case
        like = Case(case.op_name, dict.fromkeys(case.op.parameters), "explore", suite=case.suite)
        task = replace(item.task, case=like, is_least=False)
        yield ExploreItem.of(item.parent, task, seconds=seconds * min(processes / len(firsts), 1))
