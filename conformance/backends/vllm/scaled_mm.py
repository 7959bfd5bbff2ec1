"""CUTLASS's products of two quantized matrices, and Marlin's weight-only FP8 product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels, marlin

_CUTLASS: dict[str, Any] = {"out_dtype": ["float16", "bfloat16"], "layouts": ["contiguous"]}
_PLAIN: dict[str, Any] = {"granularity": ["tensor", "token"], "where": "m > 0 and n % 16 == 0 and k % 16 == 0"}
_MARLIN: dict[str, Any] = {
    "format": ["e4m3fn"],
    "where": "m > 0 and n % 64 == 0 and k % 128 == 0",
    "layouts": ["contiguous"],
    "requires": kernels.needs("marlin_gemm", hardware="sm>=80"),
}


def _needs(hardware: str) -> str:
    return kernels.needs("static_scaled_fp8_quant", hardware=hardware)


def _column_sums(b: Tensor, a_zero: Tensor | None) -> dict[str, Tensor | None]:
    """What the zero point multiplies. One zero point for all tokens is folded in."""
    if a_zero is None:
        return {"sums": None}
    sums = b.sum(1, dtype=torch.int32)[None]
    return {"sums": sums * a_zero, "a_zero": None} if a_zero.numel() == 1 else {"sums": sums}


def _in_fours(a: Tensor, a_scale: Tensor) -> dict[str, Any]:
    """Tokens padded to a multiple of four, with their scales column by column, as vLLM does on Hopper."""
    padding = (0, 0, 0, -len(a) % 4)
    padded = F.pad(a.view(torch.uint8), padding).view(a.dtype)
    return {"a": padded, "a_scale": F.pad(a_scale, padding).T.contiguous().T, "m": len(a)}


def _fp8_repacked(x: Tensor, weight: Tensor, scale: Tensor, granularity: str, bias: Tensor | None) -> dict[str, Any]:
    n = len(weight)
    columns = scale.T.repeat_interleave(128, dim=1)[:, :n] if granularity == "block" else scale.T.expand(1, n)
    # Marlin moves FP8's bits into the wider type, and leaves the difference of the exponent biases to the scale.
    shifted = columns.to(x.dtype) * 2.0 ** (8 if x.dtype == torch.float16 else 120)
    layer = marlin.Layer(
        marlin.E4M3FN, marlin.repacked_rows(weight, 8), marlin.scales(shifted), bias=marlin.biases(bias)
    )
    return {"layer": layer, "locks": marlin.locks(x.device)}


class ScaledMmKernels(Backend):
    @implements(
        "scaled_mm", format=["int8"], requires=_needs("sm>=75 and sm<100"), prepare=_column_sums, **_PLAIN, **_CUTLASS
    )
    @implements(
        "scaled_mm",
        format=["e4m3fn"],
        numerics=Numerics(accumulator_bits=14),
        requires=_needs("sm>=89"),
        **_PLAIN,
        **_CUTLASS,
    )
    def cutlass(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        out_dtype: torch.dtype,
        bias: Tensor | None,
        a_zero: Tensor | None,
        sums: Tensor | None = None,
    ) -> Tensor:
        out = a.new_empty((len(a), len(b)), dtype=out_dtype)
        if sums is None:
            kernels.cutlass_scaled_mm(out, a, b.T, a_scale, b_scale.view(1, -1), bias)
        else:
            kernels.cutlass_scaled_mm_azp(out, a, b.T, a_scale, b_scale.view(1, -1), sums, a_zero, bias)
        return out

    @implements(
        "scaled_mm",
        format=["e4m3fn"],
        granularity=["block"],
        where="m > 0 and n % 16 == 0 and k % 128 == 0",
        numerics=Numerics(accumulator_bits=14, promote_every=128),
        requires=_needs("sm>=90"),
        prepare=_in_fours,
        **_CUTLASS,
    )
    def cutlass_blockwise(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype, m: int
    ) -> Tensor:
        out = a.new_empty((len(a), len(b)), dtype=out_dtype)
        kernels.cutlass_scaled_mm(out, a, b.T, a_scale, b_scale.T, None)
        return out[:m]

    @implements("fp8_weight_matmul", prepare=_fp8_repacked, **marlin.FLOAT16, **_MARLIN)
    @implements("fp8_weight_matmul", prepare=_fp8_repacked, **marlin.BFLOAT16, **_MARLIN)
    def marlin_fp8(self, x: Tensor, layer: marlin.Layer, locks: Tensor) -> Tensor:
        return marlin.product(x, layer, locks)
