"""Every kernel op in PyTorch, through its own quantized kernels where it has them. One mixin for each family."""

from collections.abc import Mapping

import torch

from conformance.backends.torch.attention import AttentionOps, CudaAttentionKernels
from conformance.backends.torch.awq import AwqOps, CpuAwqKernels
from conformance.backends.torch.fp8 import Fp8Ops
from conformance.backends.torch.gguf import GgufOps
from conformance.backends.torch.integers import IntegerOps
from conformance.backends.torch.mx import MxOps
from conformance.backends.torch.scaled_mm import CpuScaledMmKernels, CudaScaledMmKernels, ScaledMmOps


class TorchOps(Fp8Ops, ScaledMmOps, IntegerOps, MxOps, GgufOps, AwqOps, AttentionOps):
    """What runs on any torch device, with float32 arithmetic."""

    def describe(self) -> Mapping[str, str]:
        return {"library": f"torch {torch.__version__}"}


class Torch(TorchOps, CpuScaledMmKernels, CpuAwqKernels):
    name = "torch"


class TorchCuda(TorchOps, CudaScaledMmKernels, CudaAttentionKernels):
    name = "torch-cuda"
    device = "cuda"
