"""GGUF blocks, taken apart into fields that are wide enough for a fault to compute with."""

import torch
from torch import Tensor

from conformance.backends.torch import gguf_blocks
from conformance.backends.torch.gguf_blocks import Fields as Fields
from conformance.selfcheck.kernels.steps import Step, same

# The types that no kernel of the catalogue claims.
_LEFT_OUT = ("IQ1_M", "IQ2_XS", "IQ2_S", "IQ3_S", "TQ1_0", "NVFP4")
LAYOUTS = {qtype: layout for qtype, layout in gguf_blocks.LAYOUTS.items() if qtype not in _LEFT_OUT}
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]


def read_blocks(blocks: Tensor, qtype: str, raw: Step = same) -> Fields:
    size, read = LAYOUTS[qtype]
    f = read(raw(blocks.reshape(-1, size).int()).byte())
    return Fields(f.d, _wide(f.codes), _wide(f.sub), f.zero, _wide(f.dmin), _wide(f.low))


def _wide(field: Tensor) -> Tensor:
    return torch.atleast_2d(field if field.is_floating_point() else field.int())
