"""Long work shows how far it is."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

_T = TypeVar("_T")
_SECONDS_BETWEEN_LINES = 5.0


def tracked(
    items: Iterable[_T], what: str, total: int | None = None, counts: Callable[[_T], object] = lambda _: True
) -> Iterator[_T]:
    """A bar on a terminal, and in a log a line now and then, such as "read 12 of 300", of the items that `counts`."""
    console, total = Console(stderr=True), len(items) if isinstance(items, Sized) else total
    done, started, due = 0, time.monotonic(), _SECONDS_BETWEEN_LINES
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(what, total=total)
        for item in items:
            yield item
            done += bool(counts(item))
            progress.update(bar, completed=done)
            if not console.is_terminal and (elapsed := time.monotonic() - started) > due:
                print(f"{what} {done:,} of {total:,}", file=sys.stderr, flush=True)
                due = elapsed + max(_SECONDS_BETWEEN_LINES, elapsed / 5)  # so that hours of work fill no log
