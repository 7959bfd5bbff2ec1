"""The GGUF kernels, which come from llama.cpp."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels

_TILED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
_ALL = [*_TILED, "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
_COMMON: dict[str, Any] = {"layouts": ["contiguous"], "requires": kernels.needs("ggml_dequantize")}


def _described(blocks: Tensor, qtype: str) -> dict[str, int]:
    import gguf

    kind = gguf.GGMLQuantizationType[qtype]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return {"kind": int(kind), "k": blocks.shape[-1] // size * weights}


_PRODUCT = {"numerics": Numerics(activation_block=32, intermediates="float16"), "prepare": _described, **_COMMON}


class GgufKernels(Backend):
    @implements(
        "gguf_dequant",
        qtype=_ALL,
        where="n > 0",
        numerics=Numerics(intermediates="float16"),
        prepare=_described,
        **_COMMON,
    )
    def ggml_dequantize(self, blocks: Tensor, kind: int, k: int, out_dtype: torch.dtype) -> Tensor:
        return kernels.ggml_dequantize(blocks, kind, len(blocks), k, out_dtype)

    @implements("gguf_matvec", qtype=_ALL, **_PRODUCT)
    @implements("gguf_matmul", qtype=_ALL[len(_TILED) :], where="0 < m <= 16", **_PRODUCT)
    def mmvq(self, x: Tensor, blocks: Tensor, kind: int) -> Tensor:
        return kernels.ggml_mul_mat_vec_a8(blocks, x, kind, len(blocks))

    @implements("gguf_matmul", qtype=_TILED, where="m > 0", **_PRODUCT)
    def mmq(self, x: Tensor, blocks: Tensor, kind: int) -> Tensor:
        return kernels.ggml_mul_mat_a8(blocks, x, kind, len(blocks))

    @implements("gguf_expert_matmul", qtype=_ALL, where="m > 0", **_PRODUCT)
    def moe_vec(self, x: Tensor, blocks: Tensor, topk_ids: Tensor, kind: int, per_choice: bool | None) -> Tensor:
        rows, topk = x.flatten(0, -2), 1 if per_choice else topk_ids.shape[1]
        out = kernels.ggml_moe_a8_vec(rows, blocks, topk_ids, topk, kind, blocks.shape[1], len(rows))
        return out.unflatten(0, topk_ids.shape)
