"""The ops on one AWQ layer: `awq_dequant`, `awq_matmul` and, with a layer for each expert, `awq_expert_matmul`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Arithmetic, Estimate
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights, dot
from conformance.formats import Array
from conformance.formats.dtypes import float_format, load, store
from conformance.op.base import Comparison, Hypothesis, Op, Output, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import Params, dimension
from conformance.op.relations import Relation, permuted
from conformance.ops.awq import layers, routing
from conformance.ops.awq.layers import Layer
from conformance.ops.common import data, product_inputs, scaled_product
from conformance.ops.common.decoder import Decoder
from conformance.ops.common.product_model import LOOSER, dropped_terms, expected_result
from conformance.references.numpy import awq

NAMES = ("weight", "scales", "zeros")
_LAYER = (dimension("n", 128), dimension("k", 256))


def _real_layer(p: Params, tensor: Stored) -> Layer:
    w = data.as_matrix(tensor, (p.n, p.k), (8, max(p.group_size, 1)))
    p.n, p.k = w.shape
    return layers.quantized(p, w.T)


def _layer_dimensions(arguments: Arguments) -> dict[str, int]:
    return {"n": arguments["scales"].shape[-1], "k": arguments["weight"].shape[-2]}


def _every_scale(p: Params, rng: Rng) -> Arguments:
    """Any codes and zero points, under scales from float16's subnormals to its overflow."""
    layer = layers.random(p, rng, (p.k, p.n), 1)
    scales = rng.uniform(1, 2, layer.scales.shape) * data.powers_of_two(rng, layer.scales.shape, -22, 11)
    return layer._replace(scales=store(scales, p.dtype)).named(NAMES)


class AwqDequant(Decoder):
    name = "awq_dequant"
    params = (layers.GROUP_SIZE, layers.DTYPE, *_LAYER)
    arguments = (*NAMES, "group_size")
    patterns = {
        "normal": Pattern(lambda p, rng: layers.random(p, rng, (p.k, p.n), 1).named(NAMES)),
        "every_scale": Pattern(_every_scale),
    }
    laid_out = ("scales", "weight", "zeros")
    variant = "group_size"

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        return layers.objections(p, ("k",), ("n",))

    def elements(self, p: Params) -> int:
        return int((p.n or 1) * (p.k or 1))

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        return _real_layer(p, tensor).named(NAMES)

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        return _layer_dimensions(arguments)

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.k, p.n), p.dtype),)

    def weights(self, problem: Problem) -> Weights:
        decoded = Layer.of(problem.arguments, NAMES).weights()
        return Weights(decoded.value.T, None if decoded.offset is None else decoded.offset.T)

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        return layers.hypotheses(problem, [NAMES])


# Activations, and how to make a layer for them.
_Operands = tuple[Array, Callable[[], Layer]]


def _normal(p: Params, rng: Rng) -> _Operands:
    return rng.standard_normal((p.m, p.k)) / 10, lambda: layers.normal(p, rng, (p.k, p.n), 0.1)


def _outliers(p: Params, rng: Rng) -> _Operands:
    x = data.heavy_tailed(rng, (p.m, p.k))
    x[3::7] = 0
    return x, lambda: layers.random(p, rng, (p.k, p.n), 1 / 8)


def _exact(p: Params, rng: Rng) -> _Operands:
    return product_inputs.integers(rng, p.m, p.k), lambda: layers.random(p, rng, (p.k, p.n), 1, exact=True)


def _one_hot(p: Params, rng: Rng) -> _Operands:
    return product_inputs.one_hot(rng, p.m, p.k, p.dtype), lambda: layers.random(p, rng, (p.k, p.n), 1)


