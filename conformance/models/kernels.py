"""Call a backend's kernels for the runner: within their claims, counted, and held to their own limits."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.cases import Declined, Method
from conformance.executors.gate import Gate
from conformance.executors.host import Host
from conformance.executors.in_process import InProcess
from conformance.executors.inspection import inspect_backend
from conformance.executors.tensors import to_numpy
from conformance.judging.standard import Standard
from conformance.models.windows import examine_by_windows
from conformance.op import Finding, Op, Problem, Refuted, Verdict
from conformance.op.signature import Signature
from conformance.ops import get_op

# A whole model's run audits calls up to this size; the float64 reference of a larger one costs more than the run.
MOST_AUDITED_ELEMENTS = 1 << 22


@cache
def _gate() -> Gate:
    return Gate(InProcess())


class Kernels:
    """The first call of each kind and shape is audited: its arguments go through the op's own checks.

    Attributes:
        layer: The layer that calls are made for, to name in a failure.
        trying: Calls only show whether a route is claimed, so they are not counted.
        audit: The first audit that failed, or else the one nearest to its limit.
        fnuz: Whether a call was in e4m3fnuz.
    """

    def __init__(self, host: Host, most_audited: float = MOST_AUDITED_ELEMENTS) -> None:
        self.host, self.layer, self.trying = host, "", False
        self.counts, self.fnuz = Counter[str](), False
        self.numerics: set[Numerics] = set()
        self.audit: Verdict | None = None
        self.audited: set[Hashable] = set()
        self._most_audited = most_audited
        self._info = inspect_backend(type(host.backend), "")
        self._chosen: dict[Hashable, tuple[Method, Signature] | Declined] = {}

    def __call__(self, name: str, **given: Any) -> tuple[Tensor, ...]:
        """A kernel's outputs. Of `given` it takes its arguments and its parameters; the tensors give the axes."""
        op = get_op(name)
        call = (name, *((key, getattr(value, "shape", value)) for key, value in given.items()))
        if call not in self._chosen:
            self.require(name)
            self._chosen[call] = self._choose(op, given)
        if isinstance(chosen := self._chosen[call], Declined):
            raise chosen.with_traceback(None)
        method, params = chosen
        arguments = {key: given.get(key) for key in (*op.arguments, *op.optional)}
        kind = (method.key, *vars(params.changed(m=params.size_of("m") == 1)).items(), self.trying)
        if kind not in self.audited and op.elements(params) <= self._most_audited:
            self.audited.add(kind)
            self._audit(op, method, params, arguments)
        if not self.trying:
            self.counts[name] += 1
            self.numerics.add(method.numerics)
            self.fnuz |= given.get("format") == "e4m3fnuz"
        try:
            return self._call(method, arguments)
        except Refuted as refuted:
            raise Refuted(refuted.check, f"{name} {refuted.cause}", f"{self.layer}: {refuted.detail}") from None

    def require(self, name: str) -> None:
        if not any(method.op == name for method in self._info.methods):
            raise Declined("unsupported", f"{name} is not implemented", name)

    def _choose(self, op: Op, given: Mapping[str, Any]) -> tuple[Method, Signature] | Declined:
        """The first method that claims the call and that this machine allows."""
        name, params = op.name, op.bind({key: given[key] for key in given.keys() & op.parameters.keys()})
        try:
            params = params.changed(**op.stated_by(given), **op.read_dimensions(given))
        except KeyError:  # from a quantizer whose call was too large to audit
            raise Refuted("contract", f"an output that {name} is to take has the wrong shape", self.layer) from None
        methods, reason = self._info.claiming(name, params)
        declined = Declined("unsupported", f"{name}: {reason}", name)
        for method in methods:
            if (unmet := _gate().unmet([method.requires], self.host.facts)) is None:
                return method, params
            declined = Declined(unmet.status, f"{name} {unmet.reason}", name)
        return declined

    def _call(self, method: Method, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
        given = {key: value.contiguous() if isinstance(value, Tensor) else value for key, value in arguments.items()}
        outputs = self.host.run(method.key, given)
        return tuple(output.to(self.host.device, copy=True) for output in outputs)  # a kernel may reuse its buffer

    def _audit(self, op: Op, method: Method, params: Signature, arguments: Mapping[str, Any]) -> None:
        tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
        if (self.audit and not self.audit.measure.passed) or not all(map(_is_finite, tensors.values())):
            return
        arrays = {key: np.array(to_numpy(value.contiguous())) for key, value in tensors.items()}
        problem = Problem(op, params, {**arguments, **arrays}, dense=False)
        verdict = examine_by_windows(problem, partial(self.host.call, method.key), Standard(method.numerics))
        measure = replace(verdict.measure, message=f"{self.layer}: {verdict.measure.message}")
        findings = [Finding(f"{op.name} is wrong on the model's own data"), *verdict.findings]
        if not measure.passed and measure.check in ("contract", "exception"):
            raise Refuted(measure.check, f"{op.name} {findings[-1]}", measure.message)
        if self.audit is None or measure.share > self.audit.measure.share:
            self.audit = Verdict(replace(measure, check=f"{op.name} {measure.check}"), findings)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.element_size() == 1 or bool(torch.isfinite(tensor).all())
