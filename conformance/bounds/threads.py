"""The pieces of one large reference, on all cores."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

from conformance.gating.hardware import usable_cores

_T = TypeVar("_T")
_MOST_THREADS = 16


def in_threads(function: Callable[[_T], None], pieces: Sequence[_T]) -> None:
    """Other processes of the run may have nothing to do. If they have, these threads wait, where BLAS's would spin."""
    with threadpool_limits(1), ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        futures = [pool.submit(contextvars.copy_context().run, function, piece) for piece in pieces]
        try:
            for future in futures:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
