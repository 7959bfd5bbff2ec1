"""bitsandbytes on the CPU: NF4, and the kernels of LLM.int8()."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import extra, require

# Its blocks run on across rows, so they are a row's groups only where they divide it.
# A row's one scale is repeated for each 32.
_NF4: dict[str, Any] = {
    "format": ["nf4"],
    "group_size": [32, 64, 128, 256, 512, 1024, 2048, 4096],
    "where": "k % 32 == 0 and k % group_size == 0",
    "layouts": ["unaligned"],
}
_ROWS: dict[str, Any] = {"granularity": ["token"], "where": "m > 0"}


def _amax(scale: Tensor) -> Tensor:
    """What LLM.int8() keeps of each row, in the place of its scale."""
    return scale.flatten() * 127


class Bitsandbytes(Backend):
    name = "bitsandbytes"
    api = 2
    # Blocks of 2048 and more would be compiled anew for every shape.
    env = {"TORCHDYNAMO_DISABLE": "1"}

    def setup(self) -> None:
        self.bnb = require("bitsandbytes", extra("bitsandbytes"))

    def describe(self) -> Mapping[str, str]:
        return {"library": f"bitsandbytes {metadata.version('bitsandbytes')}"}

    def _nf4(self, weight: Tensor, scale: Tensor, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Any]:
        shape = torch.Size([len(weight), 2 * weight.shape[1]])
        state = self.bnb.functional.QuantState(
            scale.flatten(), shape, blocksize=group_size, quant_type="nf4", dtype=dtype
        )
        return weight.view(-1, 1), state

    @implements("weight_dequant", **_NF4)
    def dequantize_4bit(self, weight: Tensor, scale: Tensor, group_size: int, out_dtype: torch.dtype) -> Tensor:
        return self.bnb.functional.dequantize_4bit(*self._nf4(weight, scale, group_size, out_dtype))

    @implements("weight_matmul", numerics=Numerics(intermediates="input"), **_NF4)
    def matmul_4bit(self, x: Tensor, weight: Tensor, scale: Tensor, group_size: int, bias: Tensor | None) -> Tensor:
        return self.bnb.matmul_4bit(x, *self._nf4(weight, scale, group_size, x.dtype), bias=bias)

    @implements("int8_quant", scheme=["symmetric"], dtype=["float16"], **_ROWS)
    def int8_vectorwise_quant(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, amax, _ = self.bnb.functional.int8_vectorwise_quant(x)
        return q, amax[:, None] / 127

    @implements("scaled_mm", format=["int8"], **_ROWS)
    def int8_scaled_mm(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out_dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        return torch.ops.bitsandbytes.int8_scaled_mm(a, b, _amax(a_scale), _amax(b_scale), bias=bias, dtype=out_dtype)
