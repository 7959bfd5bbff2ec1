"""Call a backend's kernels for the runner: within their claims, counted, and held to their own limits."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.cases.claims import Declined, Method
from conformance.diagnosis.examine import examine
from conformance.executors.host import Host
from conformance.executors.inspection import inspect_backend
from conformance.executors.tensors import to_numpy, to_torch, torch_dtype
from conformance.files import hub
from conformance.formats.dtypes import numpy_dtype, spelling_key
from conformance.gating import hardware, requires
from conformance.judging.standard import Standard
from conformance.op.base import Op, Problem
from conformance.op.calls import Refuted
from conformance.op.params import Params
from conformance.op.verdict import Finding, Verdict
from conformance.ops import get_op

# A whole model's run audits calls up to this size; the float64 reference of a larger one costs more than the run.
MOST_AUDITED_ELEMENTS = 1 << 22


class Kernels:
    """The first call of each kind and shape is audited: its arguments go through the op's own checks.

    Attributes:
        layer: The layer that calls are made for, to name in a failure.
        trying: Calls only show whether a route is claimed, so they are not counted.
        audit: The first audit that failed, or else the one nearest to its limit.
    """

    def __init__(self, host: Host, most_audited: float = MOST_AUDITED_ELEMENTS) -> None:
        self.host, self.layer, self.trying = host, "", False
        self.counts = Counter[str]()
        self.numerics: set[Numerics] = set()
        self.audit: Verdict | None = None
        self.audited: set[Hashable] = set()
        self._most_audited = most_audited
        self._info = inspect_backend(type(host.backend), "")
        self._chosen: dict[Hashable, tuple[Method, Params] | Declined] = {}

    def __call__(self, name: str, dimensions: Mapping[str, Any], **arguments: Any) -> tuple[Tensor, ...]:
        """A kernel's outputs. `dimensions` are the op's parameters that no argument states."""
        plain = {key: value if not isinstance(value, Tensor) else True for key, value in arguments.items()}
        signature = (name, *dimensions.items(), *plain.items())
        if signature not in self._chosen:
            self.require(name)
            self._chosen[signature] = self._choose(name, dimensions, plain)
        if isinstance(chosen := self._chosen[signature], Declined):
            raise chosen.with_traceback(None)
        method, params = chosen
        op = get_op(name)
        arguments = {key: arguments.get(key) for key in (*op.arguments, *op.optional)}
        kind = (
            method.key,
            *(item for item in vars(params).items() if item[0] != "m"),
            dimensions.get("m") == 1,
            self.trying,
        )
        if kind not in self.audited and op.elements(params) <= self._most_audited:
            self.audited.add(kind)
            self._audit(op, method, params, arguments)
        if not self.trying:
            self.counts[name] += 1
            self.numerics.add(method.numerics)
        try:
            return self._call(method, arguments)
        except Refuted as refuted:
            raise Refuted(refuted.check, f"{name} {refuted.cause}", f"{self.layer}: {refuted.detail}") from None

    def require(self, name: str) -> None:
        if not any(method.op == name for method in self._info.methods):
            raise Declined("unsupported", f"{name} is not implemented")

    def _choose(
        self, name: str, dimensions: Mapping[str, Any], plain: Mapping[str, Any]
    ) -> tuple[Method, Params] | Declined:
        """The first method that claims the call and that this machine allows."""
        op = get_op(name)
        values = {key: param.default for key, param in op.parameters.items()}
        values |= {op.optional[key]: value for key, value in plain.items() if key in op.optional and value is not None}
        values |= {key: value for key, value in plain.items() if key in op.arguments and key in values}
        values |= {
            key: spelling_key(value) if key == "dtype" else value for key, value in dimensions.items() if key in values
        }
        params = Params(**values)
        methods, reason = self._info.claiming(name, params)
        declined = Declined("unsupported", f"{name}: {reason}")
        for method in methods:
            unmet = requires.parse(method.requires).unmet(self._facts, self) if method.requires else None
            if unmet is None:
                return method, params
            declined = Declined(unmet.status, f"{name} {unmet.reason}")
        return declined

    @cached_property
    def _facts(self) -> dict[str, Any]:
        gpus = tuple(map(hardware.gpu_from_torch, self.host.gpus() if hardware.gpu_driver() else []))
        own = dict(self.host.guarded("facts", self.host.backend.facts) or {})
        return hardware.this_host(gpus).facts() | own | {f"{self._info.name}.{name}": own[name] for name in own}

    def missing_symbol(self, name: str) -> str | None:
        return self.host.missing_symbol(name)

    def missing_repo(self, repo: str) -> str | None:
        return hub.missing_repo(repo)

    def _call(self, method: Method, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
        host, given = self.host, dict(arguments)
        on_host = host.backend.arrays == "numpy"
        for key, value in arguments.items():
            if isinstance(value, Tensor):
                given[key] = to_numpy(value.contiguous()) if on_host else value.contiguous()
            elif key == "out_dtype":
                given[key] = numpy_dtype(value) if on_host else torch_dtype(value)
        result = host.guarded("", host.prepared(method.key, given))
        host.synchronize()
        items = result if isinstance(result, tuple | list) else [result]
        if all(isinstance(item, Tensor) for item in items):
            return tuple(item.to(host.device, copy=True) for item in items)  # a kernel may reuse its buffer
        return tuple(to_torch(array).to(host.device) for array in host.outputs(result))

    def _audit(self, op: Op, method: Method, params: Params, arguments: Mapping[str, Any]) -> None:
        tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
        if (self.audit and not self.audit.measure.passed) or not all(map(_is_finite, tensors.values())):
            return
        arrays = {key: np.array(to_numpy(value.contiguous())) for key, value in tensors.items()}
        problem = Problem(op, params, {**arguments, **arrays}, dense=False)
        verdict = examine(
            problem, lambda call: self.host.call(method.key, call), Standard(method.numerics), relations=False
        )
        measure = replace(verdict.measure, message=f"{self.layer}: {verdict.measure.message}")
        findings = [Finding(f"{op.name} is wrong on the model's own data"), *verdict.findings]
        if not measure.passed and measure.check in ("contract", "exception"):
            raise Refuted(measure.check, f"{op.name} {findings[-1]}", measure.message)
        if self.audit is None or measure.share > self.audit.measure.share:
            self.audit = Verdict(replace(measure, check=f"{op.name} {measure.check}"), findings)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.element_size() == 1 or bool(torch.isfinite(tensor).all())
