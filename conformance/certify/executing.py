"""Run tasks in this process, or spread over several that share one device."""

import atexit
import json
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, TypeAlias

from threadpoolctl import threadpool_limits

from conformance.engine.plan import Task
from conformance.engine.runner import Runner
from conformance.executors.pool import Pool
from conformance.files.results import CaseResult
from conformance.gating.hardware import usable_cores

# A task and its seed; and its result, with what the backend says of itself once it has been started.
Job: TypeAlias = tuple[Task, int]
Outcome: TypeAlias = tuple[CaseResult, dict[str, Any]]


class _Executor:
    def __init__(self, pool: Pool, case_timeout: float) -> None:
        self._runner = cache(lambda seed: Runner(pool, seed, case_timeout, keep=1))

    def run(self, job: Job) -> Outcome:
        runner, name = self._runner(job[1]), job[0].backend.name
        result = runner.run(job[0])
        if name not in runner.descriptions:
            return result, {}
        facts = json.loads(json.dumps(runner.backend_facts[name], default=str))
        return result, runner.descriptions[name] | {"facts": facts}


def execute(jobs: Sequence[Job], pool: Pool, case_timeout: float, processes: int = 1) -> Generator[Outcome, None, None]:
    """The outcomes, in order. Raises `BrokenExecutor` if one of the processes is killed."""
    here = _Executor(pool, case_timeout)
    if processes == 1:
        yield from map(here.run, jobs)
        return
    settings = (max(usable_cores() // processes, 1), case_timeout)
    spread = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _begin, settings)
    try:
        claimed = spread.map(_run, [job for job in jobs if job[0].method])
        for job in jobs:
            yield next(claimed) if job[0].method else here.run(job)
    finally:
        spread.shutdown(cancel_futures=True)


_own: _Executor


def _begin(threads: int, case_timeout: float) -> None:
    global _own
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the parent to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threadpool_limits(threads)
    pool = Pool(threads)
    atexit.register(pool.close)
    _own = _Executor(pool, case_timeout)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(job: Job) -> Outcome:
    return _own.run(job)
