"""Every kernel op in PyTorch, through its own quantized kernels where it has them. One mixin for each family."""

from collections.abc import Mapping

import torch

from conformance.api import API_VERSION
from conformance.backends.torch.attention import AttentionOps, CudaAttentionKernels
from conformance.backends.torch.awq import AwqOps, CpuAwqKernels
from conformance.backends.torch.fp8 import Fp8Ops
from conformance.backends.torch.fused import FusedOps
from conformance.backends.torch.gguf import GgufOps
from conformance.backends.torch.integers import IntegerOps
from conformance.backends.torch.moe import MoeOps
from conformance.backends.torch.mx import MxOps
from conformance.backends.torch.paged import PagedOps
from conformance.backends.torch.quantized_kernels import CpuQuantizedKernels, CudaQuantizedKernels
from conformance.backends.torch.scale_layouts import LayoutOps
from conformance.backends.torch.scaled_mm import CpuScaledMmKernels, CudaScaledMmKernels, ScaledMmOps
from conformance.backends.torch.weights import WeightOps


class TorchOps(Fp8Ops, ScaledMmOps, IntegerOps, MxOps, GgufOps, AwqOps, AttentionOps):
    """The ops and arguments of `api` 1, on any torch device, with float32 arithmetic."""

    def describe(self) -> Mapping[str, str]:
        return {"library": f"torch {torch.__version__}"}


class AllTorchOps(PagedOps, LayoutOps, WeightOps, FusedOps, MoeOps, TorchOps):
    """Every op and argument. It gains those of each later release."""

    api = API_VERSION


class Torch(AllTorchOps, CpuScaledMmKernels, CpuAwqKernels, CpuQuantizedKernels):
    name = "torch"
    _int_mm_multiple = 1  # so that torch's kernel meets each shape as it is


class TorchCuda(AllTorchOps, CudaScaledMmKernels, CudaAttentionKernels, CudaQuantizedKernels):
    name = "torch-cuda"
    device = "cuda"
