"""Long-lived workers, one for each backend, with a bound on how many are alive."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from conformance.api import Unavailable
from conformance.checks.calls import Refuted
from conformance.errors import InputError
from conformance.gating import hardware
from conformance.loading.claims import BackendInfo
from conformance.worker.process import ForkServer, Worker, WorkerLost

MAX_ALIVE = 6
START_SECONDS = 600.0
_STOP_SECONDS = 10.0


@dataclass(frozen=True)
class Started:
    """A backend that is set up in its worker."""

    worker: Worker
    facts: dict[str, Any]
    description: dict[str, str]


class Pool:
    """When it is full, the worker that was used longest ago is stopped."""

    def __init__(self, threads: int | None = None, max_alive: int = MAX_ALIVE) -> None:
        self.threads, self.max_alive = threads, max_alive
        self._server = ForkServer()
        self._started: dict[str, Started] = {}
        self._refused: dict[str, Exception] = {}

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask_once(self, name: str, *arguments: Any) -> Any:
        """One request to a worker that is thrown away afterwards."""
        with contextlib.closing(self._server.fork()) as worker:
            return worker.request(name, *arguments, timeout=START_SECONDS)

    def inspect(self, specs: Iterable[str]) -> list[BackendInfo]:
        """What each backend claims. Raises `InputError` with the mistakes of all of them."""
        infos: dict[str, BackendInfo] = {}
        mistakes = []
        for spec in dict.fromkeys(specs):
            try:
                info = self.ask_once("inspect", spec)
            except InputError as error:
                mistakes.append(f"backend {spec}: {error}")
            except WorkerLost as lost:
                mistakes.append(f"backend {spec}: while it was imported, its process {lost.cause}\n{lost.output}")
            else:
                if infos.setdefault(info.name, info) is not info:
                    mistakes.append(f"backends {infos[info.name].spec} and {spec} are both named {info.name!r}")
        if mistakes:
            raise InputError("\n".join(mistakes))
        return list(infos.values())

    @cached_property
    def machine(self) -> hardware.Machine:
        """This machine. Its GPUs are asked about in a worker, so that CUDA never starts here."""
        reported = self.ask_once("gpus") if hardware.gpu_driver() else []
        return hardware.this_host(tuple(map(hardware.gpu_from_torch, reported)))

    def start(self, spec: str) -> Started:
        """The backend's worker, started if need be. A `setup` that raised is not tried again."""
        if spec in self._refused:
            raise self._refused[spec].with_traceback(None)
        if spec in self._started and not self._started[spec].worker.alive:
            self.stop(spec)
        if spec not in self._started:
            while len(self._started) >= self.max_alive:
                self.stop(next(iter(self._started)))
            worker = self._server.fork()
            try:
                self._started[spec] = Started(
                    worker, *worker.request("start", spec, self.threads, timeout=START_SECONDS)
                )
            except BaseException as error:
                worker.close()
                if isinstance(error, Unavailable | Refuted):
                    self._refused[spec] = error
                raise
        self._started[spec] = self._started.pop(spec)
        return self._started[spec]

    def stop(self, spec: str, *, gently: bool = True) -> None:
        """End a backend's worker; after its `teardown`, if `gently`."""
        if (started := self._started.pop(spec, None)) is not None:
            with contextlib.closing(started.worker), contextlib.suppress(Refuted, WorkerLost):
                if gently and started.worker.alive:
                    started.worker.request("hook", "teardown", timeout=_STOP_SECONDS)

    def close(self) -> None:
        for spec in list(self._started):
            self.stop(spec)
        self._server.close()
