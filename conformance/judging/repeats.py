"""What it means when the same arguments give different outputs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.formats import Array
from conformance.judging.standard import identical
from conformance.op import POISONS, Call, Finding, Outputs

Rerun = Callable[[Call], Outputs]

VARYING = Finding("results differ from call to call", between_calls=True)
INTERMITTENT = replace(VARYING, text=f"{VARYING}: repeated, this one passes")


def other_poison(call: Call) -> str:
    return "huge" if call.poison == "nan" else "nan"


def explain_difference(rerun: Rerun, call: Call, outputs: Outputs, deterministic: bool = True) -> list[Finding]:
    """What it means if the outputs change with the poison, or with nothing at all."""
    other = replace(call, poison=other_poison(call))
    changed = rerun(other)
    if identical(outputs, changed):
        return []
    for one, two in zip(outputs, changed, strict=True):
        untouched = _holds_poison(one, call.poison) & _holds_poison(two, other.poison)
        if untouched.any():
            text = "" if untouched.all() else "part of the output never written"
            return [Finding("output never written", text, cause=True, between_calls=True)]
    if identical(outputs, rerun(call)) and identical(changed, rerun(other)):
        return [Finding("reads memory that is outside its inputs or was never written", cause=True, between_calls=True)]
    return [VARYING] if deterministic else []


def _holds_poison(array: Array, poison: str) -> Array:
    byte = 0x80 if poison == "nan" and array.dtype.name.endswith("fnuz") else POISONS[poison]
    return np.asarray((np.ascontiguousarray(array)[..., None].view(np.uint8) == byte).all(axis=-1))
