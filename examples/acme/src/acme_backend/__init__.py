"""Acme's C kernels as a backend of quant-conformance."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from acme_backend import library
from conformance import Backend, implements

Array = NDArray[Any]

_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])


def repack(blocks: Array) -> dict[str, Array]:
    """From GGUF's blocks to the layout that the library wants. An engine would do this once, on loading."""
    fields = blocks.view(_Q8_0_BLOCK)
    return {"codes": np.ascontiguousarray(fields["codes"]), "scales": fields["scale"].astype(np.float32)}


class Acme(Backend):
    name = "acme"
    arrays = "numpy"

    def setup(self) -> None:
        self.library = library.load()

    def describe(self) -> dict[str, str]:
        return {"library": f"acme {self.library.acme_version().decode()}"}

    @implements("fp8_quant", format=["e4m3fn"], granularity=["token"], layouts=["contiguous"])
    def quantize(self, x: Array) -> tuple[Array, Array]:
        """It names no `scale`, so cases with a static one are unsupported."""
        m, k = x.shape
        q, scale = self.empty((m, k), np.uint8), self.empty((m, 1), np.float32)
        self.library.acme_quantize_rows(x.astype(np.float32, copy=False), q, scale, m, k)
        return q.view(ml_dtypes.float8_e4m3fn), scale

    @implements("gguf_matvec", qtype=["Q8_0"], dtype=["float32"], layouts=["contiguous"], prepare=repack)
    @implements("gguf_matmul", qtype=["Q8_0"], dtype=["float32"], layouts=["contiguous"], prepare=repack)
    def matmul(self, x: Array, codes: Array, scales: Array) -> Array:
        (m, k), n = x.shape, len(codes)
        y: Array = self.empty((m, n), np.float32)
        self.library.acme_matmul_int8(x, codes, scales, y, m, n, k)
        return y
