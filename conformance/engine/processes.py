"""Run jobs in this process, or spread over several that share one device."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from conformance.engine.scheduler import Scheduler
from conformance.executors.executor import Executor
from conformance.gating.hardware import usable_cores
from conformance.ops import registry

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_work: Callable[[Any], Any]


def spread(
    prepare: Callable[[Executor], Callable[[_Job], _Result]],
    jobs: Sequence[_Job],
    scheduler: Scheduler,
    executor: Executor,
    processes: int,
    *,
    share_cores: bool = True,
    last: _Job | None = None,
) -> Generator[tuple[int, _Result], None, None]:
    """Each job's position and result, as they come. Raises `BrokenExecutor` if one of the processes is killed.

    Args:
        prepare: Called once in each process, with an executor like this one. Gives the function that does a job.
        share_cores: The backends' threads are divided among the processes too, not only the harness's.
        last: A job that each process does after all its others. It has the position after the end.
    """
    every_job = [*jobs] if last is None else [*jobs, last]
    processes = min(processes, len(set(scheduler.units)))
    if processes <= 1:
        yield from enumerate(map(prepare(executor), every_job))
        return
    threads = max(usable_cores() // processes, 1)
    settings = (prepare, type(executor), threads, threads if share_cores else executor.threads, registry.loaded())
    pending, running = list(range(len(jobs))), dict[Future[list[_Result]], tuple[ProcessPoolExecutor, list[int]]]()

    def feed(process: ProcessPoolExecutor) -> None:
        if taken := scheduler.take(pending, process) or list(range(len(jobs), len(every_job))):
            running[process.submit(_run, [every_job[index] for index in taken])] = process, taken

    others, context = set(multiprocessing.active_children()), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        try:
            for _ in range(processes):
                feed(stack.enter_context(ProcessPoolExecutor(1, context, _begin, settings)))
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    (process, taken), results = running.pop(future), future.result()
                    if len(jobs) not in taken:
                        feed(process)
                    yield from zip(taken, results, strict=True)
        except BaseException:
            for child in set(multiprocessing.active_children()) - others:  # or else each would finish its job first
                child.terminate()
            raise


def _begin(
    prepare: Callable[[Executor], Any],
    kind: type[Executor],
    threads: int,
    backend_threads: int | None,
    extensions: Sequence[str],
) -> None:
    global _work
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the parent to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threadpool_limits(threads)
    registry.load(*extensions)
    executor = kind(backend_threads)
    atexit.register(executor.close)
    _work = prepare(executor)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(jobs: Sequence[Any]) -> list[Any]:
    return list(map(_work, jobs))
