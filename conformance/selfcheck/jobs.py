"""Spread the trials over processes. torch and the kernels are imported only there."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

from conformance.errors import InputError
from conformance.selfcheck.score import Outcome, Selection


def run_trials(selection: Selection, seeds: Sequence[int], processes: int) -> Iterator[list[Outcome]]:
    """The outcomes of each op on each seed, as they come. The upstream tests get the first seed."""
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        ops = pool.submit(_ops_to_try, selection).result()
        if not ops:
            raise InputError("no kernel of the catalogue fits this selection")
        jobs = [pool.submit(_try_op, selection, op, seed, seed == seeds[0]) for seed in seeds for op in ops]
        yield from (job.result() for job in as_completed(jobs))
    except BaseException:
        for child in multiprocessing.active_children():  # or else each would finish its op first
            child.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _ops_to_try(selection: Selection) -> list[str]:
    from conformance.selfcheck.trial import ops_to_try

    return ops_to_try(selection)


def _try_op(selection: Selection, op: str, seed: int, with_upstream: bool) -> list[Outcome]:
    from conformance.selfcheck.trial import try_op

    return try_op(selection, op, seed, with_upstream)
