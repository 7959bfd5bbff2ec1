"""Input patterns and the error model for a product of two matrices of codes under scales."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Estimate
from conformance.bounds.limits import Expected
from conformance.bounds.sums import Weights, dot
from conformance.formats import Array, NumberFormat
from conformance.formats.numbers import FLOAT32, binade
from conformance.op.base import Hypothesis, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments
from conformance.op.params import Params, dimension
from conformance.ops.common import data
from conformance.ops.common.product_model import expected_result

DIMENSIONS = (dimension("m", 16, least=0), dimension("n", 64), dimension("k", 256))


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


_Build = Callable[[Params, Rng, NumberFormat], Operands]


def _normal(p: Params, rng: Rng, b_format: NumberFormat) -> Operands:
    return Operands(rng.standard_normal((p.m, p.k)), rng.standard_normal((p.n, p.k)))


def _uniform(p: Params, rng: Rng, b_format: NumberFormat) -> Operands:
    """One sign throughout, so that a truncating accumulator's losses add up."""
    return Operands(4 * rng.random((p.m, p.k)), 4 * rng.random((p.n, p.k)), size=1 / 64)


def _outliers(p: Params, rng: Rng, b_format: NumberFormat) -> Operands:
    a = data.heavy_tailed(rng, (p.m, p.k)) / 4
    a[3::7] = 0
    return Operands(a, rng.standard_normal((p.n, p.k)))


def _exact(p: Params, rng: Rng, b_format: NumberFormat) -> Operands:
    return Operands(data.small_integers(rng, (p.m, p.k), 2), data.small_integers(rng, (p.n, p.k), 2), "exact")


def _one_hot(p: Params, rng: Rng, b_format: NumberFormat) -> Operands:
    """Each output is one product, and `b` holds every finite code."""
    b = rng.choice(data.grid_points(b_format), (p.n, p.k)) * data.signs(rng, (p.n, p.k)) / unit(b_format)
    return Operands(data.one_hot((p.m, p.k), rng.uniform(1, 4, p.m) * data.signs(rng, p.m)), b, size=1 / 8)


def _extreme(p: Params, rng: Rng, b_format: NumberFormat) -> Operands:
    """The greatest codes, all of one sign in a row: the largest sums that the codes can give."""
    a, b = (np.repeat(8 * data.signs(rng, (rows, 1)), p.k, axis=1) for rows in (p.m, p.n))
    return Operands(a, b, "exact", 2.0**-8)


def _cancelling(p: Params, rng: Rng, b_format: NumberFormat) -> Operands:
    """The scaled sum passes 65504 in the first half of K, and comes back in the second."""
    a, b = (rng.integers(2, 5, (rows, p.k // 2)).astype(np.float64) for rows in (p.m, p.n))
    a, b = (np.pad(np.hstack([half, sign * half]), ((0, 0), (0, p.k % 2))) for half, sign in ((a, -1), (b, 1)))
    a[:, -1] = 0
    return Operands(a, b, "flat", float(binade(2**15 / p.k * 1.99)))


_BUILDERS: Mapping[str, tuple[_Build, bool]] = {
    "normal": (_normal, True),
    "uniform": (_uniform, True),
    "outliers": (_outliers, True),
    "exact": (_exact, True),
    "one_hot": (_one_hot, False),
    "extreme": (_extreme, False),
    "cancelling": (_cancelling, False),
}


def patterns(
    b_format: Callable[[Params], NumberFormat], encode: Callable[[Params, Rng, Operands], Arguments]
) -> dict[str, Pattern]:
    """All patterns, for an op that can `encode` operands as its arguments."""

    def pattern(build: _Build, dense: bool) -> Pattern:
        return Pattern(lambda p, rng: encode(p, rng, build(p, rng, b_format(p))), dense)

    return {name: pattern(*builder) for name, builder in _BUILDERS.items()}


def real_operands(p: Params, rng: Rng, tensor: Stored, multiples: tuple[int, int] = (1, 1)) -> Operands:
    """A real tensor as `b`, and activations like a model's as `a`."""
    b = data.as_matrix(tensor, (p.n, p.k), multiples)
    p.m, (p.n, p.k) = DIMENSIONS[0].default if p.m is None else p.m, b.shape
    return Operands(data.heavy_tailed(rng, (p.m, p.k)) / 4, b / (b.std() or 1))


def elements(p: Params) -> int:
    m, n, k = (size or 1 for size in (p.m, p.n, p.k))
    return int(max(m * k, n * k, m * n))


def expected_product(problem: Problem, numerics: Numerics, a: Weights, b: Weights, dtype: str) -> Expected:
    """`a @ b.T`, plus the problem's `bias` if it has one."""
    arithmetic = problem.arithmetic(numerics)
    left, right = (a, b) if a.offset is None else (b, a)  # the side with zero points takes the weights' place
    x = Estimate(left.value)
    if arithmetic.narrow:
        x = arithmetic.rounded(arithmetic.perturbed(x, left.decoding_error(arithmetic)))
    estimate = dot(arithmetic, x, right)
    if left is not a:
        estimate = Estimate(*(np.transpose(part) for part in (estimate.value, *estimate.errors)))
    if max(np.abs(side.value).max(initial=0) for side in (a, b)) > arithmetic.intermediate.max:
        estimate = estimate.widened(np.inf)  # the declared type cannot hold the operands
    if problem.arguments.get("bias") is not None:
        estimate = arithmetic.rounded(estimate) + Estimate(problem.values("bias"))
    return expected_result(arithmetic, estimate, dtype, bias=2 * arithmetic.intermediate.unit + 4 * FLOAT32.unit)


def dropped_factors(problem: Problem, scales: tuple[str, ...]) -> Iterator[Hypothesis]:
    """Ways to misuse float32 scales and a bias."""
    arguments = problem.arguments
    for name in scales:
        scale = arguments[name]
        yield Hypothesis(f"ignores {name}", problem.changed(**{name: np.ones_like(scale)}))
        for axis, along in enumerate(("row", "block along K")):
            if scale.shape[axis] > 1:
                first = np.broadcast_to(scale.take([0], axis), scale.shape)
                yield Hypothesis(f"uses {name} of the first {along} throughout", problem.changed(**{name: first}))
    if arguments.get("bias") is not None:
        yield Hypothesis("ignores the bias", problem.changed(bias=None))
