"""Faults of addressing and memory, which can be put around a kernel of any op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.kernels.steps import Step, whole
from conformance.selfcheck.shelf import Run

_ROWS = 256


def given(kernel: Run, **changes: Callable[[Any], Any]) -> Run:
    """`kernel`, with the named arguments changed first where they are set."""

    def run(**arguments: Any) -> Any:
        changed = {name: change(arguments[name]) for name, change in changes.items() if arguments[name] is not None}
        return kernel(**arguments | changed)

    return run


def rewired(kernel: Run, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> Run:
    """`kernel`, with some arguments replaced by what `changes` makes of them all."""
    return lambda **arguments: kernel(**arguments | changes(arguments))


def only_if(condition: Callable[[dict[str, Any]], Any], kernel: Run, otherwise: Run) -> Run:
    """A special path for some arguments."""
    return lambda **arguments: (kernel if condition(arguments) else otherwise)(**arguments)


def shape_is(name: str, axis: int, test: Callable[[int], bool]) -> Callable[[dict[str, Any]], bool]:
    return lambda arguments: test(arguments[name].shape[axis])


def tokens(test: Callable[[int], bool]) -> Callable[[dict[str, Any]], bool]:
    return shape_is("x", 0, test)


def then(kernel: Run, change: Step, output: int = 0) -> Run:
    """`kernel`, with one of its outputs changed, unless that is empty or absent."""

    def run(**arguments: Any) -> Any:
        result = kernel(**arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        return tuple(change(item) if index == output and item.numel() else item for index, item in enumerate(outputs))

    return run


def scribbling(kernel: Run, name: str) -> Run:
    """Uses the last element of an input as scratch space."""

    def run(**arguments: Any) -> Any:
        result, tensor = kernel(**arguments), arguments[name]
        if tensor.numel():
            tensor[(-1,) * tensor.ndim] = 0
        return result

    return run


def remembering(kernel: Run, name: str) -> Run:
    """Keeps a converted copy of an argument under its shape, and uses it for the next of that shape."""
    kept: dict[Any, Tensor] = {}

    def run(**arguments: Any) -> Any:
        tensor = arguments[name]
        key = (tensor.shape, tensor.dtype, arguments.get("qtype"))
        earlier = kept.get(key, tensor.clone())
        kept.clear()
        kept[key] = earlier
        return kernel(**arguments | {name: earlier})

    return run


def wrapping(kernel: Run, name: str, k: int, output_axis: int = 0, limit: int = 1 << 31) -> Run:
    """Works through the rows of one argument, which it finds by an element index that wraps at `limit`."""

    def run(**arguments: Any) -> Any:
        rows, outputs = arguments[name], list[Tensor]()
        for start in range(0, max(len(rows), 1), _ROWS):
            index = torch.arange(start, min(start + _ROWS, len(rows)))
            result = kernel(**arguments | {name: rows[index * k % limit // k]})
            parts = result if isinstance(result, tuple) else (result,)
            outputs = outputs or [_for_all_rows(part, len(rows), output_axis) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output.narrow(output_axis, start, len(index)).copy_(part)
        return tuple(outputs)

    return run


def _for_all_rows(part: Tensor, rows: int, axis: int) -> Tensor:
    return part.new_empty([rows if index == axis else size for index, size in enumerate(part.shape)])


def _room(x: Tensor) -> int:
    """How many elements the storage has from the start of `x`."""
    return x.untyped_storage().nbytes() // x.element_size() - int(x.storage_offset())


def as_if_contiguous(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


def as_if_unit_stride(x: Tensor) -> Tensor:
    """Honours every stride but the last."""
    return x.as_strided(x.shape, (*x.stride()[:-1], 1))


def as_if_dense_rows(x: Tensor) -> Tensor:
    """Copies what has no unit stride, and takes the rest to have no gaps."""
    return as_if_contiguous(x) if x.stride(-1) == 1 else x.contiguous()


def aligned_down(x: Tensor) -> Tensor:
    """Vector loads that drop the low bits of the address."""
    return x.as_strided(x.shape, x.stride(), whole(int(x.storage_offset()), 16 // x.element_size()))


def beyond(x: Tensor, count: int) -> Tensor:
    """The `count` elements after a contiguous tensor, as float32; zeros where its storage ends."""
    if not x.is_contiguous() or not x.numel() or _room(x) < x.numel() + count:
        return torch.zeros(count)
    return x.as_strided((count,), (1,), int(x.storage_offset()) + x.numel()).float()


def masking_by_product(kernel: Run, name: str, tile: int) -> Run:
    """Loads a whole last tile of an input's last axis, and multiplies the excess by zero."""

    def run(**arguments: Any) -> Any:
        excess = beyond(arguments[name], -arguments[name].shape[-1] % tile)
        return then(kernel, lambda out: torch.cat([out[:-1], out[-1:] + (0 * excess).sum()]))(**arguments)

    return run


def unwritten_tail(axis: int, tile: int) -> Step:
    """Stores whole tiles only, if there is one."""

    def store(out: Tensor) -> Tensor:
        buffer, length = torch.empty_like(out), whole(out.shape[axis], tile) or out.shape[axis]
        buffer.narrow(axis, 0, length).copy_(out.narrow(axis, 0, length))
        return buffer

    return store


def overrunning(tile: int) -> Step:
    """Stores a whole last tile of elements."""

    def store(out: Tensor) -> Tensor:
        buffer = torch.empty(out.shape, dtype=out.dtype)
        buffer.as_strided((min(out.numel() + -out.numel() % tile, _room(buffer)),), (1,)).zero_()
        return buffer.copy_(out)

    return store


def onto_stale(out: Tensor) -> Tensor:
    """Scales a fresh buffer by a beta of zero, and adds to it."""
    return torch.empty_like(out) * 0 + out
