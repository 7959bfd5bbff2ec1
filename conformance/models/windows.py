"""Judge a large call a few of its weight's rows at a time, so that no float64 copy of a whole layer is made."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from conformance.diagnosis.examine import examine
from conformance.judging.standard import Standard
from conformance.op import Call, Caller, Problem, Reply, Verdict

# A window has about this many elements, and starts where every format's blocks do.
_ELEMENTS, _STEP = 1 << 21, 128
_Window = tuple[slice, ...]


def examine_by_windows(problem: Problem, caller: Caller, standard: Standard) -> Verdict:
    """The kernel is called on the whole. The first failure, or else the verdict nearest to its limit."""
    if len(parts := list(_parts(problem))) < 2:
        return examine(problem, caller, standard, relations=False)
    whole = cache(lambda poison: caller(Call(problem.arguments, poison)))
    (output,), verdicts = problem.op.outputs(problem), list[Verdict]()

    def cropped(window: _Window, call: Call) -> Reply:
        reply = whole(call.poison)
        fits = [each.shape for each in reply.outputs] == [output.shape]
        return replace(reply, outputs=(reply.outputs[0][window],) if fits else ())

    for part, window, title in parts:
        verdict = examine(part, partial(cropped, window), standard, relations=False, explain=False)
        if not verdict.measure.passed:  # a diagnosis makes calls of its own, which it can if the part fails alone too
            alone = examine(part, caller, standard, relations=False)
            verdict = verdict if alone.measure.passed else alone
            return replace(verdict, measure=replace(verdict.measure, message=f"{title}: {verdict.measure.message}"))
        part.forget()
        verdicts.append(Verdict(verdict.measure))
    return max(verdicts, key=lambda verdict: verdict.measure.share)


def _parts(problem: Problem) -> Iterator[tuple[Problem, _Window, str]]:
    """Each smaller problem, with its place in the output. None unless that is one tensor, which has the rows' axis."""
    op, p = problem.op, problem.params
    axis = "n" if "n" in op.parameters else "m"
    if axis not in op.parameters or len(p.output_tensors) != 1 or op.elements(p) <= 2 * _ELEMENTS:
        return
    length = p.size_of(axis)
    step = -(-length * _ELEMENTS // op.elements(p) // _STEP) * _STEP or _STEP

    def shapes(size: int) -> dict[str, tuple[int, ...]]:
        sized = p.changed(**{axis: size})
        return {**op.shapes(sized), "": op.outputs(replace(problem, params=sized))[0].shape}

    one, two = shapes(step), shapes(2 * step)
    if one[""] == two[""] or (getattr(p, "granularity", "") == "block" and _STEP % (getattr(p, "group_size", 0) or 1)):
        return
    for start in range(0, length, step):
        stop = min(start + step, length)
        windows = {
            name: tuple(
                slice(start // step * first, last) if first != second else slice(None)
                for first, second, last in zip(one[name], two[name], shape, strict=True)
            )
            for name, shape in shapes(stop).items()
        }
        part = problem.changed(**{name: problem.arguments[name][windows[name]] for name in windows if name})
        yield replace(part, params=p.changed(**{axis: stop - start})), windows[""], f"in {axis} from {start}"
