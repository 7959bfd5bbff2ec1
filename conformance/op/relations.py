"""Check 4: changes to the arguments whose effect on the outputs is known.

A legal kernel may pick another tile or order when a position changes, so the restored outputs are
held to the case's limits, not to the first call's bits.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.formats import Array, load, store
from conformance.op.calls import Arguments, Outputs
from conformance.op.problem import Problem, Rng


@dataclass(frozen=True)
class Relation:
    """Changed `arguments`, and how to `restore` their outputs to those of the original ones.

    `unrelated_rows` of the outputs are expected to change, and are not judged.
    """

    description: str
    arguments: Arguments
    restore: Callable[[Outputs], Outputs] = lambda outputs: outputs
    unrelated_rows: Array | None = None


def shuffled(problem: Problem, rng: Rng, axis: str, what: str) -> Relation:
    """Shuffle every argument that has the named axis. The outputs that have it must follow."""
    inputs = {name: tensor.place_of(axis) for name, tensor in problem.params.input_tensors.items()}
    outputs = [tensor.place_of(axis) for tensor in problem.params.output_tensors.values()]
    return _reordered(what, problem.arguments, rng.permutation(problem.size_of(axis) or 0), inputs, outputs)


def permuted(
    what: str, arguments: Arguments, rng: Rng, names: Sequence[str], output_axes: Sequence[int | None], axis: int = 0
) -> Relation:
    """Shuffle the named arguments along `axis`. Each output follows along its axis, or stays (None)."""
    order = rng.permutation(arguments[names[0]].shape[axis])
    return _reordered(what, arguments, order, dict.fromkeys(names, axis), output_axes)


def _reordered(
    what: str, arguments: Arguments, order: Array, inputs: Mapping[str, int | None], output_axes: Sequence[int | None]
) -> Relation:
    moved = (name for name, axis in inputs.items() if axis is not None and arguments.get(name) is not None)
    changed = {name: arguments[name].take(order, inputs[name]) for name in moved}

    def restore(outputs: Outputs) -> Outputs:
        pairs = zip(outputs, output_axes, strict=False)
        return tuple(output if along is None else output.take(np.argsort(order), along) for output, along in pairs)

    return Relation(f"with the {what} permuted", {**arguments, **changed}, restore)


def scaled_exactly(array: Array, factor: float) -> Array | None:
    """`array * factor` in its own dtype, or None if that would round or overflow."""
    values = load(array) * factor
    result = store(values, array.dtype.name)
    return result if np.array_equal(load(result), values) else None
