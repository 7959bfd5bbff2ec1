"""From a measured arithmetic to advice on a declaration."""

from dataclasses import replace
from typing import Any

import numpy as np

from conformance.api import Numerics
from conformance.formats import float_format, load
from conformance.judging.standard import Standard
from conformance.op import Finding, Outputs, Problem

_MEANINGS = {
    "intermediates": "16-bit intermediates",
    "activation_block": "activations quantized to int8",
    "activation_format": "activations quantized to FP8",
    "operands": "operands rounded to FP8",
    "probabilities": "narrower probabilities",
    "accumulator_bits": "a narrow accumulator",
    "promote_every": "a narrow accumulator",
    "min_scale": "a floor on the scale",
    "fp8_max": "a maximum of 224",
    "flush_subnormals": "flushed subnormals",
    "split_k": "many 16-bit partial sums",
    "normalized_probabilities": "probabilities normalized before they are rounded",
    "full_range": "a scale over the full integer range",
    "deterministic": "sums in an order that varies",
    "offsets": "zero points folded into 16-bit offsets",
    "zero_point_first": "a zero point that is added before the rounding",
    "bias_after_rounding": "a bias that is added after the output is rounded",
    "ties": "ties rounded away from zero",
    "amax_bits": "an amax rounded to fewer bits",
    "e8m0_zero": "a scale code 0 that stands for zero",
    "zero_scale": "a stand-in for a block scale of zero",
    "finite_empty_parts": "a merge that needs an empty part to be finite",
    "finite_unused_slots": "reads of the cache's unused slots, whose NaN it multiplies by zero",
}
# A measurement finds their values, and they may rule a declaration's own answer out.
_READ_OFF = ("min_scale", "zero_scale", "finite_empty_parts")
# No value of these admits all that the others do.
ROUNDED = ("intermediates", "probabilities")
_EITHER = (*ROUNDED, "offsets", "e8m0_zero", "ties", "amax_bits", "fp8_max", "full_range")
# Operands and softmax weights in e5m2 come to about half of this distance.
_GROSS, _LEAST_ELEMENTS = 0.25, 64


def is_looser(name: str, one: Numerics, other: Numerics) -> bool:
    """Whether `one` admits, in this field, what `other` does not."""
    value, current = getattr(one, name), getattr(other, name)
    if name in ROUNDED:
        return float_format(value).precision < float_format(current).precision
    if name == "accumulator_bits":
        return bool(value < current)
    if name == "promote_every":
        return max(one.accumulator_bits, other.accumulator_bits) < 24 and bool(current) and (value or 1 << 30) > current
    if name in ("activation_block", "split_k"):
        return bool((value or 0) > (current or 0))
    return bool(name in one.declared() and value != current and name != "batch_invariant")


def looser_fields(one: Numerics, other: Numerics) -> list[str]:
    return [name for name in _MEANINGS if is_looser(name, one, other)]


def is_gross(problem: Problem, pattern: str, outputs: Outputs) -> bool:
    """Whether a sum is further off than any arithmetic puts it, on data that do not make it cancel."""
    op = problem.op
    if not (problem.params.flops() and pattern in (next(iter(op.patterns)), *op.exact_patterns)):
        return False
    expected, got = op.compare(problem, outputs, Numerics())[0]
    return not _may_read_unused(problem, outputs) and got.size >= _LEAST_ELEMENTS and expected.distance(got) > _GROSS


def _may_read_unused(problem: Problem, outputs: Outputs) -> bool:
    return "finite_unused_slots" in problem.op.relaxations and bool(np.isnan(load(outputs[0])).any())


def could_be_declared(problem: Problem, outputs: Outputs, declared: Numerics) -> bool:
    """A quick test of whether a measurement is worth its time: some arithmetic at the loose end passes."""
    relaxations = problem.op.relaxations
    is_read_off = any(name in relaxations for name in _READ_OFF) and not problem.params.flops()
    if is_read_off or _may_read_unused(problem, outputs):
        return True
    loosest: dict[str, Any] = {
        name: values[-1] for name, values in relaxations.items() if values and name not in _EITHER
    }
    types = ({name: each for name in ROUNDED if name in relaxations} for each in ("bfloat16", "float16"))
    others = ({name: each} for name in _EITHER if name in relaxations for each in relaxations[name])
    in_fp8: list[dict[str, Any]] = [{"activation_block": 1 << 20, "activation_format": "e4m3fn"}] * (
        "activation_block" in relaxations
    )
    loose = dict.fromkeys(replace(declared, **loosest | choice) for choice in (*types, *others, *in_fp8))
    return any(Standard(numerics, statistical=False).judge(problem, outputs).passed for numerics in loose)


def widened(declared: Numerics, measured: Numerics) -> Numerics:
    """What it declares, and what it was measured to need."""
    changes: dict[str, Any] = {name: getattr(measured, name) for name in looser_fields(measured, declared)}
    if "accumulator_bits" in changes:
        changes["promote_every"] = measured.promote_every
    return replace(declared, **changes, batch_invariant=declared.batch_invariant and measured.deterministic)


def advice(declared: Numerics, needed: Numerics) -> list[Finding]:
    """What the errors are, and the declaration."""
    fields = looser_fields(needed, declared)
    restated = "activation_block" if "activation_format" in fields else None
    meanings = dict.fromkeys(_MEANINGS[name] for name in fields if name != restated)
    how = f"as measured; if that is intended, declare numerics={needed!r}"
    return [
        Finding(f"errors fit {' and '.join(meanings)}", keyed=False),
        Finding("looser", how, advice=True, keyed=False, declares=needed),
    ]
