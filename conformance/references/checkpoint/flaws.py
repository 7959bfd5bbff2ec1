"""What is wrong with a checkpoint itself. Each flaw names its file and its tensor."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance.formats import Array
from conformance.references.checkpoint.layers import FLOATS, ROLES, Flaw, Layer
from conformance.references.checkpoint.reader import Checkpoint, scalar
from conformance.references.checkpoint.tensors import Tensor
from conformance.references.checkpoint.weights import Weights

_BLOCK = re.compile(r"(?:model\.layers|blk)\.(\d+)\.")
_PLAIN_MODELS = ("llama", "mistral", "qwen2", "qwen3")
_CHUNK = 1 << 24


def header_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    """Where the config and the tensors contradict each other. No weight is read."""
    for layer in checkpoint.layers.values():
        yield from list(layer.flaws()) or _size_flaws(checkpoint, layer)
    for tensor in checkpoint.others():
        owner, _, leaf = tensor.name.rpartition(".")
        if tensor.dtype.startswith("float8") or tensor.qtype or (len(tensor.shape) > 2 and tensor.dtype == "uint8"):
            kind = tensor.qtype or tensor.dtype
            yield Flaw.of(tensor, f"is {kind} of {list(tensor.shape)}, which is no known layout")
        elif ROLES.get(leaf) == "scale" and f"{owner}.weight" not in checkpoint.tensors:
            yield Flaw.of(tensor, f"is a scale, but {owner}.weight is missing")
    for tensor in checkpoint.tensors.values():
        if tensor.name.endswith(".qweight") and tensor.dtype in FLOATS:
            yield Flaw.of(tensor, f"is {tensor.dtype}, so loaders will look for it as `weight`")
    yield from _kv_flaws(checkpoint)
    yield from _depth_flaws(checkpoint)


def _size_flaws(checkpoint: Checkpoint, layer: Layer) -> Iterator[Flaw]:
    settings = {key: value for key, value in checkpoint.settings.items() if isinstance(value, int) and value > 0}
    if "hidden_size" not in settings or not _BLOCK.match(layer.name):
        return
    hidden, leaf = settings["hidden_size"], layer.name.rpartition(".")[2]
    sizes = []
    if leaf in ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj"):
        sizes.append(("hidden_size", "inputs", hidden))
    if leaf in ("o_proj", "down_proj"):
        sizes.append(("hidden_size", "outputs", hidden))
    if checkpoint.settings.get("model_type") in _PLAIN_MODELS:
        if leaf in ("gate_proj", "up_proj") and "intermediate_size" in settings:
            sizes.append(("intermediate_size", "outputs", settings["intermediate_size"]))
        if leaf in ("k_proj", "v_proj") and {"num_attention_heads", "num_key_value_heads"} <= settings.keys():
            head = settings.get("head_dim", hidden // settings["num_attention_heads"])
            sizes.append(("num_key_value_heads", "outputs", settings["num_key_value_heads"] * head))
    for key, side, size in sizes:
        if (found := layer.shape[side == "inputs"]) != size:
            yield Flaw.of(layer.tensors["weight"], f"has {found} {side}, but the config's {key} calls for {size}")


def _kv_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    for owner in (
        checkpoint.attention_modules
        if (checkpoint.config.cache and checkpoint.config.cache.static) or checkpoint.kv_tensors
        else ()
    ):
        held = checkpoint.kv_tensors.get(owner, {})
        # Quark stores the k scale alone where k and v share it.
        if len(held) < 2 and not any(tensor.name.endswith("k_proj.output_scale") for tensor in held.values()):
            side = "v" if "k" in held else "k"
            yield Flaw(f"{checkpoint.path}: {owner}.{side}_scale is missing for the KV cache", owner)
    for tensor in dict.fromkeys(tensor for held in checkpoint.kv_tensors.values() for tensor in held.values()):
        if tensor.size == 1:
            yield from _scale_flaws(tensor, np.array([scalar(tensor)]))
        else:
            yield Flaw.of(tensor, f"has the shape {list(tensor.shape)}, but must be one number")


def _depth_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    settings = checkpoint.settings
    depth = settings.get("num_hidden_layers") or settings.get(f"{settings.get('general.architecture')}.block_count")
    blocks = {int(match[1]) for name in checkpoint.tensors if (match := _BLOCK.match(name))}
    if isinstance(depth, int) and blocks:
        further = settings.get("num_nextn_predict_layers") or 0
        if len({block for block in blocks if block < depth}) < depth or max(blocks) >= depth + further:
            yield Flaw(f"{checkpoint.path}: the config has {depth} decoder layers, but the tensors have {len(blocks)}")


def value_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    """Scales and weights that no quantizer writes. Every tensor is read, one at a time."""
    for layer in checkpoint.layers.values():
        if not any(layer.flaws()):
            yield from layer_value_flaws(layer)
    for tensor in checkpoint.others():
        if tensor.dtype in FLOATS and tensor.name.endswith(("weight", "bias")):
            yield from _non_finite(tensor)


def layer_value_flaws(layer: Layer) -> Iterator[Flaw]:
    spec, weight = layer.scheme.weight, layer.tensors["weight"]
    if spec is None or weight.dtype.startswith("float8"):
        yield from _non_finite(weight)
    if spec is None:
        return
    weights = layer.read()
    if spec.family == "gguf":
        yield from _gguf_flaws(weight, weights, layer.shape[1])
    if (scale := weights.scale) is not None:
        # A group of zeros may have any scale, and some 4-bit quantizers keep a sign in theirs.
        vanished = scale == (2.0**-127 if spec.family == "mx" else 0)
        if vanished.any():
            scale = np.where(vanished, spec.groups(layer.shape).amax(weights.codes()) == 0, scale)
        yield from _scale_flaws(layer.tensors["scale"], np.abs(scale) if spec.family == "int4" else scale)
    for role, value in (("global_scale", weights.global_scale), ("input_scale", weights.input_scale)):
        if role in layer.tensors and value is not None:
            yield from _scale_flaws(layer.tensors[role], np.array([value]))


def _scale_flaws(tensor: Tensor, values: Array) -> Iterator[Flaw]:
    kinds = {"NaN": np.isnan(values), "infinite": np.isinf(values), "zero": values == 0, "negative": values < 0}
    for kind, wrong in kinds.items():
        if wrong.any():
            first = [int(index) for index in np.argwhere(wrong)[0]]
            extent = f" in {wrong.sum()} of {wrong.size} places, first at {first}" * (wrong.size > 1)
            yield Flaw.of(tensor, f"is {kind}{extent}")


def _non_finite(tensor: Tensor) -> Iterator[Flaw]:
    step, count = tensor.nbytes // max(tensor.size, 1), 0
    for start in range(0, tensor.size, _CHUNK):
        part = replace(tensor, offset=tensor.offset + start * step, shape=(min(_CHUNK, tensor.size - start),))
        with np.errstate(invalid="ignore"):
            count += int(np.count_nonzero(~np.isfinite(part.read())))
    if count:
        yield Flaw.of(tensor, f"is NaN or infinite in {count} of {tensor.size} places")


def _gguf_flaws(tensor: Tensor, weights: Weights, columns: int) -> Iterator[Flaw]:
    rows, count, any_value = max(_CHUNK // max(columns, 1), 1), 0, False
    for start in range(0, len(weights.data), rows):
        try:
            values = replace(weights, data=weights.data[start : start + rows]).codes()
        except NotImplementedError:
            yield Flaw.of(tensor, f"has the type {tensor.qtype}, which the gguf package cannot decode")
            return
        count, any_value = count + int(np.count_nonzero(~np.isfinite(values))), any_value or bool(values.any())
    if count:
        yield Flaw.of(tensor, f"has NaN or infinite block scales, which spoil {count} weights")
    elif not any_value:
        yield Flaw.of(tensor, "is zero throughout")
