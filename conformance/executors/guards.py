"""Check 5: tensors between poisoned guard bands, for a call's inputs and for what the backend allocates."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from conformance.executors.custom_ops import InnerAllocations, is_custom_op
from conformance.executors.tensors import as_integers, to_torch, torch_dtype
from conformance.formats import Array
from conformance.op import POISONS, TooLarge

# A band is a few rows long, so that a tile which overhangs its tensor lands inside it.
_LEAST_BAND, _MOST_BAND, _ALIGNMENT = 1 << 12, 1 << 20, 512
# Guarded allocations are held until the call ends; past these limits the rest go unguarded.
_MOST_HELD_BYTES, _MOST_HELD = 1 << 28, 256
_UNINITIALIZED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_FILLED = {torch.zeros, torch.zeros_like, torch.Tensor.new_zeros, torch.full, torch.full_like, torch.Tensor.new_full}
_FACTORIES = _UNINITIALIZED | _FILLED
# The types of torch's own functions, methods and attributes.
_NO_OPS = {type(torch.add), type(torch.Tensor.add), type(torch.Tensor.shape.__get__)}  # type: ignore[attr-defined]
_FAR = 1 << 32
_M_PERTURB, _MAP_NORESERVE = -6, 0x4000
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


@dataclass
class _Guarded:
    raw: torch.Tensor
    start: int
    stop: int
    byte: int
    view: torch.Tensor
    shape: tuple[int, ...]
    name: str = ""
    before: torch.Tensor | None = None
    written: torch.Tensor | None = None


class Arena(TorchFunctionMode):
    """The memory of one call. While it is entered, torch's factory functions allocate from it, in custom ops too.

    Attributes:
        in_place: The inputs that the call may write.
        padding: For an input, the bytes of zeros that follow it.
        overran: `faults` has found a write outside a tensor.
    """

    watches_writes = True

    def __init__(
        self, poison: str, device: torch.device, in_place: Sequence[str] = (), padding: Mapping[str, int] = {}
    ) -> None:
        super().__init__()
        self.poison, self.device, self.in_place, self.padding, self.overran = poison, device, in_place, padding, False
        self._inputs: list[_Guarded] = []
        self._buffers: list[_Guarded] = []
        self._held, self._is_on_host = 0, device.type == "cpu"

    def place(self, name: str, array: Array | torch.Tensor, layout: str | None = None) -> torch.Tensor:
        """An input on the device, laid out as asked, with poison around it and in its gaps."""
        shape, dtype = tuple(array.shape), torch_dtype(array.dtype)
        if layout == "far" and len(shape) > 1 and all(shape) and name not in self.in_place:
            tensor, guarded = self._far_apart(shape, dtype, self.padding.get(name, 0))
        else:
            tensor, guarded = self._allocate(shape, *_layout(shape, dtype.itemsize, layout), dtype, self.device, name)
        if isinstance(array, np.ndarray) and array.size and layout is None and self._is_on_host:
            ctypes.memmove(tensor.data_ptr(), (dense := np.ascontiguousarray(array)).ctypes.data, dense.nbytes)
        else:
            as_integers(tensor).copy_(as_integers(to_torch(array) if isinstance(array, np.ndarray) else array))
        if self.watches_writes:
            guarded.name, guarded.before = name, guarded.raw.clone()
            guarded.written = as_integers(tensor) if name in self.in_place else None
            self._inputs.append(guarded)
        return tensor

    def remember(self) -> None:
        """Take what the inputs now hold for what they must keep."""
        for guarded in self._inputs:
            guarded.before = guarded.raw.clone()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, like: torch.Tensor | None = None) -> torch.Tensor:
        """A poisoned buffer, with the strides and the device of `like` if that is given."""
        strides = _layout(tuple(shape), dtype.itemsize, None)[0] if like is None else like.stride()
        tensor, guarded = self._allocate(shape, strides, 0, dtype, self.device if like is None else like.device)
        self._buffers.append(guarded)
        self._held += len(guarded.raw)
        return tensor

    def _allocate(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        dtype: torch.dtype,
        device: torch.device,
        name: str = "",
    ) -> tuple[torch.Tensor, _Guarded]:
        size = dtype.itemsize
        span = (
            sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) + 1 if all(shape) else 0
        )
        band = -(-min(max(16 * size * max(strides, default=1), _LEAST_BAND), _MOST_BAND) // _ALIGNMENT) * _ALIGNMENT
        byte, padding = self._byte(dtype), self.padding.get(name, 0)
        with torch._C.DisableTorchFunction():
            raw, start = self._memory(name, span * size + padding, offset * size, band, size, device)
            stop = start + span * size
            if device.type == "cpu":  # torch takes longer to start than to fill a small one
                ctypes.memset(raw.data_ptr(), byte, raw.numel())
            else:
                raw.fill_(byte)
            if padding:
                raw[stop : stop + padding] = 0
            tensor = raw.view(dtype).as_strided(tuple(shape), tuple(strides), start // size)
        return tensor, _Guarded(raw, start, stop, byte, tensor, tuple(shape))

    def _memory(
        self, name: str, size: int, offset: int, band: int, itemsize: int, device: torch.device
    ) -> tuple[torch.Tensor, int]:
        """Bytes that hold `size` of an input, or of a buffer if it has no `name`; and where those start."""
        return torch.empty(-(-(2 * band + offset + size) // 8) * 8, dtype=torch.uint8, device=device), band + offset

    def _far_apart(self, shape: Sequence[int], dtype: torch.dtype, padding: int) -> tuple[torch.Tensor, _Guarded]:
        """Rows whose offsets reach 2^31 and 2^32. Only they and their bands are touched, and stand for its memory."""
        size, strides = dtype.itemsize, list(_layout(tuple(shape), dtype.itemsize, None)[0])
        stop = _LEAST_BAND + strides[0] * size
        width = -(-(stop + padding + _LEAST_BAND) // _ALIGNMENT) * _ALIGNMENT
        stride = -(-_FAR // max(shape[0] - 1, 2) // _ALIGNMENT) * _ALIGNMENT
        # cuBLAS refuses a stride that does not fit 32 bits, so on a device only the offsets pass that.
        strides[0] = max(stride if self.device.type == "cpu" else min(stride, _FAR // 2 - _ALIGNMENT), width)
        raw = _untouched((shape[0] - 1) * strides[0] * size + width, self.device)
        rows = raw.as_strided((shape[0], width), (strides[0] * size, 1)).fill_(self._byte(dtype))
        rows[:, stop : stop + padding] = 0
        tensor = raw.view(dtype).as_strided(tuple(shape), tuple(strides), _LEAST_BAND // size)
        return tensor, _Guarded(rows, _LEAST_BAND, stop, self._byte(dtype), tensor, tuple(shape))

    def _byte(self, dtype: torch.dtype) -> int:
        return 0x80 if self.poison == "nan" and "fnuz" in str(dtype) else POISONS[self.poison]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            return self._in_place_of(func(*args, **kwargs), kwargs, func in _FILLED)
        if type(func) not in _NO_OPS and is_custom_op(func) and not torch.compiler.is_compiling():
            return InnerAllocations(self._in_place_of).call(func, args, kwargs)
        return func(*args, **kwargs)

    def _in_place_of(self, new: torch.Tensor, kwargs: dict[str, Any], is_filled: bool) -> torch.Tensor:
        if not self._can_guard(new, kwargs):
            return new
        guarded = self.empty(new.shape, new.dtype, like=new)
        if is_filled:
            as_integers(guarded).copy_(as_integers(new))
        return guarded

    def _can_guard(self, tensor: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        return (
            not torch.compiler.is_compiling()
            and type(tensor) is torch.Tensor
            and tensor.layout is torch.strided
            and tensor.device.type in ("cpu", self.device.type)
            and 0 < tensor.untyped_storage().nbytes() < _FAR // 2
            and tensor.element_size() <= 8
            and not (tensor.requires_grad or tensor.dtype is torch.bool or tensor.is_quantized)
            and not (kwargs.get("out") is not None or kwargs.get("pin_memory"))
            and self._held < _MOST_HELD_BYTES
            and len(self._buffers) < _MOST_HELD
        )

    def faults(self) -> Iterator[str]:
        """What the call did to memory that was not its own."""
        for guarded in self._inputs:
            assert guarded.before is not None
            if (new := guarded.written) is not None:  # its elements may change, but not the gaps between them
                guarded.before.view(new.dtype).as_strided(new.shape, new.stride(), new.storage_offset()).copy_(new)
            if not _same(guarded.raw, guarded.before):
                inside = (..., slice(guarded.start, guarded.stop))
                changed = new is None and not torch.equal(guarded.raw[inside], guarded.before[inside])
                self.overran |= not changed
                yield f"changed its input {guarded.name}" if changed else f"wrote outside its input {guarded.name}"
        for guarded in self._buffers:
            if guarded.view.numel() > math.prod(guarded.shape):
                continue  # it was resized, which takes up the band by right
            if guarded.raw.is_cpu and _bands_hold(guarded):
                continue
            for side, band in (("before", guarded.raw[: guarded.start]), ("past", guarded.raw[guarded.stop :])):
                least, most = band.aminmax()
                if not least == most == guarded.byte:
                    self.overran = True
                    yield f"wrote {side} its buffer"
                    yield f"{int((band != guarded.byte).sum())} bytes {side} a buffer of shape {list(guarded.shape)}"


def _untouched(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that, on the host, take up no memory until they are written."""
    try:
        if device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=device)
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype=torch.uint8)
    except (OSError, torch.OutOfMemoryError):
        raise TooLarge(f"rows that lie far apart need {size >> 30} GiB of addresses, which cannot be had") from None


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_cpu and first.is_contiguous():
        return not _memcmp(first.data_ptr(), second.data_ptr(), first.numel())
    return torch.equal(first.view(torch.int64), second.view(torch.int64))


