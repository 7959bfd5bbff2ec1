"""What the modules of every family import."""

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import persistent, sums
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.steps import BF16, F16, Binary, Step, Store, put
from conformance.selfcheck.shelf import Shelf

__all__ = ["BF16", "F16", "Binary", "Block", "Numerics", "Shelf", "Step", "Store", "put"]
__all__ += ["ix", "persistent", "s", "says", "sums", "w"]
