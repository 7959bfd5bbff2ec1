"""How the workers of one machine share the memory of the host and of a GPU."""

import contextlib
import functools
import os
import resource
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from filelock import BaseFileLock, FileLock

from conformance.executors.devices import is_out_of_memory
from conformance.gating.hardware import usable_memory
from conformance.op import OutOfMemory, Reply, TooLarge


@functools.cache
def room_for_one(device: torch.device) -> int:
    """The bytes that a worker may hold beside others: in a call's tensors, and in torch's cache between calls."""
    total = usable_memory() if device.type == "cpu" else torch.get_device_module(device).mem_get_info(device)[1]
    return int(total) // 128


def beside_others(device: torch.device, step: Callable[[], Reply]) -> Reply:
    """A GPU that runs out may have been filled by another worker's large call, so the step is tried again after it."""
    if device.type != "cuda":
        return step()
    module = torch.get_device_module(device)
    if (reply := _unless_out_of_memory(step)) is None:
        with alone(device):
            return step()
    if module.memory_reserved(device) > room_for_one(device):
        module.empty_cache()
    return reply


def within_memory(step: Callable[[], Reply]) -> Reply:
    """For a call at full size, where memory that runs out is no fault of the backend."""
    if (reply := _unless_out_of_memory(step)) is None:
        raise TooLarge("needs more memory than the backend can have")
    return reply


def _unless_out_of_memory(step: Callable[[], Reply]) -> Reply | None:
    """The error is dropped, since its frames hold the step's tensors."""
    try:
        return step()
    except (OutOfMemory, MemoryError, RuntimeError) as error:
        if not (isinstance(error, OutOfMemory) or is_out_of_memory(error)):
            raise
    return None


@functools.cache
def _lock(process: int) -> BaseFileLock:
    """One for each process, which can then take it again while it holds it."""
    return FileLock(Path(tempfile.gettempdir()) / f"conformance-{os.getuid()}-huge.lock")


@contextlib.contextmanager
def alone(device: torch.device) -> Iterator[int]:
    """The bytes that are free, for one worker at a time. On the host, asking for more raises and kills nothing."""
    with _lock(os.getpid()):
        if device.type != "cpu":
            module = torch.get_device_module(device)
            module.empty_cache()
            try:
                yield module.mem_get_info(device)[0]
            finally:
                module.empty_cache()
            return
        free = int(0.8 * min(psutil.virtual_memory().available, usable_memory()))
        before = resource.getrlimit(resource.RLIMIT_DATA)
        if before[0] == resource.RLIM_INFINITY:
            held = getattr(psutil.Process().memory_info(), "data", 0)
            resource.setrlimit(resource.RLIMIT_DATA, (held + free, before[1]))
        try:
            yield free
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
