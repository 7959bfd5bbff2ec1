"""GGUF. uint8 `blocks[N, row bytes]` holds `W[N,K]` as a GGUF file does."""

import functools

import torch
from torch import Tensor

from conformance_kernels._call import FLOATS, Call

QTYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS"),
    *("IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
)


@functools.cache
def _block_sizes() -> dict[str, tuple[int, int]]:
    """The weights and the bytes in a block of each type."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    return {name: GGML_QUANT_SIZES[GGMLQuantizationType[name]] for name in QTYPES}


def _weight_shape(call: Call, blocks: Tensor, qtype: str) -> tuple[int, int]:
    weights, size = call.choice("qtype", qtype, _block_sizes())
    n, row_bytes = call.tensor("blocks", blocks, (torch.uint8,), "N", "row bytes")
    return n, weights * call.quotient(f"the bytes in a row of {qtype} blocks", row_bytes, size)


def gguf_dequant(blocks: Tensor, qtype: str, out_dtype: torch.dtype) -> Tensor:
    """`W`, `[N,K]`."""
    call = Call("gguf_dequant")
    out = call.result(_weight_shape(call, blocks, qtype), out_dtype)
    call.run(blocks, qtype, out, filling=out)
    return out


def _product(op: str, rows: int | str, x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    call = Call(op)
    n, k = _weight_shape(call, blocks, qtype)
    m, _ = call.tensor("x", x, FLOATS, rows, k)
    out = call.empty((m, n), x.dtype)
    call.run(x, blocks, qtype, out, filling=out)
    return out


def gguf_matvec(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """`x @ W.T` in `x`'s dtype, for `x[1,K]`."""
    return _product("gguf_matvec", 1, x, blocks, qtype)


def gguf_matmul(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    """`x @ W.T` in `x`'s dtype, for `x[M,K]`."""
    return _product("gguf_matmul", "M", x, blocks, qtype)
