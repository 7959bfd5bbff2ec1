"""Tell whether a backend computes quantized operations correctly and, if not, what is wrong."""

from conformance.api import Backend, Numerics, Unavailable, implements

__version__ = "0.1.0"
__all__ = ["Backend", "Numerics", "Unavailable", "__version__", "implements"]
