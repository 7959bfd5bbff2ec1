"""Build a case's inputs."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from conformance.checks.calls import Arguments
from conformance.errors import InputError
from conformance.ops.base import Op, Problem, Rng
from conformance.ops.params import Params
from conformance.sources import hub
from conformance.sources.files import matching_names, read_tensor
from conformance.suite.case import Case, Source


def build_problems(case: Case, seed: int) -> list[Problem]:
    """The calls that make up a case.

    Raises:
        Unavailable: Its tensors cannot be downloaded.
        InputError: Its tensors do not fit the op.
    """
    op, rng = case.op, case.rng(seed)
    with np.errstate(all="ignore"):
        if case.source is not None:
            return list(_from_source(case, case.source, rng))
        pattern, params = op.patterns[case.pattern], case.params
        if "path" in op.parameters:  # a checkpoint's path is relative to its suite
            params.folder = Path(case.file).parent
        built = pattern.build(params, rng)
    calls = [built] if isinstance(built, Mapping) else built
    titles = [f"call {index + 1} of {len(calls)}" if len(calls) > 1 else "" for index in range(len(calls))]
    return [
        Problem(op, params, _complete(op, params, tensors), pattern.dense, title, pattern.examiner)
        for tensors, title in zip(calls, titles, strict=True)
    ]


def _complete(op: Op, params: Params, tensors: Arguments) -> Arguments:
    """All of the op's arguments: the tensors, the parameters of the same names, and None for the rest."""
    return {name: tensors.get(name, getattr(params, name, None)) for name in (*op.arguments, *op.optional)}


def _from_source(case: Case, source: Source, rng: Rng) -> Iterator[Problem]:
    op = case.op
    path = hub.download(source.hub, source.file, source.revision) if source.hub else Path(source.file)
    dense = next(iter(op.patterns.values())).dense
    if source.tensor is not None:
        for name in matching_names(path, source.tensor):
            params = case.params
            tensors = op.from_tensor(params, rng, read_tensor(path, name))
            yield Problem(op, params, _complete(op, params, tensors), dense, name)
        return
    params = case.params
    stored = {argument: read_tensor(path, matching_names(path, name)[0]) for argument, name in source.arguments.items()}
    if qtype := next((tensor.qtype for tensor in stored.values() if tensor.qtype), None):
        params.qtype = qtype
    arguments = _complete(op, params, {argument: tensor.array for argument, tensor in stored.items()})
    if missing := [name for name in op.arguments if arguments[name] is None]:
        raise InputError(f"{path}: {op.name} also needs {', '.join(missing)}")
    if "dtype" in op.parameters:
        params.dtype = op.parameters["dtype"].parse(arguments[op.laid_out[0]].dtype.name)
    try:
        vars(params).update(op.read_dimensions(arguments))
    except (ValueError, IndexError):
        shapes = ", ".join(f"{name} {list(tensor.array.shape)}" for name, tensor in stored.items())
        raise InputError(f"{path}: these shapes do not fit {op.name}: {shapes}") from None
    # Nothing is known of this data, so its rounding errors are not taken to be independent.
    yield Problem(op, params, arguments, dense=False)
