"""Products of two matrices of codes under scales, in any block formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from typing_extensions import TypeVar

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Estimate, Expected, Weights, dot
from conformance.files.tensors import Stored
from conformance.formats import Array, NumberFormat, float_format, store
from conformance.formats.numbers import FLOAT32, Codebook, binade, in_pieces
from conformance.op import Arguments, Pattern, Problem, Rng
from conformance.op.signature import Operand, Tensor, Tensors
from conformance.ops import data
from conformance.ops.matmul.family import Product, ProductSignature
from conformance.ops.matmul.model import RELAXATIONS, biased_result
from conformance.ops.weights.generated import under_scales

SCALED_RELAXATIONS = {**RELAXATIONS, "bias_after_rounding": (True,)}
# Activations that come as codes are not quantized again.
QUANTIZED_RELAXATIONS = {name: values for name, values in SCALED_RELAXATIONS.items() if name != "activation_block"}


class ScaledSignature(ProductSignature):
    """`a[m,k] @ b[n,k].T`, plus a bias where the op has that flag."""

    @property
    def a(self) -> Operand:
        raise NotImplementedError

    @property
    def b(self) -> Operand:
        raise NotImplementedError

    def inputs(self) -> Tensors:
        bias = (
            {"bias": Tensor(self.output_dtype, "n", is_added=True) if self.is_set("bias") else None}
            if "bias" in self.fields
            else {}
        )
        return {**self.a.tensors(), **self.b.tensors(), **bias}


def unit(fmt: NumberFormat) -> float:
    """The power of two that stands for 1 among a format's codes, leaving room for 4."""
    return min(float(binade(fmt.max / 4)), 64.0)


@dataclass(frozen=True)
class Operands:
    """`a[M,K]` and `b[N,K]` in units of `unit`, with what their scales should be like.

    Attributes:
        scales: `any`; `exact`, which is 1 or 2; or `flat`, which is 1 throughout.
        size: A factor for the scales of `a`.
    """

    a: Array
    b: Array
    scales: Literal["any", "exact", "flat"] = "any"
    size: float = 1.0

    def factors(self, rng: Rng, shape: tuple[int, ...]) -> Array:
        if self.scales == "any":
            return np.exp2(rng.uniform(-1.5, 1.5, shape))
        return data.powers_of_two(rng, shape, 0, int(self.scales == "exact"))


def _normal(p: ScaledSignature, rng: Rng) -> Operands:
    return Operands(rng.standard_normal((p.m, p.k)), rng.standard_normal((p.n, p.k)))


def _uniform(p: ScaledSignature, rng: Rng) -> Operands:
    """One sign throughout, so that a truncating accumulator's losses add up."""
    return Operands(4 * rng.random((p.m, p.k)), 4 * rng.random((p.n, p.k)), size=1 / 64)


def _outliers(p: ScaledSignature, rng: Rng) -> Operands:
    a = data.heavy_tailed(rng, (p.m, p.k)) / 4
    a[3::7] = 0
    return Operands(a, rng.standard_normal((p.n, p.k)))


def _exact(p: ScaledSignature, rng: Rng) -> Operands:
    return Operands(data.small_integers(rng, (p.m, p.k), 2), data.small_integers(rng, (p.n, p.k), 2), "exact")


def _one_hot(p: ScaledSignature, rng: Rng) -> Operands:
    """Each output is one product, and `b` holds every finite code."""
    element = p.b.block_format.element
    b = rng.choice(data.grid_points(element), (p.n, p.k)) * data.signs(rng, (p.n, p.k)) / unit(element)
    return Operands(data.one_hot((p.m, p.k), rng.uniform(1, 4, p.m) * data.signs(rng, p.m)), b, size=1 / 8)


def _extreme(p: ScaledSignature, rng: Rng) -> Operands:
    """The greatest codes, all of one sign in a row: the largest sums that the codes can give."""
    a, b = (np.repeat(8 * data.signs(rng, (rows, 1)), p.k, axis=1) for rows in (p.m, p.n))
    return Operands(a, b, "exact", 2.0**-8)


