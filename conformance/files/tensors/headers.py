"""What a safetensors, GGUF or npz file says it holds, checked against its size before any tensor is read.

Each reader raises `ValueError`, or its library's own error, for a file that is truncated or inconsistent.
"""

import json
import math
import mmap
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from numpy.lib import format as npy

from conformance.files.tensors import Tensor

# GGUF has the same names for its plain types.
SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "uint8",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_MOST_HEADER_BYTES = 100_000_000
# The layouts of GGUF's metadata numbers, by their type.
_GGUF_NUMBERS = {0: "B", 1: "b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "?", 10: "<Q", 11: "<q", 12: "<d"}
_GGUF_STRING, _GGUF_ARRAY = 8, 9
_GGUF_MOST_AXES, _GGUF_MOST_DEPTH = 4, 8


def require_readable(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    for tensor in tensors.values():
        if not tensor.readable:
            raise ValueError(f"{tensor.name} has the unknown dtype {tensor.dtype!r}")
    return list(tensors.values())


def _require_within(tensors: Mapping[str, Tensor], file_size: int) -> None:
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.readable and (end := tensor.offset + tensor.nbytes) > file_size:
            raise ValueError(f"{tensor.name} is truncated: it ends at byte {end}, and the file at {file_size}")


def safetensors_headers(path: Path) -> dict[str, Tensor]:
    """The library neither gives FP8 as numpy arrays nor names a tensor that is cut off, so the header is read here."""
    with path.open("rb") as file:
        start, size = file.read(8), path.stat().st_size
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise ValueError("this is a Git LFS pointer, not the weights; run `git lfs pull`")
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise ValueError(f"truncated inside its header, or no safetensors file ({size} bytes)")
        try:
            entries = json.loads(file.read(length)).items()
        except (ValueError, AttributeError, RecursionError):
            raise ValueError("its header is damaged, or it is no safetensors file") from None
    tensors = {name: _entry(path, name, entry, 8 + length) for name, entry in entries if name != "__metadata__"}
    _require_within(tensors, size)
    try:
        with safetensors.safe_open(path, "numpy"):  # it finds tensors that overlap, and bytes that belong to none
            return dict(sorted(tensors.items()))
    except safetensors.SafetensorError:
        require_readable(tensors)
        raise


def _entry(path: Path, name: str, entry: Any, base: int) -> Tensor:
    try:
        dtype, shape, (start, stop) = entry["dtype"], tuple(map(int, entry["shape"])), map(int, entry["data_offsets"])
        known = SAFETENSORS_DTYPES.get(dtype)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} has a damaged header entry") from None
    tensor = Tensor(name, path, base + start, known or str(dtype), shape, readable=bool(known))
    if min(start, *shape, 0) < 0 or (tensor.readable and tensor.nbytes != stop - start):
        raise ValueError(f"{name} has {stop - start} bytes, which is no {dtype} tensor of {list(shape)}")
    return tensor


def npz_headers(path: Path) -> dict[str, Tensor]:
    """Its members may be compressed, so they have no offsets, and numpy reads them."""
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
                headers[name] = Tensor(name, path, 0, dtype.name, shape, readable=is_numbers)
    return headers


def gguf_headers(path: Path) -> dict[str, Tensor]:
    return gguf_header(path)[1]


def gguf_header(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its metadata but for arrays, and its tensors.

    gguf's own reader takes seconds over a vocabulary, and does not end on some truncated files.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        cursor, size = _Cursor(content), len(content)
        if cursor.take(4) != b"GGUF":
            raise ValueError("it does not start with GGUF, so it is no GGUF file")
        if (version := cursor.number("<I")) not in (2, 3):
            raise ValueError(f"its version is {version}; little-endian files of versions 2 and 3 are read")
        count, keys = cursor.count(24), cursor.count(13)
        metadata = {"GGUF.version": version, "GGUF.tensor_count": count, "GGUF.kv_count": keys}
        for _ in range(keys):
            if (key := cursor.text()) in metadata:
                raise ValueError(f"its metadata has the key {key!r} twice")
            metadata[key] = cursor.plain_value()
        described = [(cursor.text(), cursor.shape(), cursor.number("<I"), cursor.number("<Q")) for _ in range(count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"its alignment {alignment} is no power of two")
    start = -(-cursor.position // alignment) * alignment
    tensors = {name: _gguf_tensor(path, name, shape, kind, start + offset) for name, shape, kind, offset in described}
    if len(tensors) < count:
        raise ValueError("two tensors have the same name")
    _require_within(tensors, size)
    return {key: value for key, value in metadata.items() if value is not None}, tensors


def _gguf_tensor(path: Path, name: str, shape: tuple[int, ...], kind: int, offset: int) -> Tensor:
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    if kind not in GGML_QUANT_SIZES:
        return Tensor(name, path, offset, f"GGML type {kind}", shape, readable=False)
    qtype = GGMLQuantizationType(kind)
    weights, size = GGML_QUANT_SIZES[qtype]
    if weights == 1:
        return Tensor(name, path, offset, SAFETENSORS_DTYPES[qtype.name], shape)
    if shape[-1] % weights:
        raise ValueError(f"the rows of {name} are no whole number of {qtype.name} blocks")
    return Tensor(name, path, offset, "uint8", (*shape[:-1], shape[-1] // weights * size), qtype.name, (weights, size))


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self.content, self.position = content, 0

    def skip(self, size: int) -> None:
        self.position += size
        if self.position > len(self.content):
            raise ValueError("truncated inside its header")

    def take(self, size: int) -> bytes:
        self.skip(size)
        return self.content[self.position - size : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def count(self, least_bytes_each: int) -> int:
        count: int = self.number("<Q")
        if count * least_bytes_each > len(self.content) - self.position:
            raise ValueError(f"truncated inside its header, which counts {count} items, more than the file can hold")
        return count

    def text(self) -> str:
        if (length := self.count(1)) > 0xFFFF:
            raise ValueError(f"a name is {length} bytes long")
        return self.take(length).decode()

    def shape(self) -> tuple[int, ...]:
        if (axes := self.number("<I")) > _GGUF_MOST_AXES:
            raise ValueError(f"a tensor has {axes} axes")
        return tuple([self.number("<Q") for _ in range(axes)][::-1]) or (1,)

    def plain_value(self) -> Any:
        """A number or a string of the metadata; None for an array, which is skipped."""
        if (kind := self.number("<I")) in _GGUF_NUMBERS:
            return self.number(_GGUF_NUMBERS[kind])
        if kind == _GGUF_STRING:
            return self.take(self.count(1)).decode(errors="replace")
        self.skip_values(kind, 1, 0)
        return None

    def skip_values(self, kind: int, count: int, depth: int) -> None:
        if kind in _GGUF_NUMBERS:
            self.skip(count * struct.calcsize(_GGUF_NUMBERS[kind]))
        elif kind == _GGUF_STRING:
            for _ in range(count):
                self.skip(self.number("<Q"))
        elif kind == _GGUF_ARRAY and depth < _GGUF_MOST_DEPTH:
            for _ in range(count):
                self.skip_values(self.number("<I"), self.count(1), depth + 1)
        else:
            raise ValueError(f"its metadata has a value of the unknown type {kind}, or arrays nested too deep")
