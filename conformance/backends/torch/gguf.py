"""The GGUF ops."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.gguf_blocks import decode

_SLAB_BYTES = 1 << 20


def _slabs(blocks: Tensor, qtype: str) -> Iterator[Tensor]:
    """The weights, a bounded number of rows at a time."""
    n, row_bytes = blocks.shape
    step = max(_SLAB_BYTES // row_bytes, 1)
    return (decode(rows, qtype) for rows in (blocks.split(step) if n > step else [blocks]))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


class GgufOps(Backend):
    @implements("gguf_dequant")
    def gguf_dequant(self, blocks: Tensor, qtype: str, out_dtype: torch.dtype) -> Tensor:
        return _joined([weights.to(out_dtype) for weights in _slabs(blocks, qtype)], 0)

    @implements("gguf_matvec")
    @implements("gguf_matmul")
    def gguf_matmul(self, x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
        wide = x.float()
        return _joined([F.linear(wide, weights) for weights in _slabs(blocks, qtype)], 1).to(x.dtype)
