"""Several processes or machines, through pytest-xdist."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from conformance.cases import data_root, is_shipped
from conformance.executors.libc import die_with_parent
from conformance.plugin.messages import Briefing, Plan
from conformance.plugin.options import PATH_FLAGS
from conformance.plugin.reporting import Reporter

_LOCAL = "local"


class Distributor:
    """The reporting process's side. Each worker gets a briefing, and a channel on which its plan comes back."""

    def __init__(self, config: pytest.Config, reporter: Reporter) -> None:
        self.config, self.reporter = config, reporter
        self._machines: list[str] = []
        self._ranks: dict[Any, tuple[str, int]] = {}
        self._channels: dict[Any, Any] = {}
        self._plans: list[Plan] = []
        self._paths: list[str] | None = None
        self._is_any_ready = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self._machines = [_machine(spec) for spec in specs]
        for argument in self.config.getoption("file_or_dir"):  # a worker would end without a word
            if not (self.config.getoption("pyargs") or os.path.exists(argument.partition("::")[0])):
                raise pytest.UsageError(f"file or directory not found: {argument}")
        if all(spec.popen and not spec.chdir for spec in specs):
            return
        # xdist refuses any argument that names a file which it has not been told to copy.
        arguments, given = list(_joined(self.config.invocation_params.args)), self.config.getoption("file_or_dir")
        if given and not (self.config.getoption("rsyncdir") or self.config.getini("rsyncdirs")):
            self._paths = [_portable(argument) for argument in given]
            arguments = [*(argument for argument in arguments if argument not in given), "-pconformance.plugin"]
        self.config.invocation_params = dataclasses.replace(self.config.invocation_params, args=tuple(arguments))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        machine, taken = _machine(spec), self._ranks.values()
        rank = next(rank for rank in range(len(taken) + 1) if (machine, rank) not in taken)
        self._ranks[node] = machine, rank
        update = {
            "rank": rank,
            "neighbours": self._machines.count(machine),
            "machine": machine if set(self._machines) != {_LOCAL} else "",
            "folder": str(self.config.invocation_params.dir),
            "paths": self._paths,
        }
        self._channels[node] = node.gateway.newchannel()
        briefing = self.reporter.briefing.model_copy(update=update).model_dump_json()
        node.workerinput["conformance"] = briefing, self._channels[node], machine == _LOCAL

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        channel = self._channels.pop(node)
        try:
            plan = Plan.model_validate_json(channel.receive(timeout=0))  # it was sent before the collection
        except (channel.TimeoutError, EOFError):
            return  # the worker met no suite
        self._is_any_ready |= not plan.mistakes
        self._plans[:] = [plan]
        mode = self.config.getoption("dist")
        if mode == "each" and plan.planned:
            self.reporter.refuse("--dist each would give several results for one case; run once on each machine")
        elif mode != "load" and plan.limited:
            name, _ = next(iter(plan.limited.values()))
            self.reporter.refuse(f"{name} sets max_workers, which needs --dist load, the default")
        self.reporter.accept(plan)
        if self.reporter.mistakes and self._is_any_ready:
            raise pytest.UsageError  # the reporter prints them; workers that all have mistakes end by themselves

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._ranks.pop(node, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, log: Any) -> Any:
        from conformance.plugin.scheduling import CaseScheduling

        if self.config.getoption("dist") != "load":
            return None
        return CaseScheduling(self.config, log, self._plans, lambda node: _machine(node.gateway.spec))


def join_as_worker(config: Any) -> tuple[Briefing, Callable[[Plan], None]]:
    """A worker's briefing, and the function that sends its plan."""
    if "conformance" not in config.workerinput:
        raise pytest.UsageError("under -n, name conformance.plugin in the top conftest.py or with -p")
    text, channel, is_child = config.workerinput.pop("conformance")
    briefing = Briefing.model_validate_json(text)
    if is_child:
        die_with_parent()
    if briefing.paths is not None:
        config.args[:] = [str(data_root() / path) for path in briefing.paths]
    return briefing, lambda plan: channel.send(plan.model_dump_json())


def _machine(spec: Any) -> str:
    return str(spec.ssh or (spec.socket or "").rpartition(":")[0] or spec.via or _LOCAL).split()[-1]


def _joined(arguments: Sequence[Any]) -> Iterator[str]:
    """`--results FILE` as `--results=FILE`."""
    words = map(str, arguments)
    for word in words:
        yield f"{word}={next(words, '')}" if word.replace("--conformance-", "--") in PATH_FLAGS else word


def _portable(argument: str) -> str:
    name, colons, rest = argument.partition("::")
    path = Path(name).resolve()
    return os.fspath(path.relative_to(data_root()) if is_shipped(path) else path) + colons + rest
