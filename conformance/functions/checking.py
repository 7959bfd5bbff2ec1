"""One call on a user's own tensors, judged in this process."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch

from conformance.api import API_VERSION, Backend, Numerics, implements
from conformance.cases import Case, Task
from conformance.cases.precision import precision_class
from conformance.diagnosis.causes import diagnose
from conformance.engine import Outcome, Runner
from conformance.errors import InputError
from conformance.executors.in_process import InProcess
from conformance.executors.inspection import named_arguments
from conformance.functions.arguments import kernel_op, output_arrays, problem_of, signature_of
from conformance.judging.standard import Standard, checked_outputs
from conformance.judging.vacuity import check_vacuity
from conformance.op import Op, Problem, Refuted, Reply, Verdict


def _on(numerics: Numerics | None, problem: Problem) -> Numerics:
    if not isinstance(numerics, Numerics | None):
        raise InputError(f"numerics must be a Numerics, not {type(numerics).__name__}")
    return (numerics or Numerics()).on(str(vars(problem.params).get("dtype") or vars(problem.params).get("out_dtype")))


def _message(op: Op, verdict: Verdict) -> str:
    return f"{op.name}: " + "\n".join(filter(None, ["; ".join(map(str, verdict.shown)), verdict.measure.message]))


def what_is_wrong_with_output(name: str, output: Any, numerics: Numerics | None, given: Mapping[str, Any]) -> str:
    op = kernel_op(name)
    if not (arrays := output_arrays(output)):
        raise InputError(f"{op.name}: there is no output to judge")
    problem = problem_of(op, given, arrays)
    shaped = tuple(array.reshape(each.shape) for array, each in zip(arrays, op.outputs(problem), strict=True))
    try:
        outputs, numerics = checked_outputs(problem, Reply(shaped)), _on(numerics, problem)
    except Refuted as refuted:
        return f"{op.name}: {refuted.cause}"
    standard = Standard(numerics, has_class=bool(precision_class(numerics, op.name)))
    with np.errstate(all="ignore"):
        judgement = standard.judge(problem, outputs)
        if judgement.passed:
            return _message(op, vacuous) if (vacuous := check_vacuity(judgement, outputs, standard)) else ""
        return _message(
            op, Verdict(judgement.worst, diagnose(judgement, standard, None, problem.call, outputs, deep=True))
        )


def what_is_wrong_with_kernel(
    name: str, kernel: Callable[..., Any], numerics: Numerics | None, given: Mapping[str, Any]
) -> str:
    op = kernel_op(name)
    outcome = _examine(op, kernel, numerics, problem := problem_of(op, given), given)
    if outcome.verdict.measure.check == "contract" and (refitted := _by_its_outputs(op, kernel, problem, given)):
        outcome = _examine(op, kernel, numerics, refitted, given)
    if outcome.status in ("error", "gated", "unavailable"):
        raise InputError(f"{op.name} cannot be checked: {outcome.message}")
    return "" if outcome.passed else _message(op, outcome.verdict)


def _by_its_outputs(op: Op, kernel: Callable[..., Any], problem: Problem, given: Mapping[str, Any]) -> Problem | None:
    """A parameter that was not given, such as `out_dtype`, is what its results show, unless the kernel takes it."""
    if not set(passed := _passed(op, kernel, problem, given)) <= given.keys():
        return None
    copies = {name: value.clone() if torch.is_tensor(value) else copy(value) for name, value in given.items()}
    try:
        return problem_of(op, given, output_arrays(kernel(**{name: copies[name] for name in passed})))
    except InputError:
        return None


def _examine(
    op: Op, kernel: Callable[..., Any], numerics: Numerics | None, problem: Problem, given: Mapping[str, Any]
) -> Outcome:
    backend = _as_backend(op, kernel, _on(numerics, problem), problem, given)
    with InProcess() as here:
        (info,) = here.inspect([here.adopt(backend)])
        runner, case = Runner(here), Case(op.name, vars(problem.params), next(iter(op.patterns)))
        runner.advises = False  # that would call it on shapes which it has not claimed
        return runner.examine(Task(case, info, info.methods[0]), [problem], deep=True)


def _passed(op: Op, kernel: Callable[..., Any], problem: Problem, given: Mapping[str, Any]) -> list[str]:
    """It gets the arguments that it names. If it takes any, it gets those that are set."""
    signature = signature_of(op, kernel)
    named, takes_all = named_arguments(kernel) if signature else ({}, True)
    return [n for n in problem.arguments if n in named or (takes_all and given.get(n) is not None)]


def _as_backend(
    op: Op, kernel: Callable[..., Any], numerics: Numerics, problem: Problem, given: Mapping[str, Any]
) -> type[Backend]:
    passed = _passed(op, kernel, problem, given)
    tensors = [value for value in given.values() if torch.is_tensor(value)]
    devices = sorted({str(tensor.device) for tensor in tensors if tensor.ndim}, key=lambda device: device == "cpu")

    def method(self: Backend, **arguments: Any) -> Any:
        return kernel(**{name: arguments[name] for name in passed})

    settings = {"device": next(iter(devices), "cpu"), "arrays": "torch" if tensors else "numpy", "api": API_VERSION}
    return type("Kernel", (Backend,), {"kernel": implements(op.name, numerics=numerics)(method), **settings})
