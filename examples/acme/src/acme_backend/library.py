"""The C library, with the types of its functions."""

import ctypes
import importlib.util

import numpy as np

from conformance import Unavailable


def load() -> ctypes.CDLL:
    found = importlib.util.find_spec("acme_backend._libacme")
    if found is None or found.origin is None:
        raise Unavailable("Acme's C library is not built; install this package with pip")
    library = ctypes.CDLL(found.origin)
    floats, bytes_, codes = (np.ctypeslib.ndpointer(kind, flags="C") for kind in (np.float32, np.uint8, np.int8))
    size = ctypes.c_int64
    library.acme_version.restype = ctypes.c_char_p
    library.acme_quantize_rows.argtypes = [floats, bytes_, floats, size, size]
    library.acme_quantize_rows.restype = None
    library.acme_matmul_int8.argtypes = [floats, codes, floats, floats, size, size, size]
    library.acme_matmul_int8.restype = None
    return library
