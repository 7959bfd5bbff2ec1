"""Tensors that end or start at unmapped pages, so that a read outside them shows even if its value is discarded."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from conformance.executors import cuda_driver
from conformance.executors.devices import is_unresizable
from conformance.executors.guards import Arena
from conformance.formats import Array
from conformance.op import Call, Fence, Refuted, Reply

if TYPE_CHECKING:
    from conformance.executors.host import Host

_FENCE_BYTES, _LEAST_ROOM, _MOST_KEPT = 1 << 20, 1 << 16, 1 << 20
# Plots on a GPU are never freed, so larger buffers get none.
_MOST_ON_DEVICE = 1 << 25
_ALIGNMENT, _PROT_NONE = 256, 0
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p


class _Plot:
    """`room` bytes between two fences. A `hard` one is unmapped; another is mapped by the first access to it."""

    def __init__(self, room: int, hard: bool) -> None:
        pages = mmap.mmap(-1, room + 2 * _FENCE_BYTES, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        self.bytes: Array = np.frombuffer(pages, np.uint8)[_FENCE_BYTES:-_FENCE_BYTES]
        self._fences = (self.bytes.ctypes.data - _FENCE_BYTES, self.bytes.ctypes.data + room)
        for fence in self._fences if hard else ():
            _libc.mprotect(fence, _FENCE_BYTES, _PROT_NONE)

    def is_touched(self) -> bool:
        resident = ctypes.create_string_buffer(_FENCE_BYTES // mmap.PAGESIZE)
        return any(not _libc.mincore(fence, _FENCE_BYTES, resident) and any(resident.raw) for fence in self._fences)


class _DeviceBytes:
    """What torch makes a tensor of, and keeps alive as long as that lives."""

    def __init__(self, address: int, length: int) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (length,), "typestr": "|u1", "version": 2}


# Mapping costs more than a small call does, so a plot is used again once no tensor lies in it.
_idle: defaultdict[tuple[int, bool], list[_Plot]] = defaultdict(list)
_idle_on_device: defaultdict[tuple[int, int], list[int]] = defaultdict(list)


class FencedArena(Arena):
    """Each tensor, and each buffer that the call allocates if `buffers`, lies against a fence on one side."""

    # That is left to the other calls, whose tensors are aligned as the method may expect.
    watches_writes = False

    def __init__(
        self, fence: Fence, device: torch.device, in_place: Sequence[str], padding: Mapping[str, int], buffers: bool
    ) -> None:
        super().__init__("nan", device, in_place, padding)
        self.fence, self.buffers = fence, buffers
        self._watched: list[tuple[str, _Plot, Array]] = []

    def _memory(
        self, name: str, size: int, offset: int, band: int, itemsize: int, device: torch.device
    ) -> tuple[torch.Tensor, int]:
        fence = self.fence
        if not (name or (self.buffers and (device.type == "cpu" or size <= _MOST_ON_DEVICE))):
            return super()._memory(name, size, offset, band, itemsize, device)
        name, step = name or Fence.BUFFER, max(itemsize, fence.alignment)
        length = -(-(size + offset + band) // _ALIGNMENT) * _ALIGNMENT
        start = (length - size) // step * step if fence.side == "end" else 0
        hard = not fence.soft and fence.only in (None, name)
        if device.type != "cpu":
            return self._on_device(length, hard, device), start
        return self._on_host(name, length, hard), start

    def _on_device(self, length: int, hard: bool, device: torch.device) -> torch.Tensor:
        index = torch.cuda.current_device() if device.index is None else device.index
        if not (hard and (page := cuda_driver.page_size(index))):
            return torch.empty(length + 2 * _FENCE_BYTES, dtype=torch.uint8, device=device)[_FENCE_BYTES:-_FENCE_BYTES]
        room = max(1 << (length - 1).bit_length(), page)
        idle = _idle_on_device[index, room]
        plot = idle.pop() if idle else cuda_driver.map_alone(index, room, 8 * page)
        view = _DeviceBytes(plot + (room - length if self.fence.side == "end" else 0), length)
        weakref.finalize(view, idle.append, plot)
        return torch.as_tensor(view, device=device)

    def _on_host(self, name: str, length: int, hard: bool) -> torch.Tensor:
        fence = self.fence
        key = max(1 << (length - 1).bit_length(), _LEAST_ROOM), hard
        plot = _idle[key].pop() if _idle[key] else _Plot(*key)
        view = plot.bytes[-length:] if fence.side == "end" else plot.bytes[:length]
        if key[0] <= _MOST_KEPT:
            weakref.finalize(view, lambda: None if not hard and plot.is_touched() else _idle[key].append(plot))
        if fence.soft and not plot.is_touched():  # some sandboxes call every page resident
            self._watched.append((name, plot, view))
        return torch.from_numpy(view)

    def faults(self) -> Iterator[str]:
        return (self.fence.fault(name) for name, plot, _ in self._watched if plot.is_touched())


def fenced(host: Host, key: int, call: Call, fence: Fence, *, buffers: bool = True) -> Reply:
    """A call whose outputs are dropped."""
    arena = FencedArena(fence, host.device, host.in_place(key), host.padding(key), buffers)
    arguments = host.placed(replace(call, driver=None), arena)
    try:
        host.within(arena, key, arguments)
    except Refuted as refuted:
        if buffers and is_unresizable(refuted.detail):
            return fenced(host, key, call, fence, buffers=False)
        raise
    return Reply(faults=tuple(arena.faults()))
