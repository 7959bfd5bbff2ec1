"""Every kernel op in PyTorch, through its own quantized kernels where it has them. One mixin for each family."""

from collections.abc import Mapping

import torch

from conformance.backends.torch.fp8 import Fp8Ops


class Torch(Fp8Ops):
    name = "torch"

    def describe(self) -> Mapping[str, str]:
        return {"library": f"torch {torch.__version__}"}


class TorchCuda(Torch):
    name = "torch-cuda"
    device = "cuda"
