"""From a user's own arguments to a problem: the op's parameters are those under which the tensors fit."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from conformance.errors import InputError, suggest
from conformance.executors.tensors import to_numpy
from conformance.formats import Array, load
from conformance.op import Op, Problem
from conformance.op.signature import Param, Signature, Tensor
from conformance.ops import get_op
from conformance.ops.models import ModelOp

# Rounding errors are taken to be independent on a tensor whose values, and whose rows, repeat less than this.
_MOST_REPEATS, _MOST_SMOOTHNESS, _SAMPLED = 0.5, 0.9, 256


def kernel_op(name: str) -> Op:
    if not isinstance(name, str):
        raise InputError(f"the first argument is the name of an op, not {type(name).__name__}")
    if isinstance(op := get_op(name), ModelOp) or not op.bind().tensors:
        raise InputError(f"{name} has no signature of tensors; give it a Backend, and use conformance.run")
    return op


def signature_of(op: Op, kernel: Callable[..., Any]) -> inspect.Signature | None:
    """That of a kernel which needs only arguments of the op. A compiled function may have none."""
    if not callable(kernel):
        raise InputError(f"the kernel must be a function, not {type(kernel).__name__}; for a result, use assert_output")
    try:
        signature = inspect.signature(kernel)
    except ValueError:
        return None
    known = (*op.arguments, *op.optional)
    for name, each in signature.parameters.items():
        is_needed = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_needed and name not in (*known, "self"):
            raise InputError(f"the kernel needs {name!r}, which {op.name} lacks; {suggest(name, known)}")
    return signature


def require_known(op: Op, names: Iterable[str]) -> None:
    known = (*op.arguments, *op.optional)
    for name in set(names) - {*known, *op.signature.fields}:
        raise InputError(f"{op.name} has no argument {name!r}; it takes {', '.join(known)}")


def require_inputs(op: Op, names: Iterable[str]) -> None:
    """Those that every call has must be among the `names`."""
    needed = op.bind().inputs().keys() - op.signature.switches - set(names)
    if missing := [name for name in op.arguments if name in needed]:
        raise InputError(f"{op.name} also needs {', '.join(missing)}")


def parsed(op: Op, plain: Mapping[str, Any]) -> dict[str, Any]:
    return {name: op.parameters[name].parse(_plain(value)) for name, value in plain.items()}


def as_array(name: str, value: Any) -> Array:
    """A copy on the host."""
    if not (isinstance(value, np.ndarray | np.generic | torch.Tensor) or hasattr(value, "__dlpack__")):
        raise InputError(f"{name} must be a torch tensor or a numpy array, not {type(value).__name__}")
    try:
        is_numpy = isinstance(value, np.ndarray | np.generic)
        return np.array(
            value if is_numpy else to_numpy(value if torch.is_tensor(value) else from_dlpack(value)), order="C"
        )
    except (RuntimeError, TypeError, KeyError, ValueError) as error:
        raise InputError(f"{name} cannot be read as a tensor of numbers: {error}") from None


def output_arrays(output: Any) -> list[Array]:
    """Of a kernel's result. None stands for an output that this call does not have."""
    items = output if isinstance(output, tuple | list) else [output]
    return [as_array("the output", each) for each in items if each is not None]


