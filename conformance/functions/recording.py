"""Watch a kernel inside a live model, and pick the calls that are to be stored."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from conformance.errors import InputError
from conformance.functions.arguments import (
    kernel_op,
    output_arrays,
    parsed,
    problem_of,
    require_inputs,
    require_known,
    signature_of,
)
from conformance.functions.recorded import Full, Recorded
from conformance.op import Op, Problem

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
_F = TypeVar("_F", bound=Callable[..., Any])


def _never_compiled(function: _F) -> _F:
    """Where torch.compile gives up on the wrapper, it would still try each function that the wrapper calls."""
    return torch.compiler.disable(function)


def _run_while_compiling(function: _F) -> _F:
    """It runs once, as the model is traced, and leaves no break in the graph."""
    return torch.compiler.assume_constant_result(function)


def recording(
    name: str,
    kernel: Callable[..., Any],
    folder: str | os.PathLike[str],
    max_call_bytes: int,
    max_total_bytes: int,
    parameters: Mapping[str, Any],
) -> Callable[..., Any]:
    op = kernel_op(name)
    for keyword, limit in {"max_call_bytes": max_call_bytes, "max_total_bytes": max_total_bytes}.items():
        if not (isinstance(limit, int | float) and limit > 0):
            raise InputError(f"{keyword} must be a number of bytes above 0, not {limit!r}")
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"the folder must be a path, not {type(folder).__name__}")
    binding = _Binding(op, kernel.forward if isinstance(kernel, torch.nn.Module) else kernel, parameters)
    recorder = _Recorder(binding, Recorded(Path(folder).expanduser().absolute(), max_total_bytes), max_call_bytes)

    @_run_while_compiling
    def say_compiled() -> None:
        recorder.say("compiled", "calls under torch.compile are left out; run the model eagerly to record them")

    @functools.wraps(kernel, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            say_compiled()
            return kernel(*args, **kwargs)
        if (call := recorder.copied(args, kwargs)) is None:
            return kernel(*args, **kwargs)
        try:
            result = kernel(*args, **kwargs)
        except Exception:
            recorder.store(call.problem)
            raise
        recorder.store(recorder.as_answered(call, result))
        return result

    return wrapper


class _Binding:
    """From the way that a kernel is called to the op's arguments by their names."""

    def __init__(self, op: Op, kernel: Callable[..., Any], parameters: Mapping[str, Any]) -> None:
        self.op, self.parameters = op, parameters
        self.signature = signature_of(op, kernel) or _ANY_ARGUMENTS
        self.order, self.inputs = (*op.arguments, *op.optional), op.bind().inputs()
        require_known(op, parameters)
        parsed(op, {name: value for name, value in parameters.items() if name not in self.inputs})
        own = self.signature.parameters.values()
        self.defaults = {each.name: each.default for each in own if each.default is not each.empty}
        if not any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in own):
            require_inputs(op, [*self.signature.parameters, *parameters])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Also gives the names of the kernel's own options that are set. `*args` are in the op's order."""
        passed = dict[str, Any]()
        for name, value in self.signature.bind(*args, **kwargs).arguments.items():
            match self.signature.parameters[name].kind:
                case inspect.Parameter.VAR_POSITIONAL:
                    passed |= zip([each for each in self.order if each not in passed], value, strict=False)
                case inspect.Parameter.VAR_KEYWORD:
                    require_known(self.op, value)
                    passed |= value
                case _:
                    passed[name] = value
        passed = {name: value for name, value in passed.items() if name != "self"}
        given = {**self.defaults, **passed}
        given |= {name: value for name, value in self.parameters.items() if given.get(name) is None}
        known = {*self.order, *self.parameters}
        options = [name for name, value in passed.items() if name not in known and value is not self.defaults.get(name)]
        return {name: value for name, value in given.items() if name in known and value is not None}, options


@dataclass(frozen=True)
class _Call:
    """A copy of a call's arguments, and those of the plain ones that it stated."""

    problem: Problem
    stated: Mapping[str, Any]


class _Recorder:
    """Threads share it without a lock: at worst two copy the same call, and the folder takes only one."""

    def __init__(self, binding: _Binding, recorded: Recorded, max_call_bytes: int) -> None:
        self.op, self.binding, self.recorded, self.max_call_bytes = binding.op, binding, recorded, max_call_bytes
        self._tensors = binding.op.bind().input_tensors
        self._seen: set[Hashable] = set()
        self._said: dict[str, object] = {}

    def say(self, topic: str, message: str) -> None:
        """Once for each topic."""
        if self._said.setdefault(topic, mine := object()) is mine:
            warnings.warn(f"recording {self.op.name} in {self.recorded.folder}: {message}", stacklevel=2)

    @_never_compiled
    def copied(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Call | None:
        """None for a call that is not to be stored. One like an earlier call reads no tensor's values."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            self.say("traced", "calls under torch.jit.trace are left out")
            return None
        given, options = self.binding.bind(args, kwargs)
        for name in options:
            self.say(f"option {name}", f"{name} is left out, since the op has no such argument")
        if not all(map(_has_values, given.values())):
            self.say("no values", "calls on tensors without values of their own, such as meta tensors, are left out")
            return None
        key = frozenset((name, _kind(value, name in self._tensors)) for name, value in given.items())
        if key in self._seen:
            return None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.say("captured", "calls in a CUDA graph are left out, unless their shapes also come outside one")
            return None
        if (size := sum(getattr(value, "nbytes", 0) for value in given.values())) > self.max_call_bytes:
            limit = f"max_call_bytes={self.max_call_bytes:,}"
            self.say("large", f"calls over {limit} are left out; the first has {size:,} bytes: {_shapes(given)}")
            return None
        call = _Call(problem_of(self.op, given), {k: v for k, v in given.items() if k not in self.binding.inputs})
        self._seen.add(key)
        return call

    @_never_compiled
    def as_answered(self, call: _Call, result: Any) -> Problem:
        """A parameter that the arguments leave open, such as `out_dtype`, is what the result shows."""
        problem = call.problem
        copies = {name: problem.arguments[name] for name in self.binding.inputs}
        written = [copies[name] for name in problem.params.in_place if copies[name] is not None]
        try:
            outputs = output_arrays(result)
            outputs += written if len(outputs) != len(self.op.outputs(problem)) else []
            return replace(problem_of(self.op, {**call.stated, **copies}, outputs), layouts=problem.layouts)
        except InputError as error:
            cause = str(error).partition("\n")[0].removeprefix(f"{self.op.name}: ")
            self.say("result", f"a result does not fit the op, so what its call leaves open is the default: {cause}")
            return problem

    @_never_compiled
    def store(self, problem: Problem) -> None:
        try:
            self.recorded.add(problem)
        except Full:
            limit, first = f"max_total_bytes={self.recorded.max_bytes:,}", _shapes(problem.arguments)
            self.say("full", f"calls that would bring the folder over {limit} are left out; the first is {first}")
        except (InputError, OSError) as error:
            self.say("unwritable", f"calls that cannot be written are left out: {error}")


def _has_values(value: Any) -> bool:
    """False for meta and fake tensors, and for those inside `torch.vmap`."""
    try:
        return not torch.is_tensor(value) or value.untyped_storage().device.type != "meta"
    except NotImplementedError:
        return False


def _kind(value: Any, is_tensor: bool) -> Hashable:
    """What tells calls apart. A number or a list may stand for a tensor, whose values do not count."""
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        return tuple(value.shape), value.dtype
    return np.shape(value) if is_tensor else repr(value)


def _shapes(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}{list(value.shape)}" for name, value in arguments.items() if hasattr(value, "shape"))
