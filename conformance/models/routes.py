"""The ways through a backend's kernels for one layer, and the choice among them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from conformance.cases import Declined
from conformance.formats import FLOAT_DTYPES
from conformance.models.architecture import Mixture, Product, floats
from conformance.models.kernels import Kernels
from conformance.models.mixtures import mixture_makers
from conformance.models.operands import Operand, Toolkit
from conformance.models.plan import Plan
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.schemes import Scheme

_T = TypeVar("_T")
_PRODUCTS = {"fp8": "scaled_mm", "int8": "scaled_mm", "mx": "mx_matmul", "nvfp4": "nvfp4_matmul"}
_BY_ROW_ALONE = ("intn", "affine", "nf4")


@dataclass
class Route:
    """One layer on one way.

    Attributes:
        way: `native` has a kernel form the product; `emulated` has kernels quantize and dequantize around torch's.
    """

    tools: Toolkit
    way: str
    name: str
    scheme: Scheme
    operand: Operand
    input_scale: float | None
    input_zero: int
    order: np.ndarray | None

    @classmethod
    def of(cls, tools: Toolkit, way: str, layer: Layer, scheme: Scheme) -> "Route":
        assert scheme.weight is not None
        if way == "native" and (activation := scheme.activation):
            if activation.family != scheme.weight.family or activation.family not in _PRODUCTS:
                raise Declined("unsupported", f"no op multiplies {scheme.weight} by {activation}")
            tools.kernels.require(_PRODUCTS[activation.family])  # to name it, and not its quantizer
        tools.kernels.layer, weights = layer.name, layer.read()
        if weights.spec is None:
            operand = tools.quantize(floats(weights.data).to(tools.kernels.host.device), scheme.weight)
        else:
            operand = tools.stored(weights, layer.shape)
        return cls(tools, way, layer.name, scheme, operand, weights.input_scale, weights.input_zero, weights.order)

    @cached_property
    def _dequantized(self) -> Tensor:
        return self.tools.dequantize(self.operand)

    def __call__(self, x: Tensor) -> Tensor:
        tools, spec = self.tools, self.scheme.activation
        tools.kernels.layer, x = self.name, x if self.order is None else x[:, self.order]
        if self.way == "emulated":
            weight = self._dequantized
            return (tools.round_trip(x, spec, self.input_scale, self.input_zero) if spec else x) @ weight.T
        if spec is None:
            return tools.apply(x, self.operand)
        return tools.multiply(tools.quantize(x, spec, self.input_scale, self.input_zero), self.operand)

    def weight(self) -> Tensor:
        """`W[N,K]` as the kernels see it: dequantized, or else multiplied by an identity matrix."""
        tools, spec = self.tools, self.scheme.activation
        tools.kernels.layer, k = self.name, self.operand.shape[1]
        if self.way == "emulated":
            values = self._dequantized
        else:
            identity = torch.eye(k, device=self.operand.data.device)
            if spec is None:
                values = tools.apply(identity, self.operand).T
            else:
                values = tools.multiply(tools.quantize(identity, spec, 1.0 if spec.static else None), self.operand).T
        return values if self.order is None else values[:, np.argsort(self.order)]


class KernelExecutor:
    """Runs a plan's quantized parts on a backend's kernels. Raises `Declined` with what they lack.

    Attributes:
        ways: How many layers go each way.
        weight_only: The layers that fell back to 16-bit activations.
    """

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        self.plan, self.kernels, self.device = plan, kernels, kernels.host.device
        self.ways, self.dtypes, self.weight_only = Counter[str](), set[str](), list[str]()
        self._kv_scales = plan.checkpoint.kv_scales()
        self._found: dict[Hashable, int] = {}

    def toolkits(self, *, fp8: bool = False) -> Iterator[Toolkit]:
        for dtype in dict.fromkeys([self.plan.checkpoint.dtype, "float32", *FLOAT_DTYPES]):
            yield from (Toolkit(self.kernels, dtype, fnuz) for fnuz in (False, True)[: 1 + fp8])

    def _layouts(self, layer: Layer, way: str, scheme: Scheme) -> list[bool]:
        """Whether its weights go `by_row`: each answer that some op takes, its own tool's first."""
        assert scheme.weight is not None
        family, is_alone = scheme.weight.family, way == "emulated" or not scheme.activation
        if not (scheme.weight.weight_format and is_alone) or self.plan.on_load(layer):
            return [False] * (family not in _BY_ROW_ALONE)
        if family == "int8":
            return [not scheme.activation or scheme.activation.family != "int8"]
        if family in _BY_ROW_ALONE or (way == "native" and family != "int4"):
            return [True]
        return [True, False] if layer.method == "gptq" else [False, True]

    def first(self, kind: Hashable, what: str, makers: Sequence[Callable[[], _T]], trial: Callable[[_T], object]) -> _T:
        """What the first maker gives whose `trial` the backend claims. The choice is kept for all of its `kind`."""
        if kind not in self._found:
            reasons: list[Declined] = []
            self.kernels.trying = True
            try:
                for index, make in enumerate(makers):
                    try:
                        trial(make())
                    except Declined as declined:
                        reasons.append(declined)
                    else:
                        self._found[kind] = index
                        break
                else:
                    raise _joined(what, reasons)
            finally:
                self.kernels.trying = False
        return makers[self._found[kind]]()

    def route(self, layer: Layer, *, weight_alone: bool = False) -> Route:
        """The layer's route: to compute with, or with `weight_alone` only to see its weight through."""
        scheme, asked = self.plan.scheme(layer), self.plan.route
        assert scheme.weight is not None
        fp8 = scheme.weight.family == "fp8"
        # Only an identity matrix that quantizes exactly shows the weights, so a dequantizer comes first for that.
        order = ("emulated", "native") if weight_alone and not asked else ("native", "emulated")
        ways = [(way, scheme) for way in order if asked in (None, way) or (asked == "weight_only" and way == "native")]
        if asked == "weight_only" and not fp8:
            ways.append(("emulated", scheme))
        if asked is None and scheme.activation and (fp8 or scheme.weight.family in ("int4", "intn")):
            ways.append(("native", replace(scheme, activation=None)))
        makers = [
            partial(Route.of, replace(toolkit, by_row=by_row), way, layer, its_scheme)
            for way, its_scheme in ways
            for by_row in self._layouts(layer, way, its_scheme)
            for toolkit in self.toolkits(fp8=scheme.weight.format == "e4m3fn")
        ]
        trial = Route.weight if weight_alone else lambda route: route(self.sample(layer, 2))
        route = self.first((scheme, layer.shape, weight_alone), str(scheme), makers, trial)
        fell_back = route.scheme != scheme
        self.weight_only += [layer.name] * fell_back
        self.ways["weight_only" if fell_back or asked == "weight_only" else route.way] += 1
        self.dtypes.add(route.tools.dtype)
        return route

    def sample(self, layer: Layer, rows: int) -> Tensor:
        """Made-up activations. Under a static scale they fill its range, and a few pass it."""
        x = np.random.default_rng(rows).standard_normal((rows, layer.shape[1]))
        spec = layer.scheme.activation
        if spec and spec.static and spec.family != "nvfp4":
            x *= min(self.plan.greatest_fused(layer, "input_scale") * spec.element.max / 3, 1e3)
        return torch.from_numpy(x).float().to(self.device)

    def product(self, layer: Layer) -> Product:
        if self.plan.scheme(layer).weight is not None:
            return self.route(layer)
        weight = floats(layer.read().data).to(self.device)
        return lambda x: x @ weight.T

    def weight(self, layer: Layer) -> Tensor:
        return self.route(layer, weight_alone=True).weight()

    def mixture(self, experts: Sequence[Sequence[Layer]]) -> Mixture | None:
        """In a whole model, only experts with 16-bit activations are fused, so that each layer keeps its own scales."""
        return None if self.plan.scheme(experts[0][0]).activation else self.fused(experts)

    def fused(self, experts: Sequence[Sequence[Layer]]) -> Mixture | None:
        """`awq_moe` or `moe`, where the experts fit one and the backend claims it."""
        first = experts[0][0]
        if self.plan.route == "emulated" or self.plan.on_load(first):
            return None
        ids = torch.arange(min(len(experts), 2), device=self.device).expand(2, -1)
        makers = mixture_makers(self.plan, list(self.toolkits()), experts)
        try:
            kind = (self.plan.scheme(first), first.shape, len(experts), len(makers))
            mixture = self.first(
                kind, "", makers, lambda run: run(self.sample(first, 2), ids, torch.ones_like(ids) / 2)
            )
        except Declined:
            return None
        self.ways["native"] += sum(map(len, experts))
        self.dtypes.add(mixture.tools.dtype)
        return mixture

    def cached(self, owner: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.kernels.layer, scales = owner, self._kv_scales.get(owner, (1.0, 1.0))
        makers = [partial(replace, toolkit) for toolkit in self.toolkits(fp8=True)]
        tools = self.first(k.shape[1:], "an FP8 KV cache", makers, lambda tools: tools.through_cache(k, v, scales))
        self.dtypes.add(tools.dtype)
        return tools.through_cache(k, v, scales)


def _joined(what: str, reasons: Sequence[Declined]) -> Declined:
    """One reason for each op, as it was first tried. A gate outranks a missing claim.

    It names no op, and so is the harness's own limit, if we have none for the first way.
    """
    if not reasons or not reasons[0].op:
        reasons = [declined for declined in reasons if not declined.op][:1] or [
            Declined("unsupported", "no op takes it")
        ]
    by_op: dict[str, Declined] = {}
    for declined in sorted(reasons, key=lambda declined: declined.status == "unsupported"):
        by_op.setdefault(declined.op, declined)
    telling = [declined for op, declined in by_op.items() if op not in ("", "fp8_to_fnuz")] or list(by_op.values())
    said = "; ".join(declined.reason for declined in telling)
    return Declined(telling[0].status, f"cannot run {what}: {said}", telling[0].op)
