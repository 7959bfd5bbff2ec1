"""One reader for each kind of tensor file. Nothing here unpickles."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conformance.errors import InputError
from conformance.formats import Array, numpy_dtype


@dataclass(frozen=True)
class Stored:
    """A tensor from a user's file. A quantized GGUF tensor has a `qtype`, and its bytes as `array`."""

    name: str
    array: Array
    qtype: str | None = None


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies and what it holds. Its data is read only when it is asked for.

    Attributes:
        qtype: The type of a quantized GGUF tensor, whose `dtype` and `shape` are those of its bytes.
        block: How many weights one of its blocks holds, in how many bytes.
        readable: False for a type that is not read. `dtype` is then the file's own name for it.
    """

    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    qtype: str | None = None
    block: tuple[int, int] = (1, 1)
    readable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def elements(self) -> int:
        return self.size // self.block[1] * self.block[0]

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize

    @property
    def where(self) -> str:
        return f"{self.file}: {self.name}"

    def read(self) -> Array:
        """A copy of just its bytes. A map would hold a descriptor open, and crash if the file were cut meanwhile."""
        raw = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset)
        if len(raw) < self.nbytes:
            raise InputError(f"{self.where} is truncated: the file has been cut since it was opened")
        return raw.view(numpy_dtype(self.dtype)).reshape(self.shape)
