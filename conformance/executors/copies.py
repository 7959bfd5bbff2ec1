"""In the worker: a sample's arguments repeated to full size, and full-size outputs cut back to the sample's."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from conformance.executors.tensors import as_integers
from conformance.formats import Array
from conformance.op import Copies, Output, Refuted, Repetition


def _take(tensor: Tensor, axis: int, entries: Array) -> Tensor:
    return as_integers(tensor).index_select(axis, torch.from_numpy(entries).to(tensor.device)).view(tensor.dtype)


def _entries(units: Array, width: int) -> Array:
    """The entries of `units` that have `width` each, along the last axis."""
    return (units[..., None] * width + np.arange(width)).reshape(*units.shape[:-1], -1)


def _places(repetition: Repetition) -> Array:
    """`[copy, unit]`: where each unit of the sample lies at full size. One with a copy fewer has its first twice."""
    order = np.argsort(repetition.sources, kind="stable")
    counts = np.bincount(repetition.sources)
    copy = np.arange(counts.max())[:, None]
    return np.asarray(order[np.cumsum(counts) - counts + np.where(copy < counts, copy, 0)])


def repeat(tensors: Mapping[str, Tensor], repetitions: Sequence[Repetition]) -> dict[str, Tensor]:
    """Those of a sample's tensors that grow."""
    full = dict(tensors)
    for repetition in repetitions:
        for name, (axis, length) in repetition.arguments.items():
            entries = _entries(repetition.sources, full[name].shape[axis] // repetition.units)
            full[name] = _take(full[name], axis, entries[:length])
    for repetition in repetitions:
        for name in repetition.ids:
            ids, places = full[name].cpu().numpy(), _places(repetition)
            spread = places[np.random.default_rng(0).integers(len(places), size=ids.shape), ids]
            full[name] = torch.from_numpy(np.where(ids < 0, ids, spread)).to(full[name])
    return {name: tensor for name, tensor in full.items() if tensor is not tensors[name]}


def _stack(tensor: Tensor, output: Output, repetition: Repetition, copies: slice = slice(None)) -> Tensor:
    """The copies along one axis, on a new axis in front. Where the last unit is short, the first copy stands in."""
    axis, length = repetition.outputs[output.name]
    entries = _entries(_places(repetition), output.shape[axis] // repetition.units)
    entries = np.where(entries < length, entries, entries[0])[copies]
    return _take(tensor, axis, entries.ravel()).unflatten(axis, entries.shape).movedim(axis, 0)


def _reduced(tensor: Tensor, output: Output, copies: Copies, reduce: Callable[[Tensor, int], Tensor] | None) -> Tensor:
    """Each element over all its copies; or, without `reduce`, its first copy."""
    for repetition in copies.repetitions:
        if output.name in repetition.outputs:
            stack = _stack(tensor, output, repetition, slice(None if reduce else 1))
            tensor = reduce(stack, 0) if reduce else stack[0]
    return tensor


def _odd_copies(tensors: Sequence[Tensor], outputs: Sequence[Output], repetition: Repetition) -> list[list[Tensor]]:
    """Results made of each unit's first copy that differs from its very first, and of its last such."""
    stacks = {}
    for index, (tensor, output) in enumerate(zip(tensors, outputs, strict=True)):
        if output.name in repetition.outputs:
            axis = repetition.outputs[output.name][0]
            stack = as_integers(_stack(tensor, output, repetition)).movedim(axis + 1, 1)
            stacks[index] = axis, stack.unflatten(1, (repetition.units, -1))
    differs = torch.stack([(stack != stack[:1]).flatten(2).any(2) for _, stack in stacks.values()]).any(0).int()
    results = []
    for chosen in (differs.argmax(0), len(differs) - 1 - differs.flip(0).argmax(0)) if differs.any() else ():
        result, units = list(tensors), torch.arange(repetition.units, device=chosen.device)
        for index, (axis, stack) in stacks.items():
            result[index] = stack[chosen, units].flatten(0, 1).movedim(0, axis).view(tensors[index].dtype)
        results.append(result)
    return results


def cut_back(tensors: Sequence[Tensor], copies: Copies) -> list[Sequence[Tensor]]:
    """The first copy of the results and, if they differ, copies that stand for all the others.

    For separable outputs these are each element's least and greatest value, so every element is held to its limit.
    """
    if len(tensors) != len(copies.outputs):
        return [tensors]
    pairs = list(zip(tensors, copies.outputs, strict=True))
    for tensor, output in pairs:
        lengths = dict(each.outputs[output.name] for each in copies.repetitions if output.name in each.outputs)
        shape = [lengths.get(axis, length) for axis, length in enumerate(output.shape)]
        if list(tensor.shape) != shape:
            raise Refuted(
                "contract", f"{output.name} has the wrong shape", f"got {list(tensor.shape)}, expected {shape}"
            )
    first = [_reduced(*pair, copies, None) for pair in pairs]
    if any(str(tensor.dtype) != f"torch.{output.dtype}" for tensor, output in pairs):
        return [first]
    if not copies.separable:
        along = [each for each in copies.repetitions if each.outputs]
        return [first, *(odd for each in along for odd in _odd_copies(tensors, copies.outputs, each))]
    ends = ([_reduced(*pair, copies, reduce) for pair in pairs] for reduce in (torch.amin, torch.amax))
    return [first, *(end for end in ends if not all(map(torch.equal, end, first)))]
