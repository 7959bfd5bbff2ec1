"""`check-model --shapes-only`: the kernel calls that serving a model makes, from its config, on generated data."""

from .check import check_shapes, exit_status
from .reading import read_model
from .steps import Options

__all__ = ["Options", "check_shapes", "exit_status", "read_model"]
