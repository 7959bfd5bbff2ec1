"""A worker that holds no backend, for reference runs and amd-quark. The harness itself never imports torch."""

import atexit
import contextlib
import importlib.util
from collections.abc import Callable
from functools import cache
from typing import Any

from conformance.api import Unavailable
from conformance.errors import InputError
from conformance.executors.process import ForkServer, Worker, WorkerLost

_EXTRAS = {"transformers": "models", "accelerate": "models", "lm_eval": "models", "quark": "quark"}


def require(*modules: str) -> None:
    """Raises `Unavailable` with the extra that brings a missing module."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Unavailable(f"{module} is not installed; it comes with quant-conformance[{_EXTRAS[module]}]")


@cache
def _server() -> ForkServer:
    server = ForkServer()
    atexit.register(server.close)
    return server


@cache
def _lasting_worker() -> Worker:
    return _server().fork()


def ask(function: Callable[..., Any], *arguments: Any, once: bool = False) -> Any:
    """What `function(host, *arguments)` returns there. With `once`, in a worker that then ends."""
    worker = _server().fork() if once else _lasting_worker()
    try:
        with contextlib.closing(worker) if once else contextlib.nullcontext():
            return worker.request("apply", function, *arguments)
    except WorkerLost as lost:  # this is no fault of the backend's
        _lasting_worker.cache_clear()
        raise InputError(f"the process of the reference {lost.cause}\n{lost.output}") from None