def problem_of(op: Op, given: Mapping[str, Any], outputs: Sequence[Array] = ()) -> Problem:
    """What is left out of the plain arguments is worked out from the tensors, `outputs` included, or is the default."""
    known, declared = (*op.arguments, *op.optional), op.bind().inputs()
    require_known(op, given)
    given = {name: value for name, value in given.items() if value is not None}
    require_inputs(op, given)
    stated = parsed(op, {name: value for name, value in given.items() if name not in declared})
    inputs = {name: value for name, value in given.items() if name in declared}
    arrays = {
        name: as_array(name, value) for name, value in inputs.items() if not isinstance(value, int | float | list)
    }
    arrays |= {name: np.array(value, np.int32) for name, value in inputs.items() if isinstance(value, list)}
    arrays |= {name: np.array(value) for name, value in inputs.items() if name not in arrays}
    switches = (op.parameters.get(op.optional[name]) for name in arrays.keys() & op.optional.keys())
    # Any lengths give such an argument its place, until its own are read.
    flags = op.stated_by(arrays) | {param.name: (1,) for param in switches if param and param.kind == "lengths"}
    fits = [
        (*_fitted(op, op.bind(guess | flags | stated), arrays, outputs), guess)
        for guess in _guesses(op, arrays, stated)
    ]
    mistakes, params, fitted, guess = min(fits, key=lambda fit: sum(weight for weight, _ in fit[0]))
    if mistakes:
        shapes = "".join(f"\n  {name}{_axes(params, name)} is {_described(array)}" for name, array in arrays.items())
        raise InputError(f"{op.name}: {max(mistakes, key=lambda each: each[0])[1]}{shapes}")
    for name in (name for name in guess if op.parameters[name].argument and guess[name] != op.parameters[name].default):
        rivals = dict.fromkeys(str(other[name]) for wrong, _, _, other in fits if not wrong)
        if len(rivals) > 1 and op.parameters[name].kind == "choice" and name != "granularity":
            raise InputError(f"{op.name} also needs {name}: the tensors fit {', '.join(rivals)}")
    for name in (name for name, value in stated.items() if getattr(params, name) != value):
        raise InputError(f"{op.name}: {name} is {stated[name]}, but the tensors have {getattr(params, name)}")
    arguments = {
        name: fitted.get(name, getattr(params, name, None) if name not in declared else None) for name in known
    }
    problem = Problem(op, params, arguments, dense=False)
    layouts = {name: layout for name, value in inputs.items() if (layout := _layout(value))}
    return replace(problem, dense=_is_dense(problem), layouts=layouts or None)


