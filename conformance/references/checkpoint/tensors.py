"""Where each tensor of a checkpoint lies. Only headers are read, until a tensor is asked for."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from conformance.errors import InputError
from conformance.formats import Array
from conformance.formats.dtypes import numpy_dtype

SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "uint8",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "U16": "uint16", "U32": "uint32",
    "U64": "uint64", "BOOL": "bool",
}  # fmt: skip
INDEX = "model.safetensors.index.json"
_MOST_HEADER_BYTES = 100_000_000
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Tensor:
    """One stored tensor. A quantized GGUF tensor has a `qtype`, and is its bytes."""

    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    qtype: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize

    @property
    def where(self) -> str:
        return f"{self.file}: {self.name}"

    def read(self) -> Array:
        raw = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset)
        self.require_within(self.offset + len(raw))
        return raw.view(numpy_dtype(self.dtype)).reshape(self.shape)

    def require_within(self, file_size: int) -> None:
        if (end := self.offset + self.nbytes) > file_size:
            raise InputError(f"{self.where} is truncated: it ends at byte {end}, and the file at {file_size}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: this is no valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: this must be a JSON object")
    return content


def folder_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of all shards: those that the index names, or else all safetensors files."""
    if not (folder / INDEX).exists():
        single = folder / "model.safetensors"
        return _merged([single] if single.exists() else _loose_shards(folder))
    places = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(file, str) for file in places.values())):
        raise InputError(f"{folder / INDEX}: there is no weight_map of tensors to files")
    for file, name in {file: name for name, file in reversed(places.items())}.items():
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise InputError(f"{folder / INDEX}: {name} is said to lie in {file}, outside the checkpoint")
        if not (folder / file).is_file():
            raise InputError(f"{folder / file}: this shard is missing; it should hold {name}")
    tensors = _merged([folder / file for file in sorted(set(places.values()))])
    for name in places.keys() - tensors.keys():
        raise InputError(f"{folder / places[name]}: {name} is missing, though {INDEX} lists it")
    return tensors


def _loose_shards(folder: Path) -> list[Path]:
    if files := sorted(folder.glob("*.safetensors")):
        return files
    for file in sorted(folder.iterdir()):
        if file.suffix in _PICKLES:
            raise InputError(f"{file}: pickled weights can run code, so they are not read; convert them to safetensors")
    raise InputError(f"{folder}: there is no safetensors or GGUF file in it")


def _merged(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        for tensor in safetensors_tensors(file):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise InputError(f"{tensor.where} is also in {tensors[tensor.name].file.name}")
    return tensors


def safetensors_tensors(file: Path) -> list[Tensor]:
    """The header is read here, since the library's errors do not say which tensor is cut off."""
    try:
        with file.open("rb") as stream:
            start, size = stream.read(8), file.stat().st_size
            length = int.from_bytes(start, "little")
            if start == b"version ":
                raise InputError(f"{file}: this is a Git LFS pointer, not the weights; run `git lfs pull`")
            if length > min(size - 8, _MOST_HEADER_BYTES):
                raise InputError(f"{file}: truncated inside its header, or no safetensors file ({size} bytes)")
            entries = json.loads(stream.read(length)).items()
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except (ValueError, AttributeError):
        raise InputError(f"{file}: its header is damaged, or it is no safetensors file") from None
    tensors = [_entry(file, name, entry, 8 + length) for name, entry in entries if name != "__metadata__"]
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        tensor.require_within(size)
    return tensors


def _entry(file: Path, name: str, entry: Any, base: int) -> Tensor:
    try:
        dtype, shape, (start, stop) = entry["dtype"], tuple(map(int, entry["shape"])), map(int, entry["data_offsets"])
        known = dtype in SAFETENSORS_DTYPES
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file}: {name} has a damaged header entry") from None
    if not known:
        raise InputError(f"{file}: {name} has the unknown dtype {dtype!r}")
    tensor = Tensor(name, file, base + start, SAFETENSORS_DTYPES[dtype], shape)
    if min(start, *shape, 0) < 0 or tensor.nbytes != stop - start:
        raise InputError(f"{tensor.where} has {stop - start} bytes, which is no {dtype} tensor of {list(shape)}")
    return tensor


class _GgufHeader(gguf.GGUFReader):
    """Keeps the tensors' descriptions, where the library would map their data and fail without a name."""

    described: list[Any]

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        self.described = fields


def gguf_contents(file: Path) -> tuple[dict[str, Any], list[Tensor]]:
    """A GGUF file's plain metadata and its tensors."""
    try:
        header = _GgufHeader(file)
        plain = (field for field in header.fields.values() if len(field.types) == 1)
        metadata = {field.name: field.contents() for field in plain}
    except (OSError, ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{file}: truncated inside its header, or no GGUF file ({error})") from None
    tensors = [_gguf_tensor(file, field, int(header.data_offset)) for field in header.described]
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        tensor.require_within(file.stat().st_size)
    return metadata, tensors


def _gguf_tensor(file: Path, field: Any, base: int) -> Tensor:
    *_, dimensions, code, offset = field.parts
    shape = tuple(int(length) for length in reversed(dimensions))
    try:
        kind, start = gguf.GGMLQuantizationType(int(code[0])), base + int(offset[0])
        if kind.name in SAFETENSORS_DTYPES:
            return Tensor(field.name, file, start, SAFETENSORS_DTYPES[kind.name], shape)
        return Tensor(field.name, file, start, "uint8", gguf.quant_shape_to_byte_shape(shape, kind), kind.name)
    except (ValueError, IndexError) as error:
        raise InputError(f"{file}: {field.name} has an unknown type or shape ({error})") from None
