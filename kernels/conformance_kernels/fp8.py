"""FP8 quantizers, decoders and products. `x ≈ q * scale`, with float32 scales that are always 2-D."""

import functools
import math

import torch
from torch import Tensor

from conformance_kernels._call import FLOATS, Call
from conformance_kernels._groups import granularity_code, groups

FORMATS = {name: getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
_FLOAT32 = (torch.float32,)
_BLOCK = 128


def fp8_quant(
    x: Tensor,
    format: str = "e4m3fn",
    granularity: str = "tensor",
    scale: Tensor | None = None,
    group_size: int | None = None,
    scale_ub: float | None = None,
    pad_rows_to: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`x[M,K]` as FP8 codes and their scales, which are computed unless a static `scale` is given."""
    call = Call("fp8_quant")
    m, k = call.tensor("x", x, FLOATS, "M", "K")
    rows = m if pad_rows_to is None else max(m, call.count("pad_rows_to", pad_rows_to, 0))
    tiling = groups(call, m if granularity == "block" else rows, k, granularity, group_size)
    q = call.empty((rows, k), call.choice("format", format, FORMATS))
    bound = math.inf if scale_ub is None else call.number("scale_ub", scale_ub)
    if bound <= 0:
        raise call.error(f"scale_ub must be positive, not {scale_ub}")
    dynamic = scale is None
    if scale is None:
        scale = call.empty(tiling.shape, torch.float32) if m else x.new_ones(tiling.shape, dtype=torch.float32)
    elif scale_ub is not None:
        raise call.error("scale_ub bounds a dynamic scale, so it cannot go with a static one")
    else:
        call.tensor("scale", scale, _FLOAT32, *tiling.shape)
    call.run(x, tiling.code, tiling.size, dynamic, bound, q, scale, filling=x)
    return q, scale


def fp8_dequant(
    q: Tensor, scale: Tensor, format: str, granularity: str, out_dtype: torch.dtype, group_size: int | None = None
) -> Tensor:
    """`q * scale`, `[M,K]`."""
    call = Call("fp8_dequant")
    m, k = call.tensor("q", q, (call.choice("format", format, FORMATS),), "M", "K")
    tiling = groups(call, m, k, granularity, group_size)
    call.tensor("scale", scale, _FLOAT32, *tiling.shape)
    out = call.result((m, k), out_dtype)
    call.run(q, scale, tiling.code, tiling.size, out, filling=out)
    return out


def fp8_to_fnuz(q: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3fn codes as e4m3fnuz, under doubled scales of `[1,1]` or `[M,1]`."""
    call = Call("fp8_to_fnuz")
    m, k = call.tensor("q", q, (torch.float8_e4m3fn,), "M", "K")
    if call.tensor("scale", scale, _FLOAT32, "M", 1)[0] not in (1, m):
        raise call.error(f"scale must have the shape [1, 1] or [{m}, 1], not {list(scale.shape)}")
    q_out = call.empty((m, k), torch.float8_e4m3fnuz)
    scale_out = call.empty(scale.shape, torch.float32) if m else 2 * scale
    call.run(q, scale, q_out, scale_out, filling=q_out)
    return q_out, scale_out


def kv_cache_quant(
    k: Tensor,
    v: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    slot_mapping: Tensor,
    slots: int,
    format: str = "e4m3fn",
    granularity: str = "tensor",
) -> tuple[Tensor, Tensor]:
    """Caches of `[slots,H,D]`, zero but for each token's row. A token whose slot is not in the caches is skipped."""
    call = Call("kv_cache_quant")
    tokens, heads, head_size = call.tensor("k", k, FLOATS, "tokens", "H", "D")
    call.tensor("v", v, (k.dtype,), tokens, heads, head_size)
    scales = call.choice("granularity", granularity, {"tensor": 1, "head": heads})
    call.tensor("k_scale", k_scale, _FLOAT32, scales)
    call.tensor("v_scale", v_scale, _FLOAT32, scales)
    call.tensor("slot_mapping", slot_mapping, (torch.int64,), tokens)
    shape, dtype = (call.count("slots", slots), heads, head_size), call.choice("format", format, FORMATS)
    k_cache, v_cache = (torch.zeros(shape, dtype=torch.uint8, device=call.device).view(dtype) for _ in range(2))
    call.run(k, v, k_scale, v_scale, slot_mapping, k_cache, v_cache, filling=k)
    return k_cache, v_cache


@functools.cache
def _has_fp8_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    format: str,
    granularity: str,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    a_zero: Tensor | None = None,
    native_fp8: bool | None = None,
) -> Tensor:
    """`((a - a_zero) * a_scale) @ (b * b_scale).T + bias`, for `a[M,K]` and `b[N,K]` in FP8 or int8.

    `native_fp8` chooses FP8 tensor cores, which are used where they exist, or the widening of both operands.
    """
    call = Call("scaled_mm")
    dtypes = (call.choice("format", format, {**FORMATS, "int8": torch.int8}),)
    m, k = call.tensor("a", a, dtypes, "M", "K")
    n, _ = call.tensor("b", b, dtypes, "N", k)
    code = granularity_code(call, granularity, "tensor", "token", "block")
    size = _BLOCK if granularity == "block" else None
    call.tensor("a_scale", a_scale, _FLOAT32, *groups(call, m, k, "group" if size else granularity, size).shape)
    call.tensor("b_scale", b_scale, _FLOAT32, *groups(call, n, k, granularity, size).shape)
    out = call.result((m, n), out_dtype)
    call.optional("bias", bias, (out_dtype,), n)
    if a_zero is not None and (format != "int8" or size):
        raise call.error("a_zero goes only with int8, at the granularities tensor and token")
    call.optional("a_zero", a_zero, (torch.int32,), *a_scale.shape)
    possible = format in ("e4m3fn", "e5m2") and _has_fp8_tensor_cores(call.device)
    if native_fp8 and not possible:
        raise call.error("native_fp8 needs e4m3fn or e5m2, on a GPU of compute capability 8.9 or later")
    native = possible if native_fp8 is None else bool(native_fp8)
    call.run(a, b, a_scale, b_scale, code, bias, a_zero, native, out, filling=out)
    return out


def fp8_weight_matmul(
    x: Tensor, weight: Tensor, scale: Tensor, format: str, granularity: str, bias: Tensor | None = None
) -> Tensor:
    """`x @ (weight * scale).T + bias` in `x`'s dtype, for `weight[N,K]`. It needs no FP8 hardware."""
    call = Call("fp8_weight_matmul")
    m, k = call.tensor("x", x, FLOATS, "M", "K")
    n, _ = call.tensor("weight", weight, (call.choice("format", format, FORMATS),), "N", k)
    code = granularity_code(call, granularity, "tensor", "channel", "block")
    size = _BLOCK if granularity == "block" else None
    call.tensor("scale", scale, _FLOAT32, *groups(call, n, k, granularity, size).shape)
    call.optional("bias", bias, (x.dtype,), n)
    out = call.empty((m, n), x.dtype)
    call.run(x, weight, scale, code, bias, out, filling=out)
    return out
