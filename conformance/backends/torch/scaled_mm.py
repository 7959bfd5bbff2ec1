"""Products of two quantized matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.torch.layout import dequantized, widened

FP8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"]
_HAS_E4M3FN = "sm>=89 or gfx950"
_TENSOR_CORES = Numerics(accumulator_bits=14, promote_every=128)


def _padded(q: Tensor, multiple: int) -> Tensor:
    """`q`, or a copy of it, that is dense and aligned and whose sides are multiples of `multiple`, for cuBLAS."""
    m, k = q.shape
    if m and not (m % multiple or k % multiple or q.data_ptr() % 256) and q.stride() == (k, 1):
        return q
    padded = torch.zeros((max(m + -m % multiple, multiple), k + -k % multiple), dtype=torch.uint8, device=q.device)
    padded[:m, :k] = q.view(torch.uint8)
    return padded.view(q.dtype)


def _finished(y: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    return (y if bias is None else y + bias).to(out_dtype)


class ScaledMmOps(Backend):
    # cuBLAS refuses other sides, and oneDNN writes nothing if K is 1.
    _int_mm_multiple = 32

    @implements("scaled_mm", granularity=["block"])
    @implements("scaled_mm", format=FP8)
    def scaled_mm(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        granularity: str,
        out_dtype: torch.dtype,
        bias: Tensor | None,
    ) -> Tensor:
        if granularity == "block":
            y = dequantized(a, a_scale, "group", 128) @ dequantized(b, b_scale, "block", 128).T
        else:
            y = (widened(a) @ widened(b).T).mul_(a_scale).mul_(b_scale.T)
        return _finished(y, bias, out_dtype)

    @implements("scaled_mm", format=["int8"], granularity=["tensor", "token"])
    def int_mm(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        out_dtype: torch.dtype,
        bias: Tensor | None,
        a_zero: Tensor | None,
    ) -> Tensor:
        multiple = self._int_mm_multiple
        sums = torch._int_mm(_padded(a, multiple), _padded(b, multiple).T)[: len(a), : len(b)]
        if a_zero is not None:
            sums = sums - a_zero * b.sum(1)
        return _finished(sums * a_scale * b_scale.T, bias, out_dtype)


class CpuScaledMmKernels(Backend):
    @implements("scaled_mm", format=["e4m3fn", "e5m2"], granularity=["tensor"], where="m > 0")
    def fp8_mm(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        y = torch._scaled_mm(a.contiguous(), b.contiguous().T, a_scale, b_scale, out_dtype=torch.float32)
        return _finished(y, bias, out_dtype)


class CudaScaledMmKernels(Backend):
    @implements("scaled_mm", format=["e4m3fnuz"], granularity=["tensor"], requires="gfx942")
    @implements("scaled_mm", format=["e4m3fn"], granularity=["tensor"], numerics=_TENSOR_CORES, requires=_HAS_E4M3FN)
    @implements(
        "scaled_mm",
        format=["e4m3fn"],
        granularity=["token"],
        out_dtype=["bfloat16"],
        numerics=_TENSOR_CORES,
        requires=_HAS_E4M3FN,
    )
    def fp8_mm(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        granularity: str,
        out_dtype: torch.dtype,
        bias: Tensor | None,
    ) -> Tensor:
        m, n = len(a), len(b)
        a, b = _padded(a, 16), _padded(b, 16)
        if granularity == "token":
            a_scale, b_scale = F.pad(a_scale, (0, 0, 0, len(a) - m)), F.pad(b_scale, (0, 0, 0, len(b) - n))
        # cuBLAS adds a bias only to a 16-bit result.
        fused = None if bias is None or out_dtype == torch.float32 else F.pad(bias, (0, len(b) - n))
        y = torch._scaled_mm(a, b.T, a_scale, b_scale.view(1, -1), fused, out_dtype=out_dtype, use_fast_accum=False)
        return _finished(y[:m, :n], bias if fused is None else None, out_dtype)
