"""Build a case's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from conformance.cases.case import Case, Source
from conformance.cases.sample import copies_of
from conformance.errors import InputError
from conformance.files import hub
from conformance.files.tensors.reading import Damaged, matching_names, read_tensor, tensor_headers
from conformance.formats import FLOAT_DTYPES, FP8_DTYPES, Array, load, numpy_dtype, store
from conformance.gating.hardware import lacking_memory, usable_memory
from conformance.op import Arguments, Op, Problem, Rng, TooLarge
from conformance.op.signature import Signature, Tensor, Tensors


def build_problems(case: Case, seed: int) -> list[Problem]:
    """The calls that make up a case.

    Raises:
        Unavailable: The Hub does not give its file.
        TooLarge: Its tensors are too large for this machine.
        InputError: Its tensors do not fit the op.
    """
    op, rng = case.op, case.rng(seed)
    with np.errstate(all="ignore"):
        if case.source is not None:
            return list(_from_source(case, case.source, rng))
        pattern, params = op.patterns[case.pattern], case.params
        if params.sampled:
            return [_sampled(case, rng)]
        built = pattern.build(params, rng)
    calls = [built] if isinstance(built, Mapping) else built[: 1 if params.call_sequence else None]
    titles = [f"call {index + 1} of {len(calls)}" if len(calls) > 1 else "" for index in range(len(calls))]
    problems = [
        Problem(op, params, _complete(op, params, tensors), pattern.dense, title, pattern.examiner)
        for tensors, title in zip(calls, titles, strict=True)
    ]
    for problem in problems[1:]:
        problem.like = problems[0]
    return problems


def _sampled(case: Case, rng: Rng) -> Problem:
    op, small, pattern = case.op, case.judged, case.op.patterns[case.pattern]
    sizes = ", ".join(f"{name} = {size}" for name, size in vars(small).items() if size != case.values[name])
    sample = Problem(op, small, _complete(op, small, pattern.first_call(small, rng)), pattern.dense)
    return (
        replace(sample, title=f"in the sample of {sizes}", driver=copies_of(sample, case.params, rng))
        if sizes
        else sample
    )


def _complete(op: Op, params: Signature, tensors: Arguments) -> Arguments:
    """All of the op's arguments: the tensors, the parameters of the same names, and None for the rest."""
    return {name: tensors.get(name, getattr(params, name, None)) for name in (*op.arguments, *op.optional)}


def _from_source(case: Case, source: Source, rng: Rng) -> Iterator[Problem]:
    op, path = case.op, _locate(source)
    if source.tensor is None:
        names = {argument: matching_names(path, name)[0] for argument, name in source.arguments.items()}
        _check_memory(path, list(names.values()))
        try:
            problem = _from_arguments(case, path, names, rng)
        except InputError as error:
            raise InputError(f"{case.file}:{case.line}: {error}") from None
        yield problem
        return
    matches = matching_names(path, source.tensor)
    _check_memory(path, matches)
    for name in matches:
        params = case.params
        tensors = op.from_tensor(params, rng, read_tensor(path, name))
        yield Problem(op, params, _complete(op, params, tensors), next(iter(op.patterns.values())).dense, name)


def _locate(source: Source) -> Path:
    """The source's file. A damaged copy in the Hub's cache is fetched again."""
    if source.hub is None:
        return Path(source.file)
    path = hub.download(source.hub, source.file, source.revision)
    try:
        tensor_headers(path)
    except Damaged:
        return hub.download(source.hub, source.file, source.revision, afresh=True)
    return path


def _check_memory(path: Path, names: Sequence[str]) -> None:
    if reason := lacking_memory(sum(tensor_headers(path)[name].elements for name in names), usable_memory()):
        raise TooLarge(reason)