def _cancelling(p: Params, rng: Rng) -> _Operands:
    x = product_inputs.cancelling(rng, p.m, p.k, 1024.0)
    x[:, -1] = 0
    return x, lambda: layers.plain(p, np.tile(rng.integers(8, 16, (p.k // 2, p.n)), (2, 1)), 1 / 8)


def _absorbing(p: Params, rng: Rng) -> _Operands:
    x = product_inputs.absorbing(p.m, p.k, float_format(p.dtype).unit / 4)
    return 16 * x, lambda: layers.plain(p, rng.integers(8, 16, (p.k, p.n)), 1 / 8)


def _assemble(p: Params, rng: Rng, x: Array, layer: Callable[[], Layer], *, in_turn: bool = False) -> Arguments:
    if not hasattr(p, "experts"):
        return {"x": store(x, p.dtype), **layer().named(NAMES)}
    ids = routing.route(p, rng, p.experts, p.k if in_turn else None)[1]
    return {"x": store(x, p.dtype), **layers.stacked(p.experts, lambda _: layer()).named(NAMES), "topk_ids": ids}


def _build(operands: Callable[[Params, Rng], _Operands], p: Params, rng: Rng) -> Arguments:
    return _assemble(p, rng, *operands(p, rng), in_turn=operands is _one_hot)


def _product(arithmetic: Arithmetic, x: Array, layer: Layer) -> Estimate:
    return dot(arithmetic, arithmetic.rounded(Estimate(x)) if arithmetic.narrow else Estimate(x), layer.weights())


class AwqMatmul(Op):
    name = "awq_matmul"
    params = (layers.GROUP_SIZE, layers.DTYPE, dimension("m", 16, least=0), *_LAYER)
    arguments: tuple[str, ...] = ("x", *NAMES, "group_size")
    patterns = {
        operands.__name__.lstrip("_"): Pattern(
            partial(_build, operands), dense=operands in (_normal, _outliers, _exact)
        )
        for operands in (_normal, _outliers, _exact, _one_hot, _cancelling, _absorbing)
    }
    variant = "group_size"
    looser = LOOSER
    sharpest = ("exact", "one_hot")

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        yield from layers.objections(p, ("k",), ("n",))
        if pattern == "cancelling" and p.k % 2:
            yield "k", "the input cancelling needs an even k"

    def elements(self, p: Params) -> int:
        return scaled_product.elements(p)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        layer = _real_layer(p, tensor)
        for name in self.parameters.keys() & {"m", "experts", "topk"}:
            setattr(p, name, getattr(p, name) or self.parameters[name].default)

        def rotated() -> Layer:  # so that experts differ
            words = int(rng.integers(p.n // 8))
            return Layer(*(np.roll(part, words * part.shape[1] * 8 // p.n, axis=1) for part in layer))

        return _assemble(p, rng, data.heavy_tailed(rng, (p.m, p.k)) / 8, rotated)

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        return {"m": len(arguments["x"]), **_layer_dimensions(arguments)}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.n), p.dtype),)

    def expect(self, problem: Problem, arithmetic: Arithmetic) -> Expected:
        estimate = _product(arithmetic, problem.values("x"), Layer.of(problem.arguments, NAMES))
        return expected_result(arithmetic, estimate, problem.params.dtype)

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        return [(problem.once(numerics, lambda: self.expect(problem, problem.arithmetic(numerics))), load(outputs[0]))]

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        if problem.dense:
            yield permuted("tokens", problem.arguments, rng, ["x", "topk_ids"], [0])

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from layers.hypotheses(problem, [NAMES])
        yield from dropped_terms(problem)


class AwqExpertMatmul(AwqMatmul):
    name = "awq_expert_matmul"
    params = (*AwqMatmul.params, routing.EXPERTS, routing.TOPK, routing.ROUTING)  # type: ignore[assignment]
    arguments = ("x", *NAMES, "topk_ids", "group_size")

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        yield from super().objections(p, pattern)
        yield from routing.objections(p)

    def dimensions(self, p: Params) -> dict[str, int | None]:
        return {**super().dimensions(p), "e": p.experts, "t": p.topk}

    def elements(self, p: Params) -> int:
        return super().elements(p) * max(p.topk or 1, (p.experts or 1) // 8)

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        experts = {"experts": len(arguments["weight"]), "topk": arguments["topk_ids"].shape[1]}
        return {**super().read_dimensions(arguments), **experts}

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        p = problem.params
        return (Output("output", (p.m, p.topk, p.n), p.dtype),)

    def expect(self, problem: Problem, arithmetic: Arithmetic) -> Expected:
        p, experts = problem.params, Layer.of(problem.arguments, NAMES)
        parts = np.zeros((3, p.m, p.topk, p.n))
        for expert, tokens, places in awq.routes(problem.arguments["topk_ids"]):
            estimate = _product(arithmetic, problem.values("x")[tokens], experts.expert(expert))
            for whole, part in zip(parts, (estimate.value, *estimate.errors), strict=True):
                whole[tokens, places] = part
        return expected_result(arithmetic, Estimate(*parts), p.dtype, ("token", "choice", "column"))

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        yield from super().hypotheses(problem, outputs)
        ids = problem.arguments["topk_ids"]
        if (ids < 0).any():
            yield Hypothesis(
                "takes an id of -1 for the last expert", problem.changed(topk_ids=ids % problem.params.experts)
            )

    def labels(self, problem: Problem) -> Mapping[str, Array]:
        return {"expert": routing.reach(problem.arguments["topk_ids"], problem.params.experts)}
