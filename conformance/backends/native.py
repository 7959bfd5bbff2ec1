"""Our own compiled kernels, from `conformance_kernels`."""

import functools
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import conformance_kernels as kernels
import torch
from conformance_kernels import library
from conformance_kernels.gguf import QTYPES

from conformance.api import Backend, Numerics, Unavailable, implements

# The types whose CPU matvec multiplies integers.
_INT8_MATVEC = ("Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_XS")
_HALVES = ("float16", "bfloat16")
_FLOAT16 = Numerics(intermediates="float16")


def _method(kernel: Callable[..., Any], fixed: Mapping[str, Any] | None = None, **declared: Any) -> Any:
    """A method for the op that `kernel` is named after. Strided arguments are copied, since kernels refuse them."""

    @functools.wraps(kernel)
    def call(**arguments: Any) -> Any:
        dense = {name: value.contiguous() for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        return kernel(**{**arguments, **dense, **(fixed or {})})

    return staticmethod(implements(kernel.__name__, **declared)(call))


class _Kernels(Backend):
    """The ops whose arithmetic is float32 on every device."""

    fp8_quant = _method(kernels.fp8_quant)
    fp8_dequant = _method(kernels.fp8_dequant)
    fp8_to_fnuz = _method(kernels.fp8_to_fnuz)
    kv_cache_quant = _method(kernels.kv_cache_quant)
    int8_quant = _method(kernels.int8_quant)
    int4_quant = _method(kernels.int4_quant)
    int4_dequant = _method(kernels.int4_dequant)
    mx_quant = _method(kernels.mx_quant)
    mx_dequant = _method(kernels.mx_dequant)
    mx_qdq = _method(kernels.mx_qdq)
    nvfp4_quant = _method(kernels.nvfp4_quant)
    nvfp4_dequant = _method(kernels.nvfp4_dequant)
    gguf_dequant = _method(kernels.gguf_dequant)
    awq_dequant = _method(kernels.awq_dequant)
    moe_topk = _method(kernels.moe_topk)
    attention_merge = _method(kernels.attention_merge)

    def setup(self) -> None:
        try:
            library.load(self.device)
        except kernels.MissingLibrary as error:
            raise Unavailable(str(error)) from None

    def describe(self) -> Mapping[str, str]:
        try:
            return {"library": f"conformance_kernels {version('quant-conformance')}"}
        except PackageNotFoundError:
            return {"library": "conformance_kernels"}


class Native(_Kernels):
    name = "native"

    scaled_mm = _method(kernels.scaled_mm)
    fp8_weight_matmul = _method(kernels.fp8_weight_matmul)
    mx_matmul = _method(kernels.mx_matmul)
    gguf_matvec = _method(kernels.gguf_matvec, qtype=[qtype for qtype in QTYPES if qtype not in _INT8_MATVEC])
    gguf_matvec_int8 = _method(kernels.gguf_matvec, qtype=_INT8_MATVEC, numerics=Numerics(activation_block=32))
    gguf_matmul = _method(kernels.gguf_matmul)
    awq_matmul = _method(kernels.awq_matmul)
    awq_expert_matmul = _method(kernels.awq_expert_matmul)
    awq_moe = _method(kernels.awq_moe)
    mla_prefill = _method(kernels.mla_prefill)

    def describe(self) -> Mapping[str, str]:
        return {**super().describe(), "instructions": kernels.cpu_instructions()}


def _on_gpu(kernel: Callable[..., Any], fixed: Mapping[str, Any] | None = None, **declared: Any) -> Any:
    return _method(kernel, fixed, **{"requires": "sm>=80", **declared})


def _by_dtype(kernel: Callable[..., Any], **declared: Any) -> list[Any]:
    """A method for each 16-bit dtype, whose intermediates are in that dtype."""
    return [_on_gpu(kernel, dtype=[name], numerics=Numerics(intermediates=name), **declared) for name in _HALVES]


class NativeCuda(_Kernels):
    name = "native-cuda"
    device = "cuda"

    scaled_mm = _on_gpu(kernels.scaled_mm, {"native_fp8": False})
    scaled_mm_fp8 = _on_gpu(
        kernels.scaled_mm,
        {"native_fp8": True},
        format=["e4m3fn", "e5m2"],
        requires="sm>=89",
        numerics=Numerics(accumulator_bits=14, promote_every=128),
    )
    mx_matmul = _on_gpu(kernels.mx_matmul)
    gguf_matvec = _on_gpu(kernels.gguf_matvec, numerics=Numerics(activation_block=32))

    # Tensor cores take 16-bit operands. A float32 `x` is scaled by rows and goes as float16.
    fp8_weight_matmul = _on_gpu(kernels.fp8_weight_matmul, granularity=["tensor", "channel"], dtype=_HALVES)
    fp8_weight_matmul_float32 = _on_gpu(kernels.fp8_weight_matmul, dtype=["float32"], numerics=_FLOAT16)
    fp8_block_matmul_float16, fp8_block_matmul_bfloat16 = _by_dtype(kernels.fp8_weight_matmul, granularity=["block"])
    gguf_matmul_float32 = _on_gpu(kernels.gguf_matmul, dtype=["float32"], numerics=_FLOAT16)
    gguf_matmul_float16, gguf_matmul_bfloat16 = _by_dtype(kernels.gguf_matmul)
    awq_matmul_float16, awq_matmul_bfloat16 = _by_dtype(kernels.awq_matmul)
    awq_expert_matmul_float16, awq_expert_matmul_bfloat16 = _by_dtype(kernels.awq_expert_matmul)
    awq_moe_float16, awq_moe_bfloat16 = _by_dtype(kernels.awq_moe)

    mla_prefill_float16 = _on_gpu(
        kernels.mla_prefill, dtype=["float16", "float8_e4m3fnuz"], numerics=Numerics(probabilities="float16")
    )
    mla_prefill_bfloat16 = _on_gpu(kernels.mla_prefill, dtype=["bfloat16"], numerics=Numerics(probabilities="bfloat16"))
    # On Hopper, FP8 tensor cores form the logits.
    mla_prefill_fp8 = _on_gpu(
        kernels.mla_prefill,
        dtype=["float8_e4m3fn"],
        numerics=Numerics(probabilities="float16", accumulator_bits=14, promote_every=192),
    )
