"""INT8 and INT4. `x ≈ (q - zero_point) * scale`, with float32 scales and int32 zero points."""

import torch
from torch import Tensor

from conformance_kernels._call import FLOATS, Call
from conformance_kernels._groups import granularity_code, groups

_HAS_ZERO_POINT = {"int4": False, "uint4": True}


def int8_quant(
    x: Tensor,
    granularity: str = "tensor",
    scheme: str = "symmetric",
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`x[M,K]` as int8 codes, scales and, if asymmetric, zero points. `scale` and `zero_point` are static ones."""
    call = Call("int8_quant")
    m, k = call.tensor("x", x, FLOATS, "M", "K")
    code = granularity_code(call, granularity, "tensor", "token")
    asymmetric = call.choice("scheme", scheme, {"symmetric": False, "asymmetric": True})
    shape, dynamic = groups(call, m, k, granularity).shape, scale is None
    if (zero_point is not None) != (asymmetric and not dynamic):
        raise call.error("zero_point goes with an asymmetric scheme and a static scale, and those need it")
    call.optional("scale", scale, (torch.float32,), *shape)
    call.optional("zero_point", zero_point, (torch.int32,), *shape)
    if scale is None:
        scale = call.empty(shape, torch.float32) if m else x.new_ones(shape, dtype=torch.float32)
        if asymmetric:
            zero_point = call.empty(shape, torch.int32) if m else x.new_zeros(shape, dtype=torch.int32)
    q = call.empty((m, k), torch.int8)
    call.run(x, code, dynamic, q, scale, zero_point, filling=q)
    return (q, scale) if zero_point is None else (q, scale, zero_point)


def _group_count(call: Call, k: int, group_size: int) -> int:
    call.quotient("group_size", call.count("group_size", group_size), 2)
    return call.quotient("K", k, group_size)


def int4_quant(x: Tensor, format: str, group_size: int) -> tuple[Tensor, ...]:
    """`x[M,K]` as uint8 `packed[M,K/2]`, scales and, for `uint4`, zero points."""
    call = Call("int4_quant")
    m, k = call.tensor("x", x, FLOATS, "M", "K")
    shape = (m, _group_count(call, k, group_size))
    packed, scale = call.empty((m, k // 2), torch.uint8), call.empty(shape, torch.float32)
    zero_point = call.empty(shape, torch.int32) if call.choice("format", format, _HAS_ZERO_POINT) else None
    call.run(x, int(group_size), packed, scale, zero_point, filling=packed)
    return (packed, scale) if zero_point is None else (packed, scale, zero_point)


def int4_dequant(
    packed: Tensor,
    scale: Tensor,
    format: str,
    group_size: int,
    out_dtype: torch.dtype,
    zero_point: Tensor | None = None,
) -> Tensor:
    """`(q - zero_point) * scale`, `[M,K]`."""
    call = Call("int4_dequant")
    m, row_bytes = call.tensor("packed", packed, (torch.uint8,), "M", "K/2")
    shape = (m, _group_count(call, 2 * row_bytes, group_size))
    call.tensor("scale", scale, (torch.float32,), *shape)
    if (zero_point is not None) != call.choice("format", format, _HAS_ZERO_POINT):
        raise call.error("zero_point goes with the format uint4, which needs it")
    call.optional("zero_point", zero_point, (torch.int32,), *shape)
    out = call.result((m, 2 * row_bytes), out_dtype)
    call.run(packed, scale, zero_point, int(group_size), out, filling=out)
    return out
