"""The right kernels that the models depart from, and a kernel that crashes."""

from typing import Any

from conformance.backends.torch import TorchOps
from conformance.executors.inspection import named_arguments
from conformance.selfcheck.shelf import Run

SIXTEEN_BITS = ["float16", "bfloat16"]
BAD_LAUNCH = "the launch configuration is invalid"


def right(method: str) -> Run:
    """A method of the torch backend, which takes any of its op's arguments. Those left out are unset."""
    run = getattr(TorchOps(), method)
    names, _ = named_arguments(run)
    return lambda **arguments: run(**{name: arguments.get(name) for name in names})


def crashing(message: str) -> Run:
    def run(**_: Any) -> None:
        raise RuntimeError(message)

    return run
