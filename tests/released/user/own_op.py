"""An op of a user's own, written as the release's manual says."""

# isort: skip_file
from conformance.checks.estimate import Arithmetic, Estimate
from conformance.checks.limits import Expected
from conformance.checks.sums import Weights, dot
from conformance.formats.dtypes import float_format, load, store
from conformance.ops.base import Op, Output, Pattern
from conformance.ops.params import DTYPE, Param, choice, count, dimension, flag, number


def normal(p, rng):
    return {name: store(rng.standard_normal((rows, p.k)), p.dtype) for name, rows in (("x", p.m), ("w", p.n))}


class GainMatmul(Op):
    name = "gain_matmul"
    params = (
        DTYPE,
        choice("sign", ("plus", "minus"), "plus"),
        dimension("m", 4),
        count("n", 8),
        Param("k", "count", 64, label="k", least=1),
        number("gain", 2.0),
        flag("relu"),
    )
    arguments = ("x", "w", "sign", "gain")
    optional = {"relu": "relu"}
    patterns = {"normal": Pattern(normal, dense=True)}
    variant = "dtype"

    def outputs(self, problem):
        return (Output("output", (problem.params.m, problem.params.n), problem.params.dtype),)

    def compare(self, problem, outputs, numerics):
        p, arithmetic = problem.params, Arithmetic(numerics, problem.dense)
        gain = p.gain if p.sign == "plus" else -p.gain
        product = dot(arithmetic, Estimate(problem.values("x")), Weights(gain * problem.values("w")))
        if p.relu:
            product = product.through(product.value.clip(min=0), 1.0)
        output = float_format(p.dtype)
        expected = Expected("output", ("row", "column"), arithmetic.last_stage(product, output), output)
        return [(expected, load(outputs[0]))]


OPS = [GainMatmul()]