def _bands_hold(guarded: _Guarded) -> bool:
    raw, byte = guarded.raw.numpy(), bytes([guarded.byte])
    return all(band.tobytes() == byte * len(band) for band in (raw[: guarded.start], raw[guarded.stop :]))


@lru_cache(256)
def _layout(shape: tuple[int, ...], itemsize: int, layout: str | None) -> tuple[tuple[int, ...], int]:
    """The strides and the offset, in elements. Bytes move by four, so that they can still be read as words."""
    lengths, step = [max(length, 1) for length in shape], 1
    order = list(range(len(shape)))[::-1]
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    elif layout == "stepped":
        step = 2
    strides = [0] * len(shape)
    for axis in order:
        strides[axis] = step = step * (2 if layout == "apart" and not axis else 1)
        step *= lengths[axis]
        if layout == "sliced":
            step += 64 // itemsize if axis == order[0] else step // lengths[axis]
    return tuple(strides), {"unaligned": 4 if itemsize == 1 else 1, "sliced": 32 // itemsize}.get(layout or "", 0)


@contextlib.contextmanager
def poisoned_malloc(poison: str) -> Iterator[None]:
    """Have glibc fill fresh host memory, which reaches what numpy and C code allocate."""
    _mallopt(_M_PERTURB, 0x100 | (POISONS[poison] ^ 0xFF))
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