def _from_arguments(case: Case, path: Path, names: Mapping[str, str], rng: Rng) -> Problem:
    """A call on a user's own tensors. They must have the shapes that the op gives their dimensions."""
    op, params = case.op, case.params
    stored = {argument: read_tensor(path, name) for argument, name in names.items()}
    given = {argument: tensor.array for argument, tensor in stored.items()}
    qtype = next((tensor.qtype for tensor in stored.values() if tensor.qtype), None)
    decided: dict[str, Any] = {"qtype": qtype} if qtype and "qtype" in op.parameters else {}
    vars(params).update(decided, **op.stated_by(given))
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in given.items())
    arguments = _complete(op, params, given)
    if missing := [name for name in op.arguments if arguments[name] is None and name not in params.switches]:
        raise InputError(f"{op.name} also needs {', '.join(missing)}")
    try:
        for name, value in op.read_dimensions(arguments).items():
            decided[name] = op.parameters[name].parse(value) if name in op.parameters else value
    except (ValueError, IndexError, TypeError, KeyError, ZeroDivisionError):
        raise InputError(f"these shapes do not fit {op.name}: {shapes}") from None
    for name, value in decided.items():
        if case.values.get(name) not in (None, value) and op.parameters[name].from_source:
            raise InputError(f"the grid gives {name} {case.values[name]}, and the tensors {value}: {shapes}")
    vars(params).update(decided)
    for _, objection in op.objections(params, ""):
        raise InputError(f"{objection}; the tensors are {shapes}")
    wanted, plain = _wanted(op, params, given, rng)
    for name in (*op.arguments, *op.optional):
        if name in given and not wanted.get(name):
            raise InputError(f"{name} is no tensor with this grid")
        if name not in given and isinstance(wanted.get(name), Tensor):
            raise InputError(f"{name} is missing from the source's arguments")
    fitted = {
        name: _fitted(name, given[name], kind, params, shapes)
        for name, kind in wanted.items()
        if kind and name in given
    }
    # Nothing is known of this data, so its rounding errors are not taken to be independent.
    return Problem(op, params, _complete(op, params, {**plain, **fitted}), dense=False)


def _wanted(op: Op, params: Signature, given: Arguments, rng: Rng) -> tuple[Tensors, Arguments]:
    """What each input must be, and the plain values that neither the source nor the grid gives.

    A call is generated only for such values, or for an op that has no signature.
    """
    inputs = params.inputs()
    unset = (name for name, kind in inputs.items() if isinstance(kind, type) and not params.is_set(name))
    if params.tensors and given.keys() >= set(unset):
        return inputs, {}
    example = next(iter(op.patterns.values())).first_call(params, rng)
    arrays = {name: value for name, value in example.items() if isinstance(value, np.ndarray)}
    return inputs or {name: Tensor(array.dtype.name, *array.shape) for name, array in arrays.items()}, example


def _fitted(name: str, array: Array, kind: Tensor | type, params: Signature, shapes: str) -> Any:
    """`array` as the op takes it: floats are rounded, integers must fit, and bytes are FP8 codes."""
    if not isinstance(kind, Tensor):
        if array.size != 1:
            raise InputError(f"{name} must be one number; the tensors are {shapes}")
        return kind(load(array.reshape(1))[0])
    shape, dtype = kind.shape(params.size_of), numpy_dtype(kind.dtype)
    if array.shape != shape and not array.size == math.prod(shape) == 1:
        raise InputError(f"{name} must have the shape {list(shape)}; the tensors are {shapes}")
    array, have, want = array.reshape(shape), array.dtype.name, dtype.name
    if have == want or (have == "uint8" and want in FP8_DTYPES):
        return array.view(dtype)
    if have in (*FLOAT_DTYPES, "float64") and want in FLOAT_DTYPES:
        return store(load(array), want, saturate=bool(np.isfinite(load(array)).all()))
    if array.dtype.kind in "iu" and dtype.kind in "iu" and np.array_equal(array.astype(dtype), array):
        return array.astype(dtype)
    raise InputError(f"{name} must be {want}, not {have}")
