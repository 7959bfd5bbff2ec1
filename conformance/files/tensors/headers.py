"""What a safetensors, GGUF or npz file says it holds, checked against its size before any tensor is read.

Each reader raises `ValueError`, or its library's own error, for a file that is truncated or inconsistent.
"""

import json
import math
import mmap
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path

import safetensors
from numpy.lib import format as npy

_SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "uint8",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}  # fmt: skip
# The sizes of GGUF's metadata values by their type; 8 is a string and 9 an array.
_GGUF_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_GGUF_UINT32, _GGUF_STRING, _GGUF_ARRAY = 4, 8, 9
_GGUF_MOST_AXES, _GGUF_MOST_DEPTH = 4, 8


@dataclass(frozen=True)
class Header:
    """One tensor. Blocks of a `qtype` have the `shape` of their bytes. `dtype` is None for one that is not read."""

    shape: tuple[int, ...]
    dtype: str | None
    elements: int
    offset: int = 0
    qtype: str | None = None


def safetensors_headers(path: Path) -> dict[str, Header]:
    """The library checks the file. It cannot give FP8 as numpy arrays, so the offsets are read here."""
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return {
        name: Header(
            tuple(entry["shape"]),
            _SAFETENSORS_DTYPES.get(entry["dtype"]),
            math.prod(entry["shape"]),
            8 + length + entry["data_offsets"][0],
        )
        for name, entry in sorted(entries.items())
    }


def npz_headers(path: Path) -> dict[str, Header]:
    headers = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                    shape, _, dtype = read(file)
                    size = file.tell() + math.prod(shape) * dtype.itemsize
                name, is_numbers = member.filename.removesuffix(".npy"), dtype.kind in "fiub"
                if is_numbers and (size != member.file_size or min(shape, default=0) < 0):
                    raise ValueError(f"{name} has {member.file_size} bytes, which is not its shape {list(shape)}")
                headers[name] = Header(shape, dtype.name if is_numbers else None, math.prod(shape))
    return headers


def gguf_headers(path: Path) -> dict[str, Header]:
    """gguf's own reader takes seconds over a vocabulary, and does not end on some truncated files."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        cursor = _Cursor(content)
        if cursor.take(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if (version := cursor.number("<I")) not in (2, 3):
            raise ValueError(f"its version is {version}; little-endian files of versions 2 and 3 are read")
        tensors, pairs, alignment = cursor.count(24), cursor.count(13), 32
        for _ in range(pairs):
            key, kind = cursor.text(), cursor.number("<I")
            if key == "general.alignment" and kind == _GGUF_UINT32:
                alignment = cursor.number("<I")
            else:
                cursor.skip_values(kind, 1, 0)
        if alignment.bit_count() != 1:
            raise ValueError(f"its alignment {alignment} is no power of two")
        described = [(cursor.text(), cursor.shape(), cursor.number("<I"), cursor.number("<Q")) for _ in range(tensors)]
        start = -(-cursor.position // alignment) * alignment
        headers = {
            name: _gguf_header(name, shape, kind, start + offset, len(content))
            for name, shape, kind, offset in described
        }
    if len(headers) < tensors:
        raise ValueError("two tensors have the same name")
    return headers


def _gguf_header(name: str, shape: tuple[int, ...], kind: int, offset: int, file_size: int) -> Header:
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    elements = math.prod(shape)
    if kind not in GGML_QUANT_SIZES:
        return Header(shape, None, elements)
    qtype = GGMLQuantizationType(kind)
    weights, size = GGML_QUANT_SIZES[qtype]
    if shape[-1] % weights:
        raise ValueError(f"the rows of {name} are no whole number of {qtype.name} blocks")
    if offset + elements // weights * size > file_size:
        raise ValueError(f"{name} ends past the end of the file")
    if weights == 1:
        return Header(shape, _SAFETENSORS_DTYPES[qtype.name], elements, offset)
    return Header((*shape[:-1], shape[-1] // weights * size), "uint8", elements, offset, qtype.name)


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self.content, self.position = content, 0

    def skip(self, size: int) -> None:
        self.position += size
        if self.position > len(self.content):
            raise ValueError("its header ends past the end of the file")

    def take(self, size: int) -> bytes:
        self.skip(size)
        return self.content[self.position - size : self.position]

    def number(self, code: str) -> int:
        return int(struct.unpack(code, self.take(struct.calcsize(code)))[0])

    def count(self, least_bytes_each: int) -> int:
        count = self.number("<Q")
        if count * least_bytes_each > len(self.content) - self.position:
            raise ValueError(f"its header counts {count} items, more than the file can hold")
        return count

    def text(self) -> str:
        if (length := self.count(1)) > 0xFFFF:
            raise ValueError(f"a name is {length} bytes long")
        return self.take(length).decode()

    def shape(self) -> tuple[int, ...]:
        if (axes := self.number("<I")) > _GGUF_MOST_AXES:
            raise ValueError(f"a tensor has {axes} axes")
        return tuple([self.number("<Q") for _ in range(axes)][::-1]) or (1,)

    def skip_values(self, kind: int, count: int, depth: int) -> None:
        if kind in _GGUF_SIZES:
            self.skip(count * _GGUF_SIZES[kind])
        elif kind == _GGUF_STRING:
            for _ in range(count):
                self.skip(self.number("<Q"))
        elif kind == _GGUF_ARRAY and depth < _GGUF_MOST_DEPTH:
            for _ in range(count):
                self.skip_values(self.number("<I"), self.count(1), depth + 1)
        else:
            raise ValueError(f"its metadata has a value of the unknown type {kind}, or arrays nested too deep")
