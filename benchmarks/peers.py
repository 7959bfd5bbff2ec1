"""Peers that exist only to be timed against, as in `--backend benchmarks/peers.py:TorchCompile`."""

from typing import Any

import gguf
import torch
from torch import Tensor

from conformance import Backend, Numerics, implements
from conformance.backends.vllm import kernels as vllm
from conformance.backends.vllm import sources

_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max
_ALIGNED: dict[str, Any] = {"where": "m > 0 and n % 16 == 0 and k % 16 == 0", "layouts": ["contiguous"]}
_FP8_PRODUCT = {"format": ["e4m3fn"], "granularity": ["tensor", "token"], "requires": "sm>=89", **_ALIGNED}


@torch.compile(dynamic=False)
def _quantize(groups: Tensor, scale: Tensor | None, whole: bool) -> tuple[Tensor, Tensor]:
    x = groups.float()
    if scale is None:
        scale = ((x.abs().max().view(1, 1) if whole else x.abs().amax(1, keepdim=True)) / _FP8_MAX).clamp(min=1e-30)
    return (x * scale.reciprocal()).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8), scale


class TorchCompile(Backend):
    """The FP8 quantizer as a few lines of torch, fused by `torch.compile`."""

    name = "torch.compile"
    device = "cuda"

    @implements("fp8_quant", format=["e4m3fn"], granularity=["tensor", "token"], numerics=Numerics(min_scale=1e-30))
    def rows(self, x: Tensor, granularity: str, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        return _quantize(x, scale, granularity == "tensor")

    @implements(
        "fp8_quant",
        format=["e4m3fn"],
        granularity=["group"],
        where="k % group_size == 0",
        numerics=Numerics(min_scale=1e-30),
    )
    def groups(self, x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        q, scale = _quantize(x.reshape(-1, group_size), None, False)
        return q.view(x.shape), scale.view(len(x), -1)


class Cublas(Backend):
    """cuBLAS with nothing around it: `torch._scaled_mm`, and a dense product after vLLM's GGUF decoder."""

    name = "cublas"
    device = "cuda"

    def setup(self) -> None:
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    @implements(
        "scaled_mm", out_dtype=["bfloat16"], numerics=Numerics(accumulator_bits=14, promote_every=128), **_FP8_PRODUCT
    )
    def promoted(self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        return torch._scaled_mm(a, b.T, a_scale, b_scale.view(1, -1), out_dtype=out_dtype, use_fast_accum=False)

    @implements("scaled_mm", out_dtype=["bfloat16"], numerics=Numerics(accumulator_bits=14), **_FP8_PRODUCT)
    def fast_accum(self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        return torch._scaled_mm(a, b.T, a_scale, b_scale.view(1, -1), out_dtype=out_dtype, use_fast_accum=True)

    @implements(
        "gguf_matmul",
        qtype=["Q4_0", "Q8_0", "Q4_K", "Q6_K"],
        dtype=["float16"],
        layouts=["contiguous"],
        numerics=Numerics(intermediates="float16"),
        requires=vllm.needs("ggml_dequantize"),
    )
    def after_decoding(self, x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
        return (
            x @ vllm.ggml_dequantize(blocks, int(gguf.GGMLQuantizationType[qtype]), len(blocks), x.shape[1], x.dtype).T
        )


def _by_columns(a_scale: Tensor) -> dict[str, Tensor]:
    """In columns that are whole vectors of 16 bytes."""
    return {"a_scale": torch.nn.functional.pad(a_scale.T, (0, -len(a_scale) % 4)).contiguous().T[: len(a_scale)]}


class DeepGemm(Backend):
    """DeepGEMM as an engine calls it: compiled for the layer's shape, and handed scales that need no transposing."""

    name = "deepgemm"
    device = "cuda"

    @implements(
        "scaled_mm",
        format=["e4m3fn"],
        granularity=["block"],
        out_dtype=["bfloat16"],
        where="m > 0 and n % 8 == 0 and k % 128 == 0",
        layouts=["contiguous"],
        numerics=Numerics(accumulator_bits=14, promote_every=128),
        requires=f"sm==90 and {sources.needs('deep_gemm')}",
        prepare=_by_columns,
    )
    def product(self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        out = a.new_empty((len(a), len(b)), dtype=out_dtype)
        sources.deep_gemm.fp8_gemm_nt((a, a_scale), (b, b_scale), out, disable_ue8m0_cast=True)
        return out
