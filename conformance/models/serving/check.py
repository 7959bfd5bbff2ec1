"""Can a backend serve this model, and is it right at the model's shapes? The answer, as lines of text."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from conformance.cases import BackendInfo
from conformance.files.results import CaseResult
from conformance.models.serving.dispatch import Result
from conformance.models.serving.running import Engine, Trial
from conformance.models.serving.steps import Model
from conformance.models.serving.table import HEADER, Table
from conformance.models.verdicts import Answer

Say = Callable[[str], None]
_MOST_EVIDENCE, _SILENT_SECONDS = 8, 20
_VERDICTS: Mapping[Answer, str] = {
    "yes": "yes, {name} claims every call that the model needs, and all that was run is right",
    "unserved": "no, {name} cannot serve all of it: {detail}",
    "wrong": "no, {name} gets it wrong: {detail}",
    "unchecked": "unknown, {name} showed no fault, but the harness could not check all of it ({detail})",
}


def check_shapes(model: Model, backends: Sequence[BackendInfo], engine: Engine, say: Say) -> dict[str, Answer]:
    """Run the model's calls on each backend, and give the answers by name."""
    say("\n".join([model.title, *model.notes]))
    if model.uncovered:
        say("\nNot covered by the harness" + "".join(f"\n  {part}" for part in model.uncovered))
    elif all(call.optional for step in model.steps for ways in step.ways.values() for call in ways[0]):
        say("No layer is quantized, so it needs no kernel; --quantization quantizes it on load.")
    found = {backend.name: _answer(model, _check(model, backend, engine, say)) for backend in backends}
    say("")
    for name, (answer, detail) in found.items():
        say("Verdict: " + _VERDICTS[answer].format(name=name, detail=detail))
    return {name: answer for name, (answer, _) in found.items()}


def _check(model: Model, backend: BackendInfo, engine: Engine, say: Say) -> list[tuple[str, Result]]:
    """Each result, with its step's name."""
    if not model.steps:
        return []
    say(f"\nBackend {backend.name}\n{HEADER}")
    trial, table, done = Trial(engine, backend, model.dtype), Table(model.dtype), list[tuple[str, Result]]()
    for place, step in enumerate(model.steps, 1):
        count, results, heard = f"{place}/{len(model.steps)}", dict[int, list[Result]](), time.monotonic()
        for turn, (tokens, ways) in enumerate(step.ways.items(), -len(step.ways)):
            if time.monotonic() - heard > _SILENT_SECONDS:
                say(f"  {count:5} {step.name}: now at {tokens} tokens")
                heard = time.monotonic()
            # The two kinds of data take turns, and the most tokens get the one that shows a missing term.
            results[tokens] = trial.serve(ways, dense=turn % 2 == 0)
        say("\n".join(table.rows(count, step.name, results)))
        done += [(step.name, result) for each in results.values() for result in each]
    for line in (*table.footnotes(), *_evidence([each for _, result in done for each in result.failures])):
        say(line)
    return done


def _evidence(failures: Sequence[CaseResult]) -> Iterator[str]:
    """The first case of each method and cause."""
    causes: dict[tuple[str, str, str], dict[str, CaseResult]] = {}
    for failure in failures:
        causes.setdefault((failure.op, failure.method, failure.cause), {})[failure.id] = failure
    for first, *others in (cases.values() for cases in causes.values()):
        yield f"\n  {first.status}: {first.id} ({first.method})" + f", and {len(others)} more like it" * bool(others)
        yield from (f"    {line}" for line in first.message.splitlines()[:_MOST_EVIDENCE])
        yield f"    repeat with: {first.replay}"


def _answer(model: Model, results: Sequence[tuple[str, Result]]) -> tuple[Answer, str]:
    def steps(state: str) -> str:
        counting = (each for each in results if each[1].state == state)
        return ", ".join(dict.fromkeys(name for name, r in counting if state == "wrong" or not r.call.optional))

    if wrong := steps("wrong"):
        return "wrong", wrong
    if unserved := steps("not claimed"):
        return "unserved", unserved
    gaps = [f"not run: {steps('not run')}"] * bool(steps("not run"))
    gaps += ["some parts are not covered"] * bool(model.uncovered)
    return "unchecked" if gaps else "yes", "; ".join(gaps)
