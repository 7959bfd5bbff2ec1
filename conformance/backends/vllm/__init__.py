"""vLLM's GPU kernels, called as its layers call them. Its Python package is never imported."""

from collections.abc import Mapping

from conformance.api import Unavailable
from conformance.backends.vllm import kernels
from conformance.backends.vllm.attention import AttentionKernels
from conformance.backends.vllm.awq import AwqKernels
from conformance.backends.vllm.caches import CacheKernels
from conformance.backends.vllm.cutlass_moe import CutlassMoeKernels
from conformance.backends.vllm.deep_gemm import DeepGemmKernels
from conformance.backends.vllm.fused import FusedKernels
from conformance.backends.vllm.gguf import GgufKernels
from conformance.backends.vllm.mla_decode import MlaDecodeKernels
from conformance.backends.vllm.paged_attention import PagedAttentionKernels
from conformance.backends.vllm.quantizers import QuantizerKernels
from conformance.backends.vllm.routers import RouterKernels
from conformance.backends.vllm.scaled_mm import ScaledMmKernels
from conformance.backends.vllm.triton_moe import TritonMoeKernels
from conformance.backends.vllm.weights import WeightKernels


class Vllm(
    QuantizerKernels,
    FusedKernels,
    ScaledMmKernels,
    DeepGemmKernels,
    WeightKernels,
    GgufKernels,
    AwqKernels,
    RouterKernels,
    CutlassMoeKernels,
    TritonMoeKernels,
    CacheKernels,
    AttentionKernels,
    PagedAttentionKernels,
    MlaDecodeKernels,
):
    name = "vllm"
    device = "cuda"
    api = 2

    def setup(self) -> None:
        try:
            kernels.check()
        except ImportError as error:
            raise Unavailable(str(error)) from None

    def describe(self) -> Mapping[str, str]:
        return {"library": f"vllm {kernels.version()}", "kernel libraries": " ".join(kernels.load())}