def _plain(value: Any) -> Any:
    """A name for a dtype."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def _guesses(op: Op, arrays: Mapping[str, Array], stated: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Values for the parameters that are not given and that shapes or dtypes can show, the defaults first."""
    lengths = {length for array in arrays.values() for length in array.shape if length}
    ratios = sorted(
        {whole * per // part for whole in lengths for part in lengths for per in (1, 2) if whole % part == 0}
    )

    def values(param: Param) -> Sequence[Any]:
        if param.kind == "count":
            return ratios if param.name == "group_size" else sorted(lengths) * (param.name in ("topk", "page_size"))
        return param.choices if param.kind == "choice" else [True] * (param.kind == "flag" and param.argument)

    free = [param for param in op.params if param.name not in stated and param.claimable and param.guessed]
    domains = [dict.fromkeys([param.default, *values(param)]) for param in free]
    return (dict(zip((param.name for param in free), each, strict=True)) for each in itertools.product(*domains))


def _fitted(
    op: Op, p: Signature, arrays: Mapping[str, Array], outputs: Sequence[Array]
) -> tuple[list[tuple[float, str]], Signature, dict[str, Any]]:
    """The mistakes, each with a weight; the parameters with the tensors' sizes; and the op's form of the arguments."""
    if broken := [(100.0, reason) for reason in _broken_at_any_size(p)]:
        return broken, p, {}
    wanted, fitted = p.inputs(), dict[str, Any]()
    for name, array in arrays.items():
        if (tensor := wanted[name]) is None:
            return [(50.0, f"{name} has no place beside {_settings(op, p)}")], p, {}
        if isinstance(tensor, Tensor) and array.ndim != len(tensor.lengths) and array.size != 1:
            return [(20.0, f"{name} must have {len(tensor.lengths)} axes, not the shape {list(array.shape)}")], p, {}
        if not isinstance(tensor, Tensor):
            if array.size != 1:
                return [(20.0, f"{name} must be one number, not of the shape {list(array.shape)}")], p, {}
            fitted[name] = tensor(load(array.reshape(1))[0])
    tensors = {name: array for name, array in arrays.items() if name not in fitted}
    try:
        p = p.changed(**p.read(dict.fromkeys(wanted) | tensors))
    except (KeyError, ValueError):
        return [(20.0, f"the shapes of {', '.join(tensors)} do not fit its signature")], p, {}
    mistakes = [(0.5, reason) for _, reason in op.objections(p, "")]
    for name, tensor in p.input_tensors.items():
        if name not in tensors:
            mistakes.append((30.0, f"{name} is missing, which goes with {_settings(op, p)}"))
            continue
        array, shape = tensors[name], tensor.shape(p.size_of)
        if array.size == 1 == np.prod(shape):
            array = array.reshape(shape).astype(
                tensor.dtype if array.dtype.name in ("float64", "int64") else array.dtype
            )
        fitted[name] = array
        mistakes += _misfits(name, array, tensor.dtype, shape, 2.0)
        if (
            tensor.indexes
            and array.size
            and not mistakes
            and array.max() >= (count := fitted.get(tensor.indexes) or p.size_of(tensor.indexes))
        ):
            mistakes.append((0.5, f"{name} holds {array.max()}, and there are {count} {tensor.indexes}"))
        if tensor.splits and array.size and not mistakes and array.max() > (length := getattr(p, tensor.splits)):
            mistakes.append((0.5, f"{name} holds {array.max()}, and {tensor.splits} is {length}"))
    if outputs and not mistakes:
        expected = op.outputs(Problem(op, p, fitted, dense=False))
        if len(expected) != len(outputs):
            mistakes.append(
                (0.4, f"it returns {', '.join(each.name for each in expected)}, not {len(outputs)} tensors")
            )
        for each, got in zip(expected, outputs, strict=False):
            mistakes += _misfits(
                each.name,
                got.reshape(each.shape) if got.size == 1 == np.prod(each.shape) else got,
                each.dtype,
                each.shape,
                0.1,
            )
    return mistakes, p, fitted


def _broken_at_any_size(p: Signature) -> list[str]:
    """`p` still has the default sizes, so a rule on those must wait for the tensors' own."""
    sizes = (name for name, param in p.fields.items() if param.from_source and param.kind != "choice")
    try:
        return [reason for _, reason in p.changed(**dict.fromkeys(sizes)).rules()]
    except TypeError:  # an extension's rules need not allow for unknown sizes
        return [reason for _, reason in p.rules()]


def _misfits(name: str, array: Array, dtype: str, shape: tuple[int, ...], weight: float) -> list[tuple[float, str]]:
    if (array.dtype.name, array.shape) == (dtype, shape):
        return []
    if array.shape == shape:
        return [(weight, f"{name} cannot be {array.dtype.name} here; {dtype} would fit")]
    count = (array.dtype.name != dtype) + (array.shape != shape)
    return [(weight * count, f"{name} must be {dtype}{list(shape)}, not {_described(array)}")]


def _axes(p: Signature, name: str) -> str:
    tensor = p.input_tensors.get(name)
    return f"[{', '.join(map(str, tensor.lengths))}]" if tensor and list(tensor.extents) else ""


def _described(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _settings(op: Op, p: Signature) -> str:
    plain = [f"{param.name}={value!r}" for param in op.params if param.argument and (value := getattr(p, param.name))]
    return ", ".join(plain) or "the other arguments"


def _layout(value: Any) -> str | None:
    """The kind of strides that its guarded copy is to have."""
    if isinstance(value, np.ndarray):
        strides, is_dense = [stride // value.itemsize for stride in value.strides], value.flags.c_contiguous
    elif torch.is_tensor(value):
        strides, is_dense = list(value.stride()), value.is_contiguous()
    else:
        return None
    if is_dense or min(strides) <= 0:
        return None
    return "sliced" if strides[-1] == 1 else "transposed" if strides[-2:-1] == [1] else "stepped"


def _is_dense(problem: Problem) -> bool:
    """Whether its operands look random. Constant, smooth or repeated ones are held to the worst-case limits."""
    tensors = problem.params.input_tensors.items()
    operands = [problem.arguments[name] for name, t in tensors if not (t.is_scale or t.is_added or t.indexes)]
    matrices = [each for each in operands if each.ndim > 1 and each.shape[-1] >= 8]
    return next(iter(problem.op.patterns.values())).dense and bool(matrices) and all(map(_looks_random, matrices))


@np.errstate(all="ignore")
def _looks_random(array: Array) -> bool:
    rows = array.reshape(-1, array.shape[-1])
    values = np.nan_to_num(load(rows[:: max(len(rows) // _SAMPLED, 1)]))
    values = values[values.any(axis=1)]
    if not values.size or len(np.unique(values, axis=0)) < _MOST_REPEATS * len(values):
        return False
    counts, centred = np.unique(values[values != 0], return_counts=True)[1], values - values.mean(axis=1, keepdims=True)
    smoothness = abs(np.vdot(centred[:, 1:], centred[:, :-1])) / (np.vdot(centred, centred) or 1e-300)
    return bool(counts.max() < _MOST_REPEATS * counts.sum() and centred.any() and smoothness < _MOST_SMOOTHNESS)
