"""The harness as plain functions, which `conformance` exports. They load torch and numpy only when they are called."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from conformance.api import Backend, Numerics
    from conformance.functions.running import RunResults

_P = ParamSpec("_P")
_R = TypeVar("_R")


def check(op: str, kernel: Callable[..., Any], /, *, numerics: Numerics | None = None, **arguments: Any) -> None:
    """Call `kernel` in this process, by keyword, on copies of the op's `arguments`, and hold it to every check.

    Raises:
        AssertionError: It is wrong. The message holds the diagnosis.
        ValueError: A name, shape or dtype does not fit the op.
    """
    from conformance.functions.checking import what_is_wrong_with_kernel

    __tracebackhide__ = True
    if message := what_is_wrong_with_kernel(op, kernel, numerics, arguments):
        raise AssertionError(message)


def assert_output(op: str, output: Any, /, *, numerics: Numerics | None = None, **arguments: Any) -> None:
    """Judge what a kernel has made of the op's `arguments`: a tensor, or a tuple in the op's order.

    Raises:
        AssertionError: Its values are wrong. The message holds the diagnosis.
        ValueError: A name, shape or dtype does not fit the op.
    """
    from conformance.functions.checking import what_is_wrong_with_output

    __tracebackhide__ = True
    if message := what_is_wrong_with_output(op, output, numerics, arguments):
        raise AssertionError(message)


def record(
    op: str,
    kernel: Callable[_P, _R],
    folder: str | os.PathLike[str],
    *,
    max_call_bytes: int = 256 << 20,
    max_total_bytes: int = 2 << 30,
    **parameters: Any,
) -> Callable[_P, _R]:
    """Wrap `kernel`, so that one call for each distinct set of shapes, dtypes and plain arguments is saved as a suite.

    Args:
        max_call_bytes: A call whose tensors are larger is left out, with a warning.
        max_total_bytes: So is one that would bring all that is recorded in `folder` over this.
        parameters: Plain arguments of the op that `kernel` does not take, such as its `format`.

    Raises:
        ValueError: The kernel's names do not fit the op, or `folder` cannot be written. The wrapper raises it too,
            before it calls `kernel`, for a shape or dtype that does not fit.
    """
    from conformance.functions.recording import recording

    return recording(op, kernel, folder, max_call_bytes, max_total_bytes, parameters)


def run(
    backend: type[Backend] | str | Iterable[type[Backend] | str],
    *,
    ops: Iterable[str] | str | None = None,
    profile: str = "quick",
    seed: int = 0,
) -> RunResults:
    """Run the shipped suites on a class, on what `--backend` takes, or on a list of either."""
    from conformance.functions.running import run_suites

    backends = [backend] if isinstance(backend, type | str) or not isinstance(backend, Iterable) else list(backend)
    return run_suites(backends, [ops] if isinstance(ops, str) else list(ops or ()), profile, seed)
