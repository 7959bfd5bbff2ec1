"""What a case costs, and the cheaper way to run a large one."""

from conformance.cases.case import Case

# In `cost`'s units, of which the judge gets through about ten million a second.
SMALL, LARGE, LARGEST = 1 << 20, 1 << 23, 1 << 26


def cost(case: Case) -> float:
    """About the judge's work and, unless the case is optional, that of a CPU kernel which pads to whole blocks."""
    if case.source:  # it decides some axes, which count as 1 until it is read
        case = case.changed(**{name: 1 for name in case.params.units() if case.values.get(name, 1) is None})
    p = case.params.costed()
    judged, units = case.judged.costed() if p.sampled else p, p.units()
    sizes = {axis: judged.size_of(axis) for axis in units}
    own = case.op.effort * (sum(tensor.elements(sizes.get) for tensor in judged.tensors) + judged.flops() / 64)
    if case.optional:
        return own
    padded = {axis: -(-(p.size_of(axis) or 0) // unit) * unit for axis, unit in units.items()}
    return own + (sum(tensor.elements(padded.get) for tensor in p.tensors) + p.flops() / 64) / 8


def cheapest(case: Case, budget: float) -> Case:
    """A case that costs more than `budget` is judged through a sample, if that is cheaper."""
    if cost(case) <= budget or case.values["layout"] or case.values["call_sequence"]:
        return case
    return case if case.values["sampled"] else min(case, case.changed(sampled=True), key=cost)
