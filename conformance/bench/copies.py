"""In the worker: a sample's arguments repeated to full size, and full-size outputs cut back into copies."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from conformance.bench.sample import Repetition
from conformance.executors.tensors import as_integers
from conformance.op import Output, Refuted


def _take(tensor: Tensor, axis: int, units: int, chosen: np.ndarray) -> Tensor:
    """The `chosen` ones out of `units` equal parts of an axis."""
    parts = as_integers(tensor).unflatten(axis, (units, -1))
    taken = parts.index_select(axis, torch.from_numpy(chosen).to(tensor.device))
    return taken.flatten(axis, axis + 1).view(tensor.dtype)


def repeat(tensors: Mapping[str, Tensor], repetitions: Sequence[Repetition]) -> dict[str, Tensor]:
    full = dict(tensors)
    for repetition in repetitions:
        for name, axis in repetition.arguments.items():
            if name in full:
                full[name] = _take(full[name], axis, repetition.units, repetition.order % repetition.units)
    for repetition in repetitions:
        for name_of_ids in repetition.ids:
            ids = full[name_of_ids].cpu().numpy()
            copy = np.random.default_rng(0).integers(repetition.copies, size=ids.shape)
            spread = np.where(ids < 0, ids, np.argsort(repetition.order)[copy * repetition.units + ids])
            full[name_of_ids] = torch.from_numpy(spread).to(full[name_of_ids])
    return full


def _copies(tensor: Tensor, output: Output, repetitions: Sequence[Repetition]) -> Tensor:
    """`[copy, *the sample's shape]`."""
    repeated = [repetition for repetition in repetitions if repetition.outputs]
    shape = list(output.shape)
    for repetition in (each for each in repeated if output.name in each.outputs):
        shape[repetition.outputs[output.name]] *= repetition.copies
    if list(tensor.shape) != shape:
        raise Refuted("contract", f"{output.name} has the wrong shape", f"got {list(tensor.shape)}, expected {shape}")
    stack = as_integers(tensor)[None]
    for repetition in repeated:
        if (axis := repetition.outputs.get(output.name)) is None:
            stack = stack.repeat_interleave(repetition.copies, 0)
        else:
            in_order = _take(stack, axis + 1, len(repetition.order), np.argsort(repetition.order))
            stack = in_order.unflatten(axis + 1, (repetition.copies, -1)).movedim(axis + 1, 1).flatten(0, 1)
    return stack.view(tensor.dtype)


def _distance(copy: Tensor, first: Tensor) -> float:
    """The greatest difference between floats, and for codes the number that differ."""
    differs = as_integers(copy) != as_integers(first)
    if not copy.is_floating_point() or copy.element_size() == 1:
        return float(differs.sum())
    return float((copy.float() - first.float()).abs().nan_to_num(math.inf).where(differs, 0).max())


def copies_to_judge(
    tensors: Sequence[Tensor], outputs: Sequence[Output], repetitions: Sequence[Repetition]
) -> list[tuple[Tensor, ...]]:
    """The first copy of the results and, for each output whose copies differ, the one that is farthest from it."""
    if len(tensors) != len(outputs):
        return [tuple(tensors)]
    stacks = [_copies(tensor, output, repetitions) for tensor, output in zip(tensors, outputs, strict=True)]
    chosen = {0}
    for stack in stacks:
        if not torch.equal(as_integers(stack), as_integers(stack[:1]).expand(stack.shape)):
            chosen.add(int(np.argmax([_distance(copy, stack[0]) for copy in stack])))
    return [tuple(stack[index] for stack in stacks) for index in sorted(chosen)]
