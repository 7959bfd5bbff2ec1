"""Finding and loading the compiled libraries."""

import functools
import importlib.resources
import os
from pathlib import Path

import torch  # noqa: F401  (first, so that the libraries share its OpenMP threads)
import tvm_ffi

_INSTRUCTION_SETS = ("portable", "avx2", "avx512")


class MissingLibrary(RuntimeError):
    """The kernels for a device were not built."""


def _load(name: str, remedy: str) -> tvm_ffi.Module:
    """The library from the folder in CONFORMANCE_KERNELS_DIR if it is there, and otherwise the installed one."""
    folder = os.environ.get("CONFORMANCE_KERNELS_DIR")
    if folder and not Path(folder).is_dir():
        raise MissingLibrary(f"CONFORMANCE_KERNELS_DIR is {folder!r}, which is not a folder")
    if folder and (given := Path(folder, f"{name}.so")).is_file():
        return tvm_ffi.load_module(str(given.resolve()))
    installed = importlib.resources.files("conformance_kernels") / "lib" / f"{name}.so"
    if not installed.is_file():
        raise MissingLibrary(f"{name}.so was not built; {remedy}")
    return tvm_ffi.load_module(str(installed))


@functools.cache
def _cpu_library(name: str) -> tvm_ffi.Module:
    return _load(name, "install a C++20 compiler such as g++, then quant-conformance again with CONFORMANCE_CPU=ON")


@functools.cache
def cpu_instructions() -> str:
    """The instruction set in use: `avx512`, `avx2` or `portable`. CONFORMANCE_CPU_ISA names the most to use."""
    limit = os.environ.get("CONFORMANCE_CPU_ISA") or _INSTRUCTION_SETS[-1]
    if limit not in _INSTRUCTION_SETS:
        raise ValueError(f"CONFORMANCE_CPU_ISA must be one of {', '.join(_INSTRUCTION_SETS)}, not {limit!r}")
    return _INSTRUCTION_SETS[min(_cpu_library("kernels_cpu").instruction_level(), _INSTRUCTION_SETS.index(limit))]


@functools.cache
def load(device_type: str) -> tvm_ffi.Module:
    """The kernels for `cpu` or `cuda`. Raises `MissingLibrary` if they were not built."""
    if device_type == "cuda":
        return _load("kernels_cuda", "install quant-conformance again with nvcc on PATH and CONFORMANCE_CUDA=ON")
    if cpu_instructions() == "portable":
        return _cpu_library("kernels_cpu")
    library = _cpu_library("kernels_cpu_avx2")
    library.use_avx512(cpu_instructions() == "avx512")
    return library


@functools.cache
def kernel(device_type: str, op: str) -> tvm_ffi.Function:
    return load(device_type).get_function(op)
