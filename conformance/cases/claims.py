"""What a backend claims, as plain data, and whether that covers a case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance.api import Numerics
from conformance.files.results import Status
from conformance.gating import where
from conformance.op import Op
from conformance.op.signature import LAYOUT_CLAIMS, Signature
from conformance.ops import all_ops, get_op
from conformance.ops.models import ModelOp

LAYOUTS = ("contiguous", "strided", "unaligned")
KERNELS_KEY = -1


@dataclass(frozen=True)
class Method:
    """One implementation of one op.

    Attributes:
        key: Its place among the backend's methods.
        claims: The allowed values of each parameter that is narrowed.
        accepts: The op's arguments that it, or its `prepare`, names.
        padding: The arguments after which it may read, each with the bytes.
    """

    key: int
    name: str
    op: str
    claims: Mapping[str, tuple[Any, ...]]
    accepts: frozenset[str]
    numerics: Numerics
    requires: str | None = None
    where: str | None = None
    layouts: tuple[str, ...] = LAYOUTS
    padding: tuple[tuple[str, int], ...] = ()
    returns_workspace: bool = False

    def refusal(self, params: Signature) -> str | None:
        """Why these parameters are not claimed, or None if they are. Unset ones are claimed."""
        return self.unclaimed_value(params) or self._unclaimed_use(params)

    def unclaimed_value(self, params: Signature) -> str | None:
        for name, allowed in self.claims.items():
            value = getattr(params, name)
            if value is not None and value not in allowed:
                return f"{name} {value} is not claimed"
            if value is None and value not in allowed and name in params.fields and params.is_exclusive(name):
                return f"only {name}{''.join(f' {each}' for each in allowed if each is not True)} is claimed"
        return None

    def _unclaimed_use(self, params: Signature) -> str | None:
        op = get_op(self.op)
        for argument in op.needs(params):
            if argument not in self.accepts:
                return f"{self.name} takes no argument {argument}"
        layout = LAYOUT_CLAIMS.get(params.layout or "", "contiguous")
        if layout not in self.layouts:
            return f"{layout} input is not claimed"
        if self.where and not where.holds(self.where, op.dimensions(params)):
            return f"claimed only where {self.where}"
        return None


@dataclass(frozen=True)
class BackendInfo:
    """All that the harness knows of a backend without starting it.

    Attributes:
        spec: What `--backend` was given.
        has_facts: It has hardware facts of its own, so its gates need its worker.
    """

    spec: str
    name: str
    methods: tuple[Method, ...]
    device: str = "cpu"
    api: int = 1
    max_workers: int | None = None
    staged: bool = False
    has_facts: bool = False
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_given_cuda(self) -> bool:
        """Whether its arguments are CUDA tensors, so that it meets torch's streams and graphs."""
        return self.device.startswith("cuda") and not self.staged

    def claiming(self, op: str, params: Signature) -> tuple[list[Method], str]:
        """The methods that claim a case, each name once; or else none, and the reason."""
        methods = [method for method in self.methods if method.op == op]
        if not methods and isinstance(get_op(op), ModelOp):
            return self._through_kernels(op, params)
        refusals = [(method, method.refusal(params)) for method in methods]
        claiming = {method.name: method for method, refusal in reversed(refusals) if refusal is None}
        if claiming:
            return sorted(claiming.values(), key=lambda method: method.key), ""
        # Where some method is for this format and dtype, the others' reasons would only mislead.
        nearest = [pair for pair in refusals if not pair[0].unclaimed_value(params)] or refusals
        return [], "; ".join(dict.fromkeys(str(refusal) for _, refusal in nearest)) or f"{op} is not implemented"

    def _through_kernels(self, op: str, params: Signature) -> tuple[list[Method], str]:
        """Whether its kernels serve the checkpoint's schemes shows only when the case runs."""
        useful = [name for name, each in all_ops().items() if each.runs_layers]
        if not any(method.op in useful for method in self.methods):
            return [], f"{op} is not implemented, nor a kernel for a model's layers: {', '.join(useful)}"
        if (getattr(params, "tensor_parallel_size", None) or 1) > 1:
            return [], "the runner over a backend's kernels uses one device"
        if (model := getattr(params, "model", None)) not in (None, "hf"):
            return [], f"the runner over a backend's kernels is no lm_eval model of the type {model}"
        return [through_kernels(get_op(op))], ""


def through_kernels(op: Op) -> Method:
    """The method that stands for the harness's runner over a backend's kernels."""
    return Method(KERNELS_KEY, "kernels", op.name, {}, frozenset(op.optional), Numerics())


class Declined(Exception):
    """A case is not the backend's to run here. `op` is the kernel that a model lacks, if that is why."""

    def __init__(self, status: Status, reason: str, op: str = "") -> None:
        super().__init__(status, reason, op)
        self.status, self.reason, self.op = status, reason, op
