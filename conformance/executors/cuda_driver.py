"""The few calls of NVIDIA's driver that torch does not offer. They use the context that torch has made."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

import torch

_HAS_VIRTUAL_MEMORY, _PINNED, _ON_DEVICE, _READ_WRITE = 102, 1, 1, 3


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name}: {(text.value or b'').decode()}")


def _properties(device: int) -> object:
    """A `CUmemAllocationProp`."""
    return (c_int * 8)(_PINNED, 0, _ON_DEVICE, device)


@cache
def page_size(device: int) -> int:
    """The unit in which addresses are mapped; 0 on a device that has no virtual memory API of NVIDIA's."""
    supported, size = c_int(), c_size_t()
    if torch.version.cuda:
        _call("cuDeviceGetAttribute", byref(supported), _HAS_VIRTUAL_MEMORY, device)
    if supported:
        _call("cuMemGetAllocationGranularity", byref(size), _properties(device), 0)
    return size.value


def map_alone(device: int, size: int, margin: int) -> int:
    """The address of `size` bytes with `margin` unmapped ones on either side, in whole pages. It is never freed."""
    reserved, memory, no_flags = c_uint64(), c_uint64(), c_uint64()
    _call("cuMemAddressReserve", byref(reserved), c_size_t(size + 2 * margin), c_size_t(), c_uint64(), no_flags)
    start, length = c_uint64(reserved.value + margin), c_size_t(size)
    _call("cuMemCreate", byref(memory), length, _properties(device), no_flags)
    _call("cuMemMap", start, length, c_size_t(), memory, no_flags)
    _call("cuMemSetAccess", start, length, (c_int * 3)(_ON_DEVICE, device, _READ_WRITE), c_size_t(1))
    return start.value


@cache
def _function(ptx: str, name: str) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), ptx.encode())
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    return function


def run_block(ptx: str, name: str, threads: int) -> None:
    """One block of a kernel without arguments, to its end, whether or not it faults."""
    _call("cuLaunchKernel", _function(ptx, name), 1, 1, 1, threads, 1, 1, 0, None, None, None)
    _library().cuCtxSynchronize()
