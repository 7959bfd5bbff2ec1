"""Spread the trials over processes, which hold the kernels themselves."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from conformance.engine import Scheduler, spread
from conformance.errors import InputError
from conformance.executors.executor import Executor
from conformance.executors.in_process import InProcess
from conformance.selfcheck.score import Outcome, Selection
from conformance.selfcheck.trial import ops_to_try, try_op


def run_trials(selection: Selection, seeds: Sequence[int], processes: int) -> Iterator[list[Outcome]]:
    """The outcomes of each op on each seed, as they come. The upstream tests get the first seed."""
    if not (ops := ops_to_try(selection)):
        raise InputError("no kernel of the catalogue fits this selection")
    jobs = [(op, seed) for seed in seeds for op in ops]
    scheduler = Scheduler.of(((job, None) for job in jobs), processes)
    with InProcess(threads=1) as here:
        for _, outcomes in spread(partial(_prepare, selection, seeds[0]), jobs, scheduler, here, processes):
            yield outcomes


def _prepare(selection: Selection, first_seed: int, executor: Executor) -> Callable[[tuple[str, int]], list[Outcome]]:
    return lambda job: try_op(selection, *job, job[1] == first_seed, executor)
