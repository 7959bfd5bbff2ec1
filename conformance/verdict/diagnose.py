"""Say what is wrong, by experiments on a failed call: other memory, another layout, known faults, looser numerics."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.checks.calls import POISONS, Call, Outputs
from conformance.checks.diagnosis import Finding, describe_place, describe_values
from conformance.formats import Array
from conformance.formats.dtypes import float_format
from conformance.ops.base import Op
from conformance.verdict.judge import Judgement, Standard, identical

_Rerun = Callable[[Call], Outputs]
# Each hypothesis and each looser declaration costs a reference, so larger problems are only described.
_EXPERIMENT_ELEMENTS = 1 << 21


def diagnose(judgement: Judgement, standard: Standard, rerun: _Rerun, call: Call, outputs: Outputs) -> list[Finding]:
    """The cause if the evidence shows one, then the place, then a declaration that would pass."""
    problem = judgement.problem
    places, values = list[Finding](), list[Finding]()
    for expected, got in judgement.comparisons:
        if expected.wrong(got).any():
            places = list(describe_place(expected, got, problem.op.labels(problem)))
            values = list(describe_values(expected, got))
            break
    if problem.op.elements(problem.params) > _EXPERIMENT_ELEMENTS:
        return values + places
    if memory := explain_difference(rerun, call, outputs, standard.numerics.deterministic):
        return memory + places
    if call.layouts and standard.judge(problem, rerun(replace(call, layouts={}))).passed:
        layout = next(iter(call.layouts.values()))
        return [Finding("wrong only when its input is not contiguous and aligned", f"wrong only on {layout} input")]
    if cause := _matching_fault(judgement, standard, outputs):
        return [cause]
    looser = _looser_declaration(judgement, standard, outputs)
    if looser and not values:
        return looser
    return values + places + looser[-1:]


def explain_difference(rerun: _Rerun, call: Call, outputs: Outputs, deterministic: bool = True) -> list[Finding]:
    """What it means if the outputs change with the poison, or with nothing at all."""
    other = replace(call, poison="huge" if call.poison == "nan" else "nan")
    changed = rerun(other)
    if identical(outputs, changed):
        return []
    for one, two in zip(outputs, changed, strict=True):
        untouched = _holds_poison(one, call.poison) & _holds_poison(two, other.poison)
        if untouched.any():
            return [Finding("output never written", "" if untouched.all() else "part of the output never written")]
    if identical(outputs, rerun(call)) and identical(changed, rerun(other)):
        return [Finding("reads memory that is outside its inputs or was never written")]
    return [Finding("results differ from call to call")] if deterministic else []


def _holds_poison(array: Array, poison: str) -> Array:
    byte = 0x80 if poison == "nan" and array.dtype.name.endswith("fnuz") else POISONS[poison]
    return np.asarray((np.ascontiguousarray(array)[..., None].view(np.uint8) == byte).all(axis=-1))


def _matching_fault(judgement: Judgement, standard: Standard, outputs: Outputs) -> Finding | None:
    """The known fault under which the outputs pass. If several do, all are named and none is chosen."""
    problem, plain = judgement.problem, Standard(standard.numerics)
    if not any(np.any(got) for _, got in judgement.comparisons):
        return None  # too many faults give all zeros
    causes = [
        hypothesis.cause
        for hypothesis in problem.op.hypotheses(problem, outputs)
        if plain.judge(hypothesis.problem or problem, hypothesis.outputs or outputs).passed
    ]
    if len(causes) > 1:
        return Finding(causes[0], "fits each of: " + "; ".join(causes[:3]))
    return Finding(causes[0]) if causes else None


def _looser_declaration(judgement: Judgement, standard: Standard, outputs: Outputs) -> list[Finding]:
    problem, declared = judgement.problem, standard.numerics
    for numerics in _looser_numerics(problem.op, declared):
        if replace(standard, numerics=numerics).judge(problem, outputs).passed:
            fields = [name for name in problem.op.looser if getattr(numerics, name) != getattr(declared, name)]
            causes = dict.fromkeys(_MEANINGS.get(name, name.replace("_", " ")) for name in fields)
            return [
                Finding(f"errors fit {' and '.join(causes)}"),
                Finding("looser", f"if that is intended, this case passes with numerics={numerics!r}"),
            ]
    return []


_MEANINGS = {
    "intermediates": "16-bit intermediates",
    "activation_block": "activations quantized to int8",
    "operands": "operands rounded to FP8",
    "probabilities": "narrower probabilities",
    "accumulator_bits": "a narrow accumulator",
    "promote_every": "a narrow accumulator",
    "min_scale": "a floor on the scale",
    "fp8_max": "a maximum of 224",
    "flush_subnormals": "flushed subnormals",
    "split_k": "many 16-bit partial sums",
    "normalized_probabilities": "probabilities normalized before they are rounded",
}


def _looser_numerics(op: Op, declared: Numerics) -> Iterator[Numerics]:
    """The declaration with one field loosened, then with two."""
    steps = [(name, value) for name, values in op.looser.items() for value in values if _loosens(declared, name, value)]
    for changes in itertools.chain(itertools.combinations(steps, 1), itertools.combinations(steps, 2)):
        if len(dict(changes)) == len(changes):
            yield replace(declared, **dict(changes))


def _loosens(declared: Numerics, name: str, value: object) -> bool:
    current = getattr(declared, name)
    if name in ("intermediates", "probabilities"):
        return float_format(value).precision < float_format(current).precision
    return bool(value != current)
