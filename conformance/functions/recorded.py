"""A folder of recorded calls: a suite file for each, and their tensors under `tensors/`."""

import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import yaml
from filelock import FileLock

from conformance.executors.tensors import to_torch
from conformance.files.results.files import check_writable, write_atomically
from conformance.files.tensors.reading import read_tensor, tensor_names
from conformance.formats import Array
from conformance.op import Problem

_LOCK_SECONDS = 120
# A file is written anew for each call that joins it, so it takes calls only up to this size, or twice the call's.
_JOINED_BYTES = 32 << 20


class Full(Exception):
    """A call would bring the folder over its limit."""


class Recorded:
    """Each file appears whole, tensors before the suite that names them, and a stored tensor never changes."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self._lock, self._tensors = folder / ".lock", folder / "tensors"
        check_writable(self._lock)

    def add(self, problem: Problem) -> None:
        """Store a call, unless one with its shapes, dtypes and plain arguments is there."""
        suite = self.folder / _file_name(problem)
        with FileLock(self._lock, timeout=_LOCK_SECONDS):
            if suite.exists():
                return
            inputs = {name: problem.arguments[name] for name, kind in problem.params.inputs().items() if kind}
            arrays = {name: np.atleast_1d(value) for name, value in inputs.items()}
            file = self._file_for(arrays)
            held = {name: read_tensor(file, name).array for name in tensor_names(file)} if file.exists() else {}
            names = {argument: _put(held, argument, array) for argument, array in arrays.items()}
            source = {"file": file.relative_to(self.folder).as_posix(), "arguments": names}
            entry = {"op": problem.op.name, "source": source, "grid": _grid(problem)}
            text = yaml.safe_dump({"suite": "recorded", "cases": [entry]}, sort_keys=False, default_flow_style=None)
            content = safetensors.torch.save({name: to_torch(array) for name, array in held.items()})
            others = (path for path in (*self.folder.glob("*.yaml"), *self._tensors.glob("*")) if path != file)
            if sum(path.stat().st_size for path in others) + len(content) + len(text) > self.max_bytes:
                raise Full
            write_atomically(file, content)
            write_atomically(suite, text.encode())

    def _file_for(self, arrays: Mapping[str, Array]) -> Path:
        """A case reads one file, so calls that have the same largest tensor, as a layer's weights, share theirs."""
        digest = _digest(_bytes(max(arrays.values(), key=lambda array: array.nbytes)).data)
        most = max(_JOINED_BYTES, 2 * sum(array.nbytes for array in arrays.values()))
        files = (self._tensors / f"{digest}{_suffix(count)}.safetensors" for count in itertools.count(1))
        return next(file for file in files if not file.exists() or file.stat().st_size < most)


def _put(held: dict[str, Array], argument: str, array: Array) -> str:
    """Its name among the tensors of a file, which gains it unless it is there."""
    names = (argument + _suffix(count) for count in itertools.count(1))
    return next(name for name in names if _is_same(held.setdefault(name, array), array))


def _is_same(one: Array, other: Array) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and np.array_equal(_bytes(one), _bytes(other))


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _suffix(count: int) -> str:
    return f".{count}" if count > 1 else ""


def _digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _file_name(problem: Problem) -> str:
    """The same for calls that differ only in the values of their tensors."""
    op, p = problem.op, problem.params
    described = sorted(
        (name, f"{value.dtype.name}{list(value.shape)}" if isinstance(value, np.ndarray) else str(value))
        for name, value in problem.arguments.items()
        if value is not None
    )
    axes = (param for param in op.params if param.from_source and param.kind == "count")
    words = [op.name, *(param.word(getattr(p, param.name)) for param in axes), _digest(repr(described).encode())]
    return "-".join(words) + ".yaml"


def _grid(problem: Problem) -> dict[str, Any]:
    """With the sizes, so that a method's `where` can decline the case before its tensors are read."""
    layouts = problem.layouts or {}
    values = {param.name: getattr(problem.params, param.name) for param in problem.op.params}
    values["layout"] = next((layouts[name] for name in problem.op.laid_out if name in layouts), None)
    return {
        name: [list(value)] if isinstance(value, tuple) else value
        for name, value in values.items()
        if value is not None
    }