def _cancelling(p: ScaledSignature, rng: Rng) -> Operands:
    """The scaled sum passes 65504 in the first half of K, and comes back in the second."""
    a, b = (rng.integers(2, 5, (rows, p.k // 2)).astype(np.float64) for rows in (p.m, p.n))
    a, b = (np.pad(np.hstack([half, sign * half]), ((0, 0), (0, p.k % 2))) for half, sign in ((a, -1), (b, 1)))
    a[:, -1] = 0
    return Operands(a, b, "flat", float(binade(2**15 / p.k * 1.99)))


def real_operands(p: ScaledSignature, rng: Rng, tensor: Stored) -> Operands:
    """A real tensor as `b`, and activations like a model's as `a`."""
    b = data.real_matrix(p, tensor, "n", "k")
    p.fill_in()
    return Operands(data.heavy_tailed(rng, (p.m, p.k)) / 4, b / (b.std() or 1))


def _codes(element: NumberFormat, values: Array, one: float) -> Array:
    """float32 holds them, in half the memory."""
    kind = np.float64 if isinstance(element, Codebook) else np.float32
    return in_pieces(lambda piece: element.round(piece * one, saturate=True), values, kind)


def encoded(p: ScaledSignature, rng: Rng, operands: Operands) -> Arguments:
    sides = []
    for operand, values, size in ((p.a, operands.a, operands.size), (p.b, operands.b, 1.0)):
        fmt, one = operand.block_format, unit(operand.block_format.element)
        if fmt.scale is None:
            sides.append((operand, values * size, np.ones(())))
        else:
            scale = operands.factors(rng, fmt.groups(values.shape).scale_shape) * size / one
            scale = binade(scale) if p.is_set("ue8m0") else scale
            sides.append((operand, _codes(fmt.element, values, one), scale))
    arguments = dict[str, Array]()
    for operand, codes, scale in sides:
        fmt, zero_point = operand.block_format, np.zeros(scale.shape)
        if fmt.zero_point:
            reach = min(60, int(fmt.element.max) // 2)
            zero_point = rng.integers(-reach, reach + 1, scale.shape, np.int32)
            codes = codes + fmt.groups(codes.shape).spread(zero_point)
        arguments |= operand.named(under_scales(fmt, rng, codes, scale, zero_point, exact=operands.scales != "any"))
    if p.is_set("bias"):
        arguments["bias"] = store(4 * rng.standard_normal(p.n), p.output_dtype)
    if p.is_set("out_format"):
        some = operands.size * np.abs(operands.a[:8] @ operands.b[:64].T).max(initial=0)
        arguments["out_scale"] = store([[(some or 1) / float_format(vars(p)["out_format"]).max]], "float32")
    return arguments


def _pattern(operands: Callable[[ScaledSignature, Rng], Operands], *, dense: bool = False) -> Pattern:
    return Pattern(lambda p, rng: encoded(p, rng, operands(p, rng)), dense)


def scaled_product(arithmetic: Arithmetic, a: Weights, b: Weights) -> Estimate:
    """`a @ b.T`, for two decoded operands."""
    left, right = (b, a) if a.has_offset else (a, b)  # the side with zero points takes the weights' place
    x = Estimate(left.value)
    if arithmetic.narrow:
        x = arithmetic.rounded(arithmetic.perturbed(x, left.decoding_error(arithmetic)))
    estimate = dot(arithmetic, x, right)
    if left is not a:
        estimate = Estimate(*(np.transpose(part) for part in (estimate.value, *estimate.errors)))
    if any(side.exceeds(arithmetic.intermediate.max) for side in (a, b)):
        return estimate.widened(np.inf)  # the declared type cannot hold the operands
    return estimate


def shared_error(arithmetic: Arithmetic) -> float:
    """Of the two scales, each of which many elements share."""
    return 2 * arithmetic.intermediate.unit + 4 * FLOAT32.unit


S = TypeVar("S", bound=ScaledSignature, default=ScaledSignature)


class ScaledProduct(Product[S]):
    patterns = {
        "normal": _pattern(_normal, dense=True),
        "uniform": _pattern(_uniform, dense=True),
        "outliers": _pattern(_outliers, dense=True),
        "exact": _pattern(_exact, dense=True),
        "one_hot": _pattern(_one_hot),
        "extreme": _pattern(_extreme),
        "cancelling": _pattern(_cancelling),
    }
    relaxations = SCALED_RELAXATIONS

    def from_tensor(self, p: S, rng: Rng, tensor: Stored) -> Arguments:
        return encoded(p, rng, real_operands(p, rng, tensor))

    def with_terms(self, problem: Problem[S], terms: Array) -> Problem[S]:
        """Under scales that are powers of two."""
        a = problem.params.a
        if (fmt := a.block_format).scale is None:
            return super().with_terms(problem, terms)
        groups = fmt.groups(terms.shape)
        scale = np.where(groups.amax(terms) > 0, binade(groups.amax(terms)) / binade(fmt.element.max), 1.0)
        parts = under_scales(fmt, np.random.default_rng(0), terms / groups.spread(scale), scale, exact=True)
        return problem.changed(**a.named(parts))

    def expect(self, problem: Problem[S], numerics: Numerics) -> Expected:
        p, arithmetic = problem.params, problem.arithmetic(numerics)
        estimate = scaled_product(arithmetic, p.a.weights(problem.arguments), p.b.weights(problem.arguments))
        return biased_result(problem, arithmetic, estimate, shared_error(arithmetic))
