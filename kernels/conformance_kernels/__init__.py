"""Quantized kernels for the CPU and CUDA, on contiguous torch tensors. docs/kernels.md is the manual."""

from conformance_kernels.attention import attention_merge, mla_prefill
from conformance_kernels.awq import awq_dequant, awq_expert_matmul, awq_matmul, awq_moe, moe_topk
from conformance_kernels.fp8 import fp8_dequant, fp8_quant, fp8_to_fnuz, fp8_weight_matmul, kv_cache_quant, scaled_mm
from conformance_kernels.gguf import gguf_dequant, gguf_matmul, gguf_matvec
from conformance_kernels.integers import int4_dequant, int4_quant, int8_quant
from conformance_kernels.library import MissingLibrary, cpu_instructions
from conformance_kernels.mx import mx_dequant, mx_matmul, mx_qdq, mx_quant, nvfp4_dequant, nvfp4_quant

__all__ = [
    "MissingLibrary",
    "attention_merge",
    "awq_dequant",
    "awq_expert_matmul",
    "awq_matmul",
    "awq_moe",
    "cpu_instructions",
    "fp8_dequant",
    "fp8_quant",
    "fp8_to_fnuz",
    "fp8_weight_matmul",
    "gguf_dequant",
    "gguf_matmul",
    "gguf_matvec",
    "int4_dequant",
    "int4_quant",
    "int8_quant",
    "kv_cache_quant",
    "mla_prefill",
    "moe_topk",
    "mx_dequant",
    "mx_matmul",
    "mx_qdq",
    "mx_quant",
    "nvfp4_dequant",
    "nvfp4_quant",
    "scaled_mm",
]
