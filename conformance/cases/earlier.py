"""The call that a case with a `call_sequence` comes after."""

from conformance.cases.case import Case
from conformance.cases.claims import Method
from conformance.cases.fitting import Aim, axes_of, nearest_case
from conformance.cases.inputs import build_problems
from conformance.op import Sequel


def sequel_of(case: Case, method: Method, seed: int) -> Sequel:
    """It has other data and, before `after_larger`, the nearest shape that is claimed to one over twice as long."""
    earlier, kind = case, case.values["call_sequence"]
    if kind == "after_larger":
        axes, sizes = axes_of(case.op), dict[str, object]()
        for name, param in axes.items():
            size = case.values[name]
            if param.kind == "lengths":
                sizes[name] = (*(2 * length + 70 for length in size), 1)
            elif param.most:
                sizes[name] = min(size + 1, param.most) if size < 16 else size
            else:  # as well aligned as the case's own
                sizes[name] = size + 64 * (min(size, 1024) // 64 + 2)
        earlier = nearest_case(method, {**case.values, **dict.fromkeys(axes)}, case.pattern, Aim(sizes)) or case
    return Sequel(kind, build_problems(earlier, ~seed)[0].arguments)
