"""Tell whether a backend computes quantized operations correctly and, if not, what is wrong."""

import sys

from conformance._released import Finder
from conformance.api import Backend, Numerics, Unavailable, implements
from conformance.functions import assert_output, check, record, run

__version__ = "0.1.0"
__all__ = ["Backend", "Numerics", "Unavailable", "__version__", "assert_output", "check", "implements", "record", "run"]

sys.meta_path.insert(0, Finder())
