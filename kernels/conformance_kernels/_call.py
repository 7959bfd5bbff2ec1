"""One call of a kernel: its arguments are checked here, because the kernels trust them."""

import ctypes
import math
import mmap
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from conformance_kernels.library import kernel

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

_Value = TypeVar("_Value")
# A dimension is a length, or the name of one that the tensor sets. Only these may be 0.
_MAY_BE_EMPTY = ("M", "N", "N/8", "S", "Sk", "tokens")
_CUDA_ALIGNMENT = 16
_HUGE_PAGE = 1 << 21
_LIBC = ctypes.CDLL(None)


def _names(values: Collection[Any]) -> str:
    return ", ".join(str(value).removeprefix("torch.") for value in values)


class Call:
    """The first tensor that is checked sets the device."""

    device: torch.device

    def __init__(self, op: str) -> None:
        self.op = op
        self._first = ""

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.op}: {message}")

    def tensor(self, name: str, tensor: Any, dtypes: Collection[torch.dtype], *shape: int | str) -> torch.Size:
        """Check an input, and return its shape."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.op}: {name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            choices = _names(dtypes) if len(dtypes) == 1 else f"one of {_names(dtypes)}"
            raise TypeError(f"{self.op}: {name} must be {choices}, not {_names([tensor.dtype])}")
        self._check_device(name, tensor.device)
        actual = tensor.shape
        if len(actual) != len(shape):
            raise self.error(f"{name} must have the shape [{_names(shape)}], not {list(actual)}")
        for wanted, length in zip(shape, actual, strict=True):
            if not isinstance(wanted, str) and wanted != length:
                raise self.error(f"{name} must have the shape [{_names(shape)}], not {list(actual)}")
            if length == 0 and wanted != 0 and wanted not in _MAY_BE_EMPTY:
                raise self.error(f"{name} has the shape {list(actual)}, but {wanted} must be at least 1")
        if tensor.layout is not torch.strided:
            raise self.error(f"{name} must be a dense tensor, not {_names([tensor.layout])}")
        if not tensor.is_contiguous():
            raise self.error(f"{name} must be contiguous, but has the strides {list(tensor.stride())}")
        return actual

    def optional(self, name: str, tensor: Any, dtypes: Collection[torch.dtype], *shape: int | str) -> None:
        if tensor is not None:
            self.tensor(name, tensor, dtypes, *shape)

    def _check_device(self, name: str, device: torch.device) -> None:
        if not self._first:
            if device.type not in ("cpu", "cuda"):
                raise self.error(f"{name} is on {device}, and there are kernels for cpu and cuda only")
            self._first, self.device = name, device
        elif device != self.device:
            raise self.error(f"{name} is on {device}, but {self._first} is on {self.device}")

    def choice(self, name: str, value: Any, choices: Mapping[str, _Value]) -> _Value:
        if not isinstance(value, str) or value not in choices:
            raise self.error(f"{name} must be one of {_names(choices)}, not {value!r}")
        return choices[value]

    def count(self, name: str, value: Any, least: int = 1) -> int:
        if not isinstance(value, numbers.Integral) or not least <= int(value) < 1 << 62:
            raise self.error(f"{name} must be a whole number of at least {least}, not {value!r}")
        return int(value)

    def number(self, name: str, value: Any) -> float:
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise self.error(f"{name} must be a finite number, not {value!r}")
        return float(value)

    def quotient(self, name: str, length: int, divisor: int) -> int:
        if length % divisor:
            raise self.error(f"{name} must be a multiple of {divisor}, not {length}")
        return length // divisor

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
            _ask_for_huge_pages(tensor)
        return tensor

    def result(self, shape: Sequence[int], out_dtype: Any) -> Tensor:
        """An output in the float type that the caller chose."""
        if out_dtype not in FLOATS:
            raise TypeError(f"{self.op}: out_dtype must be one of {', '.join(map(str, FLOATS))}, not {out_dtype!r}")
        return self.empty(shape, out_dtype)

    def run(self, *arguments: Any, filling: Tensor) -> None:
        """Call the kernel as csrc/common/ops.h declares it, unless the tensor that it is `filling` is empty."""
        if not filling.numel():
            return
        scratch: list[Tensor] = []

        def allocate(size: int) -> int:
            scratch.append(self.empty((max(size, 1),), torch.uint8))
            return scratch[-1].data_ptr()

        function = kernel(self.device.type, self.op)
        passed = [_passable(value) if isinstance(value, Tensor) else value for value in arguments]
        if self.device.type == "cpu" or self.device.index == torch.cuda.current_device():
            function(allocate, torch.get_num_threads(), *passed)
        else:
            with torch.cuda.device(self.device):
                function(allocate, 1, *passed)


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Faulting in a fresh output 4 KiB at a time can take several times as long as computing it."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _LIBC.madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), advice)


def _passable(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % _CUDA_ALIGNMENT else tensor
