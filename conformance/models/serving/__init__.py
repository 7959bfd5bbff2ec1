"""`check-model --shapes-only`: the kernel calls that serving a model makes, from its config, on generated data."""

from .check import check_shapes
from .reading import read_model
from .steps import Options

__all__ = ["Options", "check_shapes", "read_model"]
