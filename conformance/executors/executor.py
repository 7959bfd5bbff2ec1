"""Where backends run: each is inspected, started and stopped in the same way, whatever its worker is."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

from conformance.api import Backend, Unavailable
from conformance.cases import BackendInfo, Declined
from conformance.errors import InputError
from conformance.executors.discovery import REFERENCE_PREFIX
from conformance.executors.process import WorkerLost
from conformance.gating import hardware
from conformance.op import Refuted

MAX_ALIVE = 6
START_SECONDS = 600.0
_STOP_SECONDS = 10.0
_START_ATTEMPTS = 3


class Worker(Protocol):
    """It answers the requests of a `Host`."""

    @property
    def alive(self) -> bool: ...

    @property
    def busy(self) -> bool: ...

    def request(self, name: str, *arguments: Any, timeout: float | None = None) -> Any: ...

    def output(self) -> str: ...

    def forget_output(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Started:
    """A backend that is set up in its worker."""

    worker: Worker
    facts: dict[str, Any]
    description: dict[str, str]
    hooks: frozenset[str]


class Executor:
    """Past `max_alive` workers, the one that was used longest ago is stopped.

    `rank` is its place among the executors of one machine, and chooses its GPU. `start_seconds` bounds a
    backend's import, its `setup` and its `teardown`.

    Attributes:
        served: For each backend, what its caller says that the worker did last.
        late_faults: How workers ended badly outside any request, each with that.
    """

    is_isolated = True

    def __init__(
        self,
        threads: int | None = None,
        max_alive: int = MAX_ALIVE,
        rank: int = 0,
        start_seconds: float = START_SECONDS,
    ) -> None:
        self.threads, self.max_alive, self.rank, self.start_seconds = threads, max_alive, rank, start_seconds
        self._infos: dict[str, BackendInfo] = {}
        self._failed_starts: Counter[str] = Counter()
        self._started: dict[str, Started] = {}
        self._refused: dict[str, Exception] = {}
        self._adopted: dict[str, type[Backend]] = {}
        self._has_run: set[str] = set()
        self.served: dict[str, Any] = {}
        self.late_faults: list[tuple[Any, Refuted | WorkerLost]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_worker(self, spec: str = "", env: Mapping[str, str] = {}) -> Worker:
        """For the backend `spec`, which wants `env`; or for none."""
        raise NotImplementedError

    def adopt(self, backend: type[Backend]) -> str:
        """Make a class that this process holds known to the workers. Gives its spec, the one that would import it."""
        module = sys.modules.get(backend.__module__)
        spec = f"{getattr(module, '__file__', None) or backend.__module__}:{backend.__name__}"
        while spec in self._adopted:
            spec += "_"
        self._adopted[spec] = backend
        return spec

    def ask_once(self, name: str, *arguments: Any) -> Any:
        """One request to a worker that is thrown away afterwards."""
        with contextlib.closing(self._new_worker()) as worker:
            return worker.request(name, *arguments, timeout=self.start_seconds)

    def inspect(self, specs: Iterable[str]) -> list[BackendInfo]:
        """What each backend claims. Raises `InputError` with the mistakes of all of them."""
        infos: dict[str, BackendInfo] = {}
        mistakes = []
        for spec in dict.fromkeys(specs):
            try:
                info = self._infos[spec] = self.ask_once("inspect", spec)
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
        """This machine. Its GPUs are asked about in a worker, where CUDA may start."""
        try:
            reported = self.ask_once("gpus") if hardware.gpu_driver() else []
        except (WorkerLost, RuntimeError):  # a broken driver gates the GPU's cases, and leaves the CPU's to run
            reported = []
        return hardware.this_host(tuple(hardware.rotated(list(map(hardware.gpu_from_torch, reported)), self.rank)))

    def start(self, spec: str) -> Started:
        """The backend's worker, started if need be. A `setup` that raised, or keeps dying, is not tried again."""
        if spec in self._refused:
            raise self._refused[spec].with_traceback(None)
        if spec in self._started and (self._started[spec].worker.busy or not self._started[spec].worker.alive):
            self.stop(spec)
        if spec not in self._started:
            while len(self._started) >= self.max_alive:
                self.stop(next(iter(self._started)))
            self._started[spec] = self._start(spec)
        self._started[spec] = self._started.pop(spec)
        return self._started[spec]

    def _start(self, spec: str) -> Started:
        if spec not in self._infos and not spec.startswith(REFERENCE_PREFIX):
            self._infos[spec] = self.ask_once("inspect", spec)
        own = self._infos[spec].env if spec in self._infos else {}
        env = {**(hardware.own_gpu_first(os.environ, len(self.machine.gpus), self.rank) if self.rank else {}), **own}
        worker = self._new_worker(spec, own)
        try:
            facts, description = worker.request("start", spec, self.threads, env, timeout=self.start_seconds)
            started = Started(worker, facts, description, worker.request("own_hooks", timeout=self.start_seconds))
        except WorkerLost as lost:
            worker.close()
            error = WorkerLost(lost.status, f"{lost.cause} while the backend was set up", lost.output)
            self._failed_starts[spec] += _START_ATTEMPTS if lost.status == "timeout" else 1
            if self._failed_starts[spec] >= _START_ATTEMPTS:
                self._refused[spec] = error
            raise error from None
        except BaseException as error:
            worker.close()
            if isinstance(error, Unavailable) and spec in self._has_run:
                error = Declined("not_run", f"it has run cases, and now cannot be set up again: {error}")
            if isinstance(error, Unavailable | Declined | Refuted | InputError):
                self._refused[spec] = error
            raise error from None
        self._has_run.add(spec)
        del self._failed_starts[spec]
        return started

    def output(self, spec: str) -> str:
        """The end of what the backend has printed in its latest case."""
        return self._started[spec].worker.output() if spec in self._started else ""

    def stop(self, spec: str, *, gently: bool = True) -> None:
        """End a backend's worker; after its `teardown`, if `gently`."""
        started, served = self._started.pop(spec, None), self.served.pop(spec, None)
        if started is None:
            return
        try:
            if gently and not started.worker.busy:
                started.worker.request("stop", timeout=self.start_seconds)
        except (Refuted, WorkerLost) as fault:
            self.late_faults += [(served, fault)] if served else []
        finally:
            started.worker.close()

    def stop_all(self) -> None:
        for spec in list(self._started):
            self.stop(spec)

    def close(self) -> None:
        self.start_seconds = min(self.start_seconds, _STOP_SECONDS)
        with contextlib.suppress(RuntimeError):
            self.stop_all()
