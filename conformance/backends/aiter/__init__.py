"""AITER's attention kernels for gfx942 and gfx950. Written from their source; never run on hardware."""

from collections.abc import Mapping
from importlib import metadata

from conformance.backends.aiter.paged import PagedKernels
from conformance.backends.aiter.prefill import PrefillKernels
from conformance.backends.libraries import require


class Aiter(PrefillKernels, PagedKernels):
    name = "aiter"
    device = "cuda"

    def setup(self) -> None:
        self.aiter = require("aiter", "install AITER for ROCm")

    def describe(self) -> Mapping[str, str]:
        names = (name for module in ("aiter", "vllm") for name in metadata.packages_distributions().get(module, ()))
        return {"library": ", ".join(f"{name} {metadata.version(name)}" for name in names) or "aiter"}
