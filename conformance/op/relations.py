"""Check 4: changes to the arguments whose effect on the outputs is known.

A legal kernel may pick another tile or order when a position changes, so the restored outputs are
held to the case's limits, not to the first call's bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.formats import Array
from conformance.formats.dtypes import load, store
from conformance.op.calls import Arguments, Outputs


@dataclass(frozen=True)
class Relation:
    """Changed `arguments`, and how to `restore` their outputs to those of the original ones.

    `unrelated_rows` of the outputs are expected to change, and are not judged.
    """

    description: str
    arguments: Arguments
    restore: Callable[[Outputs], Outputs] = lambda outputs: outputs
    unrelated_rows: Array | None = None


def permuted(
    what: str,
    arguments: Arguments,
    rng: np.random.Generator,
    names: Sequence[str],
    output_axes: Sequence[int | None],
    axis: int = 0,
) -> Relation:
    """Shuffle the named arguments along `axis`. Each output follows along its axis, or stays (None)."""
    order = rng.permutation(arguments[names[0]].shape[axis])
    changed = {name: arguments[name].take(order, axis) for name in names if arguments.get(name) is not None}

    def restore(outputs: Outputs) -> Outputs:
        pairs = zip(outputs, output_axes, strict=False)
        return tuple(output if along is None else output.take(np.argsort(order), along) for output, along in pairs)

    return Relation(f"with the {what} permuted", {**arguments, **changed}, restore)


def scaled_exactly(array: Array, factor: float) -> Array | None:
    """`array * factor` in its own dtype, or None if that would round or overflow."""
    values = load(array) * factor
    result = store(values, array.dtype.name)
    return result if np.array_equal(load(result), values) else None
