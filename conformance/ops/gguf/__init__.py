"""GGUF ops, for every block type."""

from conformance.ops.gguf.dequant import GgufDequant
from conformance.ops.gguf.products import GgufMatmul, GgufMatvec

OPS = [GgufDequant(), GgufMatvec(), GgufMatmul()]
