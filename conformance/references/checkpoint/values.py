"""Scales and weights that no quantizer writes. Every tensor is read, one at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.formats import Array, load
from conformance.references.checkpoint.holdings import FLOATS
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.reader import Checkpoint
from conformance.references.checkpoint.remarks import Flaw, Gap, Remark
from conformance.references.checkpoint.schemes import Spec
from conformance.references.checkpoint.tensors import Tensor
from conformance.references.checkpoint.weights import Weights

_CHUNK = 1 << 22


def value_remarks(checkpoint: Checkpoint, track: Callable[[list[Any]], Iterable[Any]] = iter) -> Iterator[Remark]:
    """`track` is given the work, to show its progress."""
    scales = dict.fromkeys(tensor for held in checkpoint.attention_scales.values() for tensor in held.values())
    for tensor in scales:
        if tensor.dtype in FLOATS:
            yield from (Flaw.of(tensor, problem) for problem in _bad_scales(load(tensor.read().reshape(-1))))
    unread = {tensor.name for held in checkpoint.holdings.values() if held.is_quantized for tensor in held.strangers}
    for each in track([*checkpoint.layers.values(), *checkpoint.others()]):
        if isinstance(each, Layer):
            yield from () if each.remarks else _layer_remarks(each)
        elif each.name.endswith("_zero_point"):
            yield from [Gap.of(each, "is not zero")] * bool(load(each.read()).any())
        elif each.dtype in FLOATS and each.name not in unread:
            # A mask or a bound may be infinite.
            problems = _not_finite(
                each, may_be_infinite=not each.name.endswith(("weight", "bias")) or "mask" in each.name
            )
            yield from (Flaw.of(each, problem) for problem in problems)


def _layer_remarks(layer: Layer) -> Iterator[Remark]:
    spec, weight = layer.scheme.weight, layer.tensors["weight"]
    if spec is None or weight.dtype.startswith("float8"):
        yield from (layer.flaw("weight", problem) for problem in _not_finite(weight))
    if spec is None:
        return
    weights = layer.read()
    if spec.family == "gguf":
        yield from (layer.flaw("weight", problem) for problem in _bad_blocks(weights, layer.shape[1]))
    if weights.scale is not None:
        yield from (layer.flaw("scale", problem) for problem in _bad_scales(_used_scales(layer, spec, weights)))
    if "offset" in layer.tensors:
        yield from (layer.flaw("offset", problem) for problem in _not_finite(layer.tensors["offset"]))
    outer = "scale" if spec.family == "gguf" else "global_scale"
    for role, value in ((outer, weights.global_scale), ("input_scale", weights.input_scale)):
        if role in layer.tensors and value is not None:
            yield from (layer.flaw(role, problem) for problem in _bad_scales(np.array([value])))
    if "zero" in layer.tensors:
        yield from _zero_point_remarks(layer, spec, weights)
    if "group_index" in layer.tensors:
        yield from _group_remarks(layer, spec)


def _pieces(weights: Weights, columns: int) -> Iterator[Weights]:
    size = (weights.spec.group_size if weights.spec and weights.spec.granularity == "block" else None) or 1
    rows = -(-max(_CHUNK // max(columns, 1), 1) // size) * size
    return (weights.rows(start, start + rows) for start in range(0, len(weights.data), rows))


def _used_scales(layer: Layer, spec: Spec, weights: Weights) -> Array:
    """A group of zeros may have any scale, and quantizers that use every code keep a sign in theirs."""
    scale = np.asarray(weights.scale)
    if spec.family in ("affine", "nf4"):  # a constant group needs none, and a quantized scale may pass zero
        return np.where(np.isfinite(scale), 1.0, scale)
    if (vanished := scale == (2.0**-127 if spec.family == "mx" else 0)).any():
        codes = (piece.codes() for piece in _pieces(weights, layer.shape[1]))
        amax = np.concatenate([spec.groups(each.shape).amax(each) for each in codes])
        scale = np.where(vanished, (amax.max() if spec.granularity == "tensor" else amax) == 0, scale)
    return np.abs(scale) if spec.family in ("int4", "intn") or layer.method == "gptq" else scale


def _zero_point_remarks(layer: Layer, spec: Spec, weights: Weights) -> Iterator[Remark]:
    if not spec.family.startswith("int"):
        yield from [layer.gap("zero", "is not zero")] * bool(load(layer.tensors["zero"].read()).any())
    elif spec.symmetric and layer.method == "gptq" and weights.zero is not None:
        middle = 1 << spec.element.bits - 1
        zero = weights.zero + middle * (spec.family == "int8")
        if (wrong := zero[zero != middle]).size:
            hint = ", as when gptq is taken for gptq_v2 or the reverse" * bool((abs(wrong - middle) == 1).all())
            yield layer.flaw("zero", f"stands for {wrong[0]:g}, but symmetric codes count from {middle}{hint}")


def _group_remarks(layer: Layer, spec: Spec) -> Iterator[Remark]:
    index, inputs = np.sort(layer.tensors["group_index"].read().reshape(-1)), layer.shape[1]
    regular = np.arange(inputs) // (spec.group_size or inputs)
    if inputs and not 0 <= index[0] <= index[-1] <= regular[-1]:
        yield layer.flaw("group_index", f"goes from {index[0]} to {index[-1]}, but there are {regular[-1] + 1} groups")
    elif (index != regular).any():
        yield layer.gap("group_index", "makes groups of several sizes")


def _bad_scales(values: Array) -> Iterator[str]:
    kinds = {"NaN": np.isnan(values), "infinite": np.isinf(values), "zero": values == 0, "negative": values < 0}
    for kind, wrong in kinds.items():
        if wrong.any():
            first = [int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape)]
            yield f"is {kind}" + f" in {wrong.sum()} of {wrong.size} places, first at {first}" * (wrong.size > 1)


def _not_finite(tensor: Tensor, *, may_be_infinite: bool = False) -> Iterator[str]:
    step, count = tensor.nbytes // max(tensor.size, 1), 0
    for start in range(0, tensor.size, _CHUNK):
        part = replace(tensor, offset=tensor.offset + start * step, shape=(min(_CHUNK, tensor.size - start),)).read()
        with np.errstate(invalid="ignore"):
            count += int(np.count_nonzero(np.isnan(part) if may_be_infinite else ~np.isfinite(part)))
    if count:
        yield f"is NaN or infinite in {count} of {tensor.size} places"


def _bad_blocks(weights: Weights, columns: int) -> Iterator[str]:
    count, any_value = 0, False
    for values in (piece.codes() for piece in _pieces(weights, columns)):
        count, any_value = count + int(np.count_nonzero(~np.isfinite(values))), any_value or bool(values.any())
    if count:
        yield f"has NaN or infinite block scales, which spoil {count} weights"
    elif not any_value:
        yield "is zero throughout"
