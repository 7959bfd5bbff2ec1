"""`rms_norm_quant`: an optional residual is added in place, and the sum goes through RMSNorm into a quantizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.api import Numerics
from conformance.bounds import MATRIX, Arithmetic, Estimate, Expected
from conformance.formats import FLOAT32, Array, float_format, load, store
from conformance.op import Arguments, Comparison, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Tensor, Tensors, flag, number
from conformance.ops import data, served
from conformance.ops.quantize.fused import FusedQuant, FusedSignature, pattern_of
from conformance.ops.quantize.inputs import SAMPLERS
from conformance.ops.scale_layouts import with_scale_layouts


class RmsNormQuantSignature(FusedSignature):
    residual: bool | None = flag()
    eps: float = number(1e-6, claimable=True, tries=(1e-5,))

    first = ("format", "granularity", "group_size")
    in_place = ("residual",)

    def inputs(self) -> Tensors:
        rows = Tensor(self.dtype, "m", "k")
        weight = Tensor(self.dtype, "k", is_scale=True)
        return {"x": rows, "weight": weight, "residual": rows if self.residual else None, **self.given_scales()}


_Problem = Problem[RmsNormQuantSignature]


@dataclass(frozen=True)
class _Norm:
    """The reference; or, with other values, a fault. The mean is over `counted` columns, and by `divisor`."""

    eps: float
    counted: int | None = None
    divisor: int | None = None
    eps_outside: float = 0.0

    def factor(self, h: Array) -> Array:
        mean = np.square(h[:, : self.counted]).sum(axis=1, keepdims=True) / (self.divisor or h.shape[1])
        return np.asarray(1 / (np.sqrt(mean + self.eps) + self.eps_outside))


def _summed(arguments: Arguments) -> Array:
    residual = arguments.get("residual")
    return np.asarray(load(arguments["x"]) + (0.0 if residual is None else load(residual)))


def rms_norm(p: RmsNormQuantSignature, arguments: Arguments) -> Array:
    h = _summed(arguments)
    return np.asarray(h * _Norm(p.eps).factor(h) * load(arguments["weight"]))


def _faint(p: RmsNormQuantSignature, rng: Rng) -> Array:
    """Rows whose mean square is about `eps`, or far less; and rows of zeros."""
    return rng.standard_normal((p.m, p.k)) * np.sqrt(p.eps) * np.resize([1, 3, 0, 0.1], (p.m, 1))


def _large(p: RmsNormQuantSignature, rng: Rng) -> Array:
    """Squares that float16 cannot hold, about a mean that is not zero."""
    return (rng.standard_normal((p.m, p.k)) + 1) * np.resize([3000, 200], (p.m, 1))


def _peaks(p: RmsNormQuantSignature, rng: Rng) -> Array:
    samples = SAMPLERS["peaks"](p.target(), rng)
    return samples[rng.integers(len(samples))][0]


def _pattern(rows: Callable[[RmsNormQuantSignature, Rng], Array]) -> Pattern:
    def build(p: RmsNormQuantSignature, rng: Rng) -> Arguments:
        h = rows(p, rng)
        share = rng.uniform(-1, 2, h.shape) if p.residual else 0.0
        weight = rng.uniform(0.5, 1.5, p.k) * np.where(np.arange(p.k) % 7 == 3, -1, 1)
        residual = store(h * share, p.dtype) if p.residual else None
        return {"x": store(h * (1 - share), p.dtype), "weight": store(weight, p.dtype), "residual": residual}

    return pattern_of(build, rms_norm)


class RmsNormQuant(FusedQuant[RmsNormQuantSignature]):
    name = "rms_norm_quant"
    since = 2
    signature = RmsNormQuantSignature
    patterns = {
        "normal": _pattern(lambda p, rng: rng.standard_normal((p.m, p.k))),
        "outliers": _pattern(lambda p, rng: data.heavy_tailed(rng, (p.m, p.k))),
        "peaks": _pattern(_peaks),
        "faint": _pattern(_faint),
        "large": _pattern(_large),
    }

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"k": model.hidden} for model in served.MODELS.values()]

    def computed(self, problem: _Problem, arithmetic: Arithmetic) -> Estimate:
        """The sum may be taken as it is stored, in the mean and in the product apart."""
        p, arguments = problem.params, problem.arguments
        h, norm = Estimate(arguments.get("normalized", _summed(arguments))), arguments.get("norm", _Norm(p.eps))
        h = arithmetic.rounded(arithmetic.rounded(h, float_format(p.dtype)))
        size, factor = np.abs(h.value), norm.factor(h.value)
        moved = norm.factor(np.maximum(size - h.bound, 0.0)) - factor
        # A sum in any order, a division, an addition and an approximate root.
        relative = (p.k / 2 + 8) * FLOAT32.unit + 2 * arithmetic.intermediate.unit * arithmetic.narrow
        scaled = arithmetic.rounded(h * arithmetic.rounded(Estimate(factor, moved + relative * factor)))
        weight = arithmetic.rounded(Estimate(problem.values("weight")))
        return arithmetic.rounded(scaled * weight)

    def compare(self, problem: _Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        comparisons = super().compare(problem, outputs, numerics)
        if len(outputs) < 3:
            return comparisons
        arithmetic, fmt = problem.arithmetic(numerics), float_format(problem.params.dtype)
        total = Estimate(problem.arguments.get("stored", _summed(problem.arguments)))
        total = arithmetic.flushed(arithmetic.last_stage(total, fmt) if arithmetic.narrow else total, fmt)
        return [(Expected("residual", MATRIX, total, fmt), load(outputs[2])), *comparisons]

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        p, arguments, weight = problem.params, problem.arguments, problem.values("weight")
        norms = {
            "ignores eps": _Norm(0.0),
            "adds eps after the root": _Norm(0.0, eps_outside=p.eps),
            "adds eps to the sum of squares, not to their mean": _Norm(p.eps / p.k),
            "divides the sum of squares by k - 1": _Norm(p.eps, divisor=max(p.k - 1, 1)),
            **{f"takes {eps:g} for eps": _Norm(eps) for eps in (1e-5, 1e-6) if eps != p.eps},
        }
        for tile in (tile for tile in (4, 8, 32, 128, 256, 1024) if p.k % tile):
            norms[f"leaves the last {p.k % tile} columns out of the mean"] = _Norm(p.eps, p.k - p.k % tile)
            norms[f"takes the mean over {p.k + -p.k % tile} columns"] = _Norm(p.eps, divisor=p.k + -p.k % tile)
        yield from (Hypothesis(cause, problem.changed(norm=norm), inexcusable=True) for cause, norm in norms.items())
        for cause, changed in (("ignores weight", np.ones(p.k)), ("multiplies by 1 + weight", 1 + weight)):
            yield Hypothesis(cause, problem.changed(weight=store(changed, "float32")))
        h = _summed(arguments)
        yield Hypothesis("subtracts the mean", problem.changed(normalized=h - h.mean(axis=1, keepdims=True)))
        if p.residual:
            yield Hypothesis("does not update the residual", problem.changed(stored=problem.values("residual")))
            yield Hypothesis("normalizes x without the residual", problem.changed(normalized=problem.values("x")))
            yield Hypothesis("adds the residual twice", problem.changed(normalized=h + problem.values("residual")))
            yield Hypothesis("adds x twice", problem.changed(normalized=h + problem.values("x")))
        yield from super().hypotheses(problem, outputs)


OPS = [with_scale_layouts(RmsNormQuant)()]
