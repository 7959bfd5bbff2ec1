"""The GGUF ops."""

from collections.abc import Iterator

import torch
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.gguf_blocks import decode

_SLAB_BYTES = 1 << 20


def _slabs(blocks: Tensor, qtype: str) -> Iterator[Tensor]:
    """The weights, a bounded number of rows at a time."""
    return (decode(rows, qtype) for rows in blocks.split(max(_SLAB_BYTES // blocks.shape[1], 1)))


class GgufOps(Backend):
    @implements("gguf_dequant")
    def gguf_dequant(self, blocks: Tensor, qtype: str, out_dtype: torch.dtype) -> Tensor:
        return torch.cat([weights.to(out_dtype) for weights in _slabs(blocks, qtype)])

    @implements("gguf_matvec")
    @implements("gguf_matmul")
    def gguf_matmul(self, x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
        wide = x.float()
        return torch.cat([(wide @ weights.T).to(x.dtype) for weights in _slabs(blocks, qtype)], dim=1)
