"""DeepGEMM's block FP8 products and its indexer on Hopper, from the copy in vLLM's wheel."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import sources

_SHAPES = "m > 0 and n % 8 == 0 and k % 128 == 0"
_COMMON: dict[str, Any] = {
    "format": ["e4m3fn"],
    "granularity": ["block"],
    "out_dtype": ["bfloat16"],
    "layouts": ["contiguous"],
    "numerics": Numerics(accumulator_bits=14, promote_every=128),
    "requires": f"sm==90 and {sources.needs('deep_gemm')}",
}
# No size is compiled in, or every shape would wait for nvcc.
_OPTIONS = {"compiled_dims": "", "disable_ue8m0_cast": True}


def _output(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=torch.bfloat16)


def _experts_of_rows(a: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    """-1 for the rows of no group."""
    experts = torch.bucketize(torch.arange(len(a)).to(offsets), offsets, right=True, out_int32=True)
    return {"experts": experts.masked_fill(experts == len(offsets), -1)}


def _usual_rows(offsets: Tensor) -> dict[str, int]:
    return {"usual": max(int(offsets.sum()) // len(offsets), 1)}


class DeepGemmKernels(Backend):
    @implements("scaled_mm", scale_layout=[None, "column"], ue8m0=[None, True], where=_SHAPES, **_COMMON)
    def deep_gemm(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, scale_layout: str | None) -> Tensor:
        out, a_scale = _output(a, b), a_scale.T[: len(a)] if scale_layout else a_scale
        sources.deep_gemm.fp8_gemm_nt((a, a_scale), (b, b_scale), out, **_OPTIONS)
        return out

    @implements("grouped_scaled_mm", align=[128], where=_SHAPES, prepare=_experts_of_rows, **_COMMON)
    def deep_gemm_contiguous(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, experts: Tensor) -> Tensor:
        out = _output(a, b)
        sources.deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a, a_scale), (b, b_scale), out, experts, **_OPTIONS)
        return out

    # It stores whole tiles of up to 128 rows, which must not reach the next expert's.
    @implements("grouped_scaled_mm", masked=[True], where=f"{_SHAPES} and m % 128 == 0", prepare=_usual_rows, **_COMMON)
    def deep_gemm_masked(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, offsets: Tensor, usual: int
    ) -> Tensor:
        out = _output(a, b)
        sources.deep_gemm.m_grouped_fp8_gemm_nt_masked((a, a_scale), (b, b_scale), out, offsets, usual, **_OPTIONS)
        return out

    @implements(
        "indexer_logits",
        format=["e4m3fn"],
        where="m > 0 and heads in (32, 64) and head_size in (32, 64, 128)",
        layouts=["contiguous"],
        padding={"k_scale": 12},  # it is read as whole vectors of 16 bytes
        numerics=Numerics(accumulator_bits=14),
        requires=f"sm==90 and {sources.needs('mqa_logits')}",
    )
    def mqa_logits(
        self, q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, filled: bool | None
    ) -> Any:
        return sources.mqa_logits((q, None), (k, k_scale), weights, starts, ends, clean_logits=bool(filled))
