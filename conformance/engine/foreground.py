"""One backend on the engine, in this very process."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from conformance.cases import Case, Declined, Method, Task
from conformance.engine.outcome import Outcome
from conformance.engine.runner import Runner
from conformance.errors import InputError
from conformance.executors.host import Host
from conformance.executors.in_process import InProcess, Local
from conformance.executors.tensors import to_numpy
from conformance.files.results import SKIPPED
from conformance.op import Problem


class Foreground:
    """It is set up when it is first needed."""

    def __init__(self, spec: str, runner: Runner | None = None) -> None:
        self.runner = runner or Runner(InProcess())
        (self.info,) = self.runner.pool.inspect([spec])

    @property
    def host(self) -> Host:
        worker = self.runner.pool.start(self.info.spec).worker
        assert isinstance(worker, Local)
        return worker.host

    def start(self) -> Mapping[str, Any]:
        """Gives the backend's own hardware facts."""
        return self.host.facts

    def close(self) -> None:
        self.runner.pool.stop(self.info.spec)

    def examine(self, case: Case, method: Method, problems: Sequence[Problem], *, explain: bool = True) -> Outcome:
        """A pass or a failure. Raises `Declined` if the case cannot run here."""
        outcome = self.runner.examine(Task(case, self.info, method), problems, explain=explain)
        if outcome.status in SKIPPED:
            raise Declined(outcome.status, outcome.message)
        if outcome.status == "error":
            raise InputError(outcome.message)
        return outcome

    def method(self, op: str, name: str) -> Method:
        for method in self.info.methods:
            if (method.op, method.name) == (op, name):
                return method
        raise InputError(f"{self.info.name} has no method {name} for {op}")

    def call(self, op: str, name: str, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """One plain call on the caller's tensors. Its outputs are brought to the host."""
        self.host.hook("before_case")
        return tuple(output.cpu() for output in self.host.run(self.method(op, name).key, arguments))

    def judge(self, case: Case, name: str, arguments: Mapping[str, Any], *, dense: bool) -> str:
        methods = [method for method in self.info.claiming(case.op_name, case.params)[0] if method.name == name]
        problem = Problem(case.op, case.params, {name: _for_judge(value) for name, value in arguments.items()}, dense)
        return self.examine(case, methods[0] if methods else self.method(case.op_name, name), [problem]).message


def _for_judge(value: Any) -> Any:
    """An array for a tensor, and a name for a dtype."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return to_numpy(value) if torch.is_tensor(value) else value
