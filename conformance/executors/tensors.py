"""Between the harness's arrays and torch tensors, bit for bit."""

from functools import cache
from typing import Any

import numpy as np
import torch

from conformance.formats import Array, numpy_dtype

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cache
def torch_dtype(dtype: Any) -> torch.dtype:
    """torch's dtype for a name, a numpy dtype or a torch dtype."""
    if isinstance(dtype, torch.dtype):
        return dtype
    found: torch.dtype = getattr(torch, (numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)).name)
    return found


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device can copy and compare."""
    return tensor.view(_SAME_SIZE[tensor.element_size()])


def to_torch(array: Array) -> torch.Tensor:
    writable = array if array.flags.writeable else array.copy()
    integers = torch.from_numpy(writable.view("uint8" if array.itemsize == 1 else f"int{8 * array.itemsize}"))
    return integers.view(torch_dtype(array.dtype))


def to_numpy(tensor: torch.Tensor) -> Array:
    """A host array; it shares memory with a tensor that is on the host."""
    plain = tensor.detach().resolve_neg() if tensor.requires_grad or tensor.is_neg() else tensor
    return as_integers(plain).cpu().numpy().view(array_dtype(tensor.dtype))


@cache
def array_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return numpy_dtype(str(dtype).removeprefix("torch."))
