"""Open a checkpoint: its config, its layers and its KV-cache scales."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from conformance.errors import InputError
from conformance.formats import FLOAT_DTYPES, load
from conformance.references.checkpoint.configs import Config
from conformance.references.checkpoint.layers import FLOATS, ROLES, Layer
from conformance.references.checkpoint.schemes import Scheme, Spec
from conformance.references.checkpoint.settings import read_settings
from conformance.references.checkpoint.tensors import Tensor, folder_tensors, gguf_contents

_EMBEDDING = re.compile(r"(^|\.)(\w*(embed|embd)\w*|wte|wpe|shared|relative_attention_bias)$")
# Layers that tools leave in 16 bits without saying so: the head, and routers, which are no plain linear layers.
_USUALLY_KEPT = re.compile(
    r"(^|\.)(lm_head|embed_out|output|shared_head\.head|eh_proj|gate|router|shared_expert_gate|ffn_gate_inp\w*)$"
)
_KV_SCALE = re.compile(
    r"(?P<owner>.+?)\.(?:(?:attn\.|[kv]_proj\.)?(?P<kind>k|v|kv)_scale|(?P<source>k|v|qkv)_proj\.output_scale)"
)
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's headers.

    Attributes:
        path: Its folder, or its GGUF file.
        settings: Its `config.json`, or its GGUF metadata.
    """

    path: Path
    settings: Mapping[str, Any]
    config: Config
    tensors: Mapping[str, Tensor]

    @property
    def method(self) -> str:
        return self.config.method

    @cached_property
    def dtype(self) -> str:
        """The floating-point type that the model is meant to run in."""
        stated = str(self.settings.get("dtype") or self.settings.get("torch_dtype"))
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.size
        usual = "float16" if self.method == "gguf" else max(FLOAT_DTYPES, key=lambda dtype: sizes[dtype])
        return stated if stated in FLOAT_DTYPES else usual

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """The linear layers and quantized embeddings, in the order of their names' numbers."""
        owned: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            owner, _, leaf = name.rpartition(".")
            if leaf in ROLES:
                owned[owner][ROLES[leaf]] = tensor
        matrices = (name for name, held in owned.items() if "weight" in held and len(held["weight"].shape) == 2)
        names = (name for name in matrices if owned[name]["weight"].dtype not in FLOATS or not _EMBEDDING.search(name))
        return {name: self._layer(name, owned[name]) for name in sorted(names, key=_natural_order)}

    def _layer(self, name: str, tensors: dict[str, Tensor]) -> Layer:
        weight = tensors["weight"]
        scheme = Scheme(Spec(weight.qtype)) if weight.qtype else self.config.scheme(name)
        # AutoAWQ skips every layer whose name merely contains an entry of its list.
        skipped = self.method == "awq" and any(part in name for part in self.config.ignored)
        if weight.dtype in FLOATS and "scale" not in tensors and (skipped or _USUALLY_KEPT.search(name)):
            scheme = Scheme()
        transposed = self.settings.get("model_type") == "gpt2" and name.endswith(("c_attn", "c_proj", "c_fc"))
        return Layer(name, scheme, tensors, self.method, self.config.reordered, transposed)

    @cached_property
    def kv_tensors(self) -> dict[str, dict[str, Tensor]]:
        """For each attention module that has any, the tensors of its `k` and `v` scales."""
        found: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            if match := _KV_SCALE.fullmatch(name):
                for side in (match["kind"] or match["source"]).removeprefix("q"):
                    if match["kind"] == side or side not in found[match["owner"]]:
                        found[match["owner"]][side] = tensor
        return dict(found)

    def kv_scales(self) -> dict[str, tuple[float, float]]:
        """Each attention module's k and v scale. A single one serves for both."""
        scales = {}
        for owner, held in self.kv_tensors.items():
            k, v = (scalar(held.get(side) or next(iter(held.values()))) for side in "kv")
            scales[owner] = k, v
        return scales

    @cached_property
    def attention_modules(self) -> list[str]:
        keys = ("k_proj", "qkv_proj", "c_attn", "query_key_value", "kv_a_proj_with_mqa", "attn_k", "attn_qkv")
        return [owner for owner, _, leaf in (name.rpartition(".") for name in self.layers) if leaf in keys]

    def others(self) -> Iterator[Tensor]:
        """The tensors that are no layer's weights or scales: embeddings, norms and biases."""
        held = {tensor.name for layer in self.layers.values() for tensor in layer.tensors.values()}
        held |= {name for name in self.tensors if _KV_SCALE.fullmatch(name)}
        return (tensor for name, tensor in self.tensors.items() if name not in held)


def is_quantized_on_load(layer: Layer) -> bool:
    """Whether `quantization` applies to a 16-bit layer. The head and the routers stay as they are."""
    return layer.scheme.weight is None and not _USUALLY_KEPT.search(layer.name)


def scalar(tensor: Tensor) -> float:
    if tensor.size != 1:
        raise InputError(f"{tensor.where} has the shape {list(tensor.shape)}, but must be one number")
    return float(load(tensor.read().reshape(-1))[0])


def _natural_order(name: str) -> list[str]:
    return [part.zfill(8) if part.isdigit() else part for part in name.split(".")]


def open_checkpoint(path: Path) -> Checkpoint:
    """Read the headers of a folder or a GGUF file. Raises `InputError` if one is cut off or unknown."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder")
    if path.is_file():
        if path.suffix.lower() not in (".gguf", ".safetensors", ".json"):
            raise InputError(f"{path}: a checkpoint is a folder of safetensors files, or a GGUF file")
        return _open_gguf(path) if path.suffix.lower() == ".gguf" else open_checkpoint(path.parent)
    if not any(path.glob("*.safetensors")) and (files := sorted(path.glob("*.gguf"))):
        if len({_SPLIT.sub("", file.name) for file in files}) > 1:
            raise InputError(f"{path}: name one of its GGUF files: {', '.join(file.name for file in files)}")
        return _open_gguf(files[0])
    tensors = folder_tensors(path)
    try:
        return Checkpoint(path, *read_settings(path), tensors)
    except InputError as error:
        packed = next((tensor for tensor in tensors.values() if tensor.dtype not in FLOATS), None)
        raise InputError(str(error) + (f" (needed to read {packed.name})" if packed else "")) from None


def gguf_parts(name: str) -> list[str]:
    """The names of all the files of a split GGUF file, from that of any one; or else the one name."""
    split = _SPLIT.search(name)
    numbers = range(1, int(split[1]) + 1) if split else ()
    return [_SPLIT.sub(rf"-{number:05}-of-\1.gguf", name) for number in numbers] or [name]


def _open_gguf(file: Path) -> Checkpoint:
    files = [file.with_name(name) for name in gguf_parts(file.name)]
    for missing in (part for part in files if not part.is_file()):
        raise InputError(f"{missing}: this shard is missing")
    contents = [gguf_contents(part) for part in files]
    tensors = {part.name: part for _, held in contents for tensor in held for part in _by_expert(tensor)}
    return Checkpoint(files[0], contents[0][0], Config("gguf"), tensors)


def _by_expert(tensor: Tensor) -> list[Tensor]:
    """A stack of experts as `name.0.weight`, `name.1.weight` and so on."""
    if len(tensor.shape) != 3 or not tensor.name.endswith("_exps.weight"):
        return [tensor]
    stem, step = tensor.name.removesuffix("weight"), tensor.nbytes // max(tensor.shape[0], 1)
    return [
        replace(tensor, name=f"{stem}{index}.weight", offset=tensor.offset + index * step, shape=tensor.shape[1:])
        for index in range(tensor.shape[0])
    ]
