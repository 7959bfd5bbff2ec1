"""What all softmax attention shares: its limits, from the keys that each query sees, and its commonest faults."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected
from conformance.bounds.sums import accumulator_unit, accumulator_window
from conformance.formats import FLOAT32, HALF_DTYPES, float_format, load, store
from conformance.op import Hypothesis, Op, Outputs, Problem
from conformance.op.problem import S
from conformance.ops.attention.model import TileModel, probability_format
from conformance.ops.attention.signature import AXES
from conformance.ops.matmul.model import expected_result
from conformance.references.numpy.attention import View, attend

EVERY_KEY = 1 << 30


class Attention(Op[S]):
    """Of `q[queries, heads, size]`, with the optional arguments `sinks`, `soft_cap` and `return_lse`.

    Attributes:
        unquantized: The arguments that a kernel with FP8 `operands` rounds.
    """

    variant = "dtype"
    can_focus = True
    exact_patterns = ("indicator", "ladder")
    shape_patterns = ("needle", "indicator")
    unquantized: Sequence[str] = ("q",)
    relaxations = {
        "probabilities": ("float16", "bfloat16", "e4m3fn", "e4m3fnuz", "e5m2"),
        "intermediates": ("float16", "bfloat16"),
        "operands": ("e4m3fn", "e4m3fnuz"),
        "accumulator_bits": (14,),
        "promote_every": (None,),
        "normalized_probabilities": (True,),
    }

    def views(self, problem: Problem[S]) -> Iterable[View]:
        """With the values that keys and values stand for, but for a factor of all keys that is in `logit_scale`."""
        raise NotImplementedError

    def logit_scale(self, problem: Problem[S]) -> float:
        return float(problem.arguments["softmax_scale"])

    def readings(self, problem: Problem[S], numerics: Numerics) -> Sequence[Problem[S]]:
        """A kernel that declares FP8 operands may also keep them as they are."""
        dtype = problem.arguments["q"].dtype.name
        if numerics.operands is None or dtype not in HALF_DTYPES:
            return (problem,)
        fmt = float_format(numerics.operands)

        def rounded() -> Problem[S]:
            return problem.changed(
                **{x: store(fmt.round(load(problem.arguments[x]), saturate=True), dtype) for x in self.unquantized}
            )

        return problem.once(fmt, rounded), problem

    def expect(self, problem: Problem[S], numerics: Numerics) -> list[Expected]:
        arguments, arithmetic, p, focus = problem.arguments, problem.arithmetic(numerics), problem.params, problem.focus
        q, shape = load(arguments["q"]), p.output_tensors["output"].shape(p.size_of)
        output, lse, views = np.zeros((3, *shape)), np.zeros((2, *shape[:2], 1)), self.views(problem)
        if focus is not None:
            views = (view.only(focus) for view in views if view.rows.start <= focus < view.rows.stop)
        sinks = None if arguments.get("sinks") is None else problem.values("sinks")
        for tile in attend(q, views, self.logit_scale(problem), sinks, arguments.get("soft_cap")):
            # A key that is seen twice has the same error twice.
            model = TileModel.of(tile, arithmetic if tile.counts is None else replace(arithmetic, dense=False))
            # Logits that the declared type cannot hold bind nothing.
            excess = np.inf if arithmetic.narrow and model.reach > arithmetic.intermediate.max else 0.0
            estimates = [(output, model.estimate()), *([(lse, model.lse())] if arguments.get("return_lse") else [])]
            for wholes, estimate in estimates:
                for whole, part in zip(wholes, (estimate.value, *estimate.widened(excess).errors), strict=False):
                    whole[tile.place] = tile.placed(np.broadcast_to(part, estimate.value.shape))
        free = (np.zeros(len(q), bool) if focus is None else np.arange(len(q)) != focus)[:, None]
        # Shared by all elements: the scales' roundings, and the shrinking of logits in a truncating accumulator.
        truncation = 2 * accumulator_unit(numerics) * float(accumulator_window(numerics, q.shape[2]))
        bias = probability_format(arithmetic).unit ** 2 + 3 * arithmetic.intermediate.unit + truncation
        result = expected_result(arithmetic, Estimate(*output), p.output_dtype, AXES, bias, free[..., None])
        # With 16-bit intermediates, keys and values may be rounded under their scales, which all rows share.
        expected = [replace(result, independent_rows=not arithmetic.narrow)]
        if arguments.get("return_lse"):
            if arguments.get("indices") is not None:  # kernels differ on a query that names no key
                free = free | (lse[0, ..., 0] == -np.inf)
            expected.append(Expected("lse", AXES[:2], Estimate(*lse[..., 0]), FLOAT32, free=free))
        return expected

    def hypotheses(self, problem: Problem[S], outputs: Outputs) -> Iterator[Hypothesis]:
        arguments = problem.arguments
        if arguments.get("return_lse"):
            yield Hypothesis(
                "returns the log-sum-exp in base 2", outputs=(outputs[0], outputs[1] * np.float32(math.log(2)))
            )
        qk_size, v_size = arguments["q"].shape[2], outputs[0].shape[2]
        scales = {
            f"ignores softmax_scale and uses 1/sqrt({qk_size})": qk_size**-0.5,
            **({f"uses a softmax scale of 1/sqrt({v_size})": v_size**-0.5} if v_size != qk_size else {}),
            "takes a base-2 exponential without converting the logits": arguments["softmax_scale"] * math.log(2),
        }
        for cause, scale in scales.items():
            yield Hypothesis(cause, problem.changed(softmax_scale=scale))
        for tail in dict.fromkeys((max(qk_size - v_size, 1), 1)):
            q = arguments["q"].copy()
            q[..., -tail:] = 0
            yield Hypothesis(f"leaves the last {tail} of the channels out of q·k", problem.changed(q=q))
        if cap := arguments.get("soft_cap"):
            yield Hypothesis("ignores soft_cap", problem.changed(soft_cap=None), inexcusable=True)
            early = problem.changed(soft_cap=cap * arguments["softmax_scale"])
            yield Hypothesis("caps the logits before it scales them", early, inexcusable=True)
        if (sinks := arguments.get("sinks")) is not None:
            wrong = {
                "ignores sinks": None,
                "counts the sink twice": sinks + np.float32(math.log(2)),
                "scales the sinks as it does the logits": sinks * np.float32(arguments["softmax_scale"]),
                "takes the sinks for base-2 logits": sinks * np.float32(math.log(2)),
                "uses the first head's sink for all": np.full_like(sinks, sinks[0]),
            }
            yield from (Hypothesis(cause, problem.changed(sinks=each)) for cause, each in wrong.items())


def misaligned_masks(problem: Problem) -> Iterator[Hypothesis]:
    """For an op whose views follow the argument `lookahead`."""
    masks = {
        "the mask is off by one: a query sees the next key": 1,
        "the mask is off by one: a query misses its own key": -1,
        "applies no causal mask": EVERY_KEY,
    }
    return (Hypothesis(cause, problem.changed(lookahead=lookahead)) for cause, lookahead in masks.items())


def interleaved_heads(problem: Problem, outputs: Outputs, kv_heads: int) -> Iterator[Hypothesis]:
    q, sinks = problem.arguments["q"], problem.arguments.get("sinks")
    if 1 < kv_heads < q.shape[1]:
        order = np.argsort(np.arange(q.shape[1]) % kv_heads, kind="stable")
        regrouped = problem.changed(q=q[:, order], sinks=None if sinks is None else sinks[order])
        cause = "takes a head's number modulo kv_heads for its keys"
        yield Hypothesis(cause, regrouped, tuple(output[:, order] for output in outputs))
