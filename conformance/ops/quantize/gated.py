"""`act_quant`: gate and up, through an activation, into a quantizer."""

from collections.abc import Callable, Iterator

import numpy as np

from conformance.bounds import Arithmetic, Estimate
from conformance.formats import Array, load, store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import Extent, Tensor, Tensors
from conformance.ops import data
from conformance.ops.gating import LINEAR_GATE, Gated, gated, misgatings
from conformance.ops.quantize import inputs
from conformance.ops.quantize.fused import FusedQuant, FusedSignature, pattern_of
from conformance.ops.scale_layouts import with_scale_layouts

_Halves = tuple[Array, Array]


class ActQuantSignature(Gated, FusedSignature):
    first = ("format", "granularity", "group_size")

    def inputs(self) -> Tensors:
        return {"x": Tensor(self.dtype, "m", Extent("k", times=2)), **self.given_scales()}


def _normal(p: ActQuantSignature, rng: Rng) -> _Halves:
    return 2 * rng.standard_normal((p.m, p.k)), 2 * rng.standard_normal((p.m, p.k))


def _outliers(p: ActQuantSignature, rng: Rng) -> _Halves:
    """Both halves pass any usual limit, on both sides."""
    return 4 * rng.standard_normal((p.m, p.k)), data.heavy_tailed(rng, (p.m, p.k)).clip(-900, 900)


def _steep(p: ActQuantSignature, rng: Rng) -> _Halves:
    """Each row's gates lie near one value, from where the exponential overflows to where the function is linear.

    So a row's own scale shows the function there, however small it is.
    """
    centres = np.resize([-3.0, 1.0, -8.5, 12.0, -1.5, 100.0, -100.0, 2.7, -5.0, 0.2, -12.0], (p.m, 1))
    return centres * rng.uniform(0.9, 1.1, (p.m, p.k)), 4 * rng.standard_normal((p.m, p.k))


def _linear(sampler: inputs.Sampler) -> Callable[[ActQuantSignature, Rng], _Halves]:
    """Under gates where the function is linear, up is a quantizer's own input."""

    def halves(p: ActQuantSignature, rng: Rng) -> _Halves:
        samples = sampler(p.target(), rng)
        return np.full((p.m, p.k), LINEAR_GATE), samples[rng.integers(len(samples))][0] / LINEAR_GATE

    return halves


def _pattern(halves: Callable[[ActQuantSignature, Rng], _Halves]) -> Pattern:
    def build(p: ActQuantSignature, rng: Rng) -> Arguments:
        return {"x": store(p.gating.joined(*halves(p, rng)), p.dtype)}

    return pattern_of(build, lambda p, arguments: p.gating(load(arguments["x"])))


class ActQuant(FusedQuant[ActQuantSignature]):
    name = "act_quant"
    since = 2
    signature = ActQuantSignature
    patterns = {
        "normal": _pattern(_normal),
        "outliers": _pattern(_outliers),
        "steep": _pattern(_steep),
        **{name: _pattern(_linear(inputs.SAMPLERS[name])) for name in ("peaks", "zeros", "one_signed")},
    }

    def computed(self, problem: Problem[ActQuantSignature], arithmetic: Arithmetic) -> Estimate:
        x = Estimate(problem.values("x"))
        gating = problem.arguments.get("gating", problem.params.gating)
        return gated(arithmetic, arithmetic.rounded(x) if arithmetic.narrow else x, gating)

    def hypotheses(self, problem: Problem[ActQuantSignature], outputs: Outputs) -> Iterator[Hypothesis]:
        for cause, gating in misgatings(problem.params.gating):
            yield Hypothesis(cause, problem.changed(gating=gating), inexcusable=True)
        yield from super().hypotheses(problem, outputs)


OPS = [with_scale_layouts(ActQuant)()]
