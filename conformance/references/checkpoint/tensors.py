"""Which files hold a checkpoint's tensors. Only headers are read, until a tensor is asked for."""

import json
from pathlib import Path
from typing import Any

from conformance.errors import InputError
from conformance.files.tensors import Tensor as Tensor
from conformance.files.tensors.headers import gguf_header, require_readable, safetensors_headers
from conformance.files.tensors.reading import naming

INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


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
    with naming(file):
        return require_readable(safetensors_headers(file))


def gguf_contents(file: Path) -> tuple[dict[str, Any], list[Tensor]]:
    """A GGUF file's plain metadata and its tensors."""
    with naming(file):
        metadata, tensors = gguf_header(file)
        return metadata, require_readable(tensors)
