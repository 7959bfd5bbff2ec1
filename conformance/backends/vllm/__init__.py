"""vLLM's CUDA kernels, called as vLLM 0.22's layers call them. Its Python package is never imported."""

from collections.abc import Mapping

from conformance.api import Unavailable
from conformance.backends.vllm import kernels
from conformance.backends.vllm.attention import AttentionKernels
from conformance.backends.vllm.awq import AwqKernels
from conformance.backends.vllm.gguf import GgufKernels
from conformance.backends.vllm.quantizers import QuantizerKernels
from conformance.backends.vllm.scaled_mm import ScaledMmKernels


class Vllm(QuantizerKernels, ScaledMmKernels, GgufKernels, AwqKernels, AttentionKernels):
    name = "vllm"
    device = "cuda"

    def setup(self) -> None:
        try:
            kernels.load()
        except ImportError as error:
            raise Unavailable(str(error)) from None

    def describe(self) -> Mapping[str, str]:
        return {"library": f"vllm {kernels.version()}", "kernel libraries": " ".join(kernels.load())}
