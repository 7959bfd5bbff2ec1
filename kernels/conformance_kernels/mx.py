"""The MX formats and NVFP4. Codes are packed with the first element in the lowest bits."""

import torch
from torch import Tensor

from conformance_kernels._call import FLOATS, Call

# The value of qc::MxFormat, and the bytes of a block.
_FORMATS = {
    "mxfp4": (0, 16),
    "mxfp6_e2m3": (1, 24),
    "mxfp6_e3m2": (2, 24),
    "mxfp8_e4m3": (3, 32),
    "mxfp8_e5m2": (4, 32),
}
_SCALE_RULES = {"floor": 0, "even": 1, "ceil": 2, "rceil": 3}
_BLOCK, _NVFP4_BLOCK = 32, 16
_BYTES = (torch.uint8,)


def mx_quant(x: Tensor, format: str, scale_rule: str = "floor") -> tuple[Tensor, Tensor]:
    """`x[M,K]` as packed uint8 codes and E8M0 `scale[M,K/32]`."""
    call = Call("mx_quant")
    m, k = call.tensor("x", x, FLOATS, "M", "K")
    code, block_bytes = call.choice("format", format, _FORMATS)
    blocks = call.quotient("K", k, _BLOCK)
    packed, scale = call.empty((m, blocks * block_bytes), torch.uint8), call.empty((m, blocks), torch.uint8)
    call.run(x, code, call.choice("scale_rule", scale_rule, _SCALE_RULES), packed, scale, filling=packed)
    return packed, scale


def mx_dequant(packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype) -> Tensor:
    """The values of an MX matrix, `[M,K]`."""
    call = Call("mx_dequant")
    code, block_bytes = call.choice("format", format, _FORMATS)
    m, blocks = call.tensor("scale", scale, _BYTES, "M", "K/32")
    call.tensor("packed", packed, _BYTES, m, blocks * block_bytes)
    out = call.result((m, blocks * _BLOCK), out_dtype)
    call.run(packed, scale, code, out, filling=out)
    return out


def mx_qdq(x: Tensor, format: str, scale_rule: str = "floor") -> Tensor:
    """`x[M,K]` quantized and dequantized, in its own dtype."""
    call = Call("mx_qdq")
    m, k = call.tensor("x", x, FLOATS, "M", "K")
    code, _ = call.choice("format", format, _FORMATS)
    call.quotient("K", k, _BLOCK)
    out = call.empty((m, k), x.dtype)
    call.run(x, code, call.choice("scale_rule", scale_rule, _SCALE_RULES), out, filling=out)
    return out


def mx_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, a_format: str, b_format: str, out_dtype: torch.dtype
) -> Tensor:
    """`A @ B.T`, for packed `A[M,K]` and `B[N,K]`."""
    call = Call("mx_matmul")
    a_code, a_bytes = call.choice("a_format", a_format, _FORMATS)
    b_code, b_bytes = call.choice("b_format", b_format, _FORMATS)
    m, blocks = call.tensor("a_scale", a_scale, _BYTES, "M", "K/32")
    n, _ = call.tensor("b_scale", b_scale, _BYTES, "N", blocks)
    call.tensor("a", a, _BYTES, m, blocks * a_bytes)
    call.tensor("b", b, _BYTES, n, blocks * b_bytes)
    out = call.result((m, n), out_dtype)
    call.run(a, a_scale, b, b_scale, a_code, b_code, out, filling=out)
    return out


def nvfp4_quant(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """`x[M,K]` as E2M1 `packed[M,K/2]` and e4m3fn `scale[M,K/16]`, with `x ≈ q * scale * global_scale`."""
    call = Call("nvfp4_quant")
    m, k = call.tensor("x", x, FLOATS, "M", "K")
    call.tensor("global_scale", global_scale, (torch.float32,), 1, 1)
    scale = call.empty((m, call.quotient("K", k, _NVFP4_BLOCK)), torch.float8_e4m3fn)
    packed = call.empty((m, k // 2), torch.uint8)
    call.run(x, global_scale, packed, scale, filling=packed)
    return packed, scale


def nvfp4_dequant(packed: Tensor, scale: Tensor, global_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    """`q * scale * global_scale`, `[M,K]`."""
    call = Call("nvfp4_dequant")
    m, blocks = call.tensor("scale", scale, (torch.float8_e4m3fn,), "M", "K/16")
    call.tensor("packed", packed, _BYTES, m, blocks * _NVFP4_BLOCK // 2)
    call.tensor("global_scale", global_scale, (torch.float32,), 1, 1)
    out = call.result((m, blocks * _NVFP4_BLOCK), out_dtype)
    call.run(packed, scale, global_scale, out, filling=out)
    return out
