"""Will this model run correctly on this backend? The answer of `conformance check-model`, as lines of text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from conformance.cases import Case, Task, make_case, tasks_of
from conformance.cases.claims import BackendInfo, through_kernels
from conformance.engine import Outcome, Runner
from conformance.files.results import SKIPPED
from conformance.models.plan import Plan
from conformance.models.results import LayerOutcome
from conformance.op import Op
from conformance.ops.models import GENERATE, LOAD_CHECKPOINT
from conformance.references.checkpoint.flaws import header_flaws, value_flaws
from conformance.references.checkpoint.layers import Flaw

Answer = Literal["yes", "unserved", "wrong"]
Say = Callable[[str], None]
_MOST_FLAWS, _MOST_LINES = 30, 8


def _names(names: Sequence[str]) -> str:
    """Indented lines that list the names: many as `model.layers.{0-29}.mlp.{gate_proj,up_proj}`."""
    numbered: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for parts in (name.split(".") for name in names):
        numbered[tuple("" if part.isdigit() else part for part in parts)].append(parts)
    leaves: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for group in numbered.values():
        *parent, leaf = map(_choices, zip(*group, strict=True))
        leaves[tuple(parent)].append(leaf)
    lines = [".".join([*parent, _choices(held)]) for parent, held in leaves.items()]
    lines = list(names) if len(names) <= _MOST_LINES // 2 else lines
    more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
    return "".join(f"\n    {line}" for line in lines[:_MOST_LINES] + more)


def _choices(parts: Iterable[str]) -> str:
    words = list(dict.fromkeys(parts))
    numbers = sorted(int(word) for word in words if word.isdigit())
    if len(numbers) > 2 and numbers[-1] - numbers[0] + 1 == len(words):
        return f"{{{numbers[0]}-{numbers[-1]}}}"
    return words[0] if len(words) == 1 else f"{{{','.join(words)}}}"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe(plan: Plan, say: Say) -> None:
    """The checkpoint's schemes."""
    checkpoint = plan.checkpoint
    kind = checkpoint.settings.get("model_type") or checkpoint.settings.get("general.architecture") or "unknown model"
    files = len({tensor.file for tensor in checkpoint.tensors.values()})
    method = f"quantized as {checkpoint.method}" if checkpoint.method != "none" else "not quantized"
    say(f"{checkpoint.path}: {kind}, {method}, {_count(len(checkpoint.tensors), 'tensor')} in {_count(files, 'file')}")
    schemes: dict[str, list[str]] = defaultdict(list)
    for name, layer in checkpoint.layers.items():
        origin = f"quantized on load from {layer.dtype}" if plan.on_load(layer) else f"stored as {layer.dtype}"
        schemes[f"{plan.scheme(layer)}, {origin}"].append(name)
    say("\nSchemes (weights x activations)")
    for scheme, names in schemes.items():
        say(f"  {scheme}: {_count(len(names), 'layer')}{_names(names)}")
    if checkpoint.kv_tensors:
        say(f"  FP8 KV-cache scales: {_count(len(checkpoint.kv_tensors), 'attention module')}")


def find_flaws(plan: Plan, say: Say) -> list[Flaw]:
    """Read every tensor, and tell what is wrong with the checkpoint itself."""
    checkpoint = plan.checkpoint
    flaws = [*header_flaws(checkpoint), *value_flaws(checkpoint)]
    if not checkpoint.layers:
        flaws.append(Flaw(f"{checkpoint.path}: there is no linear layer in it"))
    say(f"\nCheckpoint: {_count(len(flaws), 'problem') if flaws else 'sound'}")
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    for flaw in flaws[:_MOST_FLAWS]:
        say("  " + flaw.removeprefix(f"{folder}/").removeprefix(f"{folder}: "))
    if len(flaws) > _MOST_FLAWS:
        say(f"  and {len(flaws) - _MOST_FLAWS} more")
    return flaws


def check_backend(
    runner: Runner, backend: BackendInfo, plan: Plan, flaws: Sequence[Flaw], say: Say, *, every_layer: bool, whole: bool
) -> Answer:
    """Run the sound layers through a backend's kernels, or have an engine load the model."""
    say(f"\nBackend {backend.name}")
    ops, statuses = [GENERATE] * whole, list[str]()
    if own := [op for op in (LOAD_CHECKPOINT, GENERATE) if any(method.op == op.name for method in backend.methods)]:
        ops = list(dict.fromkeys([own[0], *ops]))
    else:
        statuses += _check_kernels(runner, backend, plan, flaws, say, every_layer)
    for op in ops:
        if flaws:
            say(f"  {op.name}: not run on a checkpoint with problems")
            continue
        for task in tasks_of(_case(op, plan), [backend]):
            result = runner.run(task)
            statuses.append(result.status)
            say(
                f"  {op.name}: {result.status}"
                + "".join(f"\n    {line}" for line in (result.message or result.behaviour).splitlines())
            )
    if set(statuses) - {"passed", "not run", *SKIPPED}:
        return "wrong"
    return "unserved" if set(statuses) & set(SKIPPED) else "yes"


def _check_kernels(
    runner: Runner, backend: BackendInfo, plan: Plan, flaws: Sequence[Flaw], say: Say, every_layer: bool
) -> Iterable[str]:
    quantized = [name for name, layer in plan.checkpoint.layers.items() if plan.scheme(layer).weight]
    flawed = {flaw.layer for flaw in flaws}
    names = [name for name in quantized if name not in flawed]
    if flaws and plan.checkpoint.kv_tensors:  # its scales may be among the flawed
        plan = replace(plan, kv_cache_dtype=None)
    if not quantized and not plan.kv_cache_dtype:
        say("  no layer is quantized, so no kernel has a part in it; --quantization quantizes it on load")
        return []
    outcomes = _survey(runner, backend, plan, names, every_layer)
    groups: dict[tuple[str, str], list[LayerOutcome]] = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.status, outcome.reason].append(outcome)
    for (status, reason), group in groups.items():
        reason = "one of their scheme and shape was; --all-layers runs them too" if status == "not run" else reason
        listed = "" if status in ("passed", "not run") else _names([outcome.name for outcome in group])
        say(f"  {status}: {_count(len(group), 'layer')}: {reason}{listed}")
        if group[0].evidence:
            say("\n".join(f"    {line}" for line in group[0].evidence.splitlines()))
    if len(names) < len(quantized):
        say(f"  not run: {_count(len(quantized) - len(names), 'layer')} with problems")
    return {outcome.status for outcome in outcomes}


def _survey(
    runner: Runner, backend: BackendInfo, plan: Plan, names: list[str], every_layer: bool
) -> list[LayerOutcome]:
    def run() -> list[LayerOutcome]:
        runner.admit(task)
        session = runner.session(task)
        session.hook("before_case")
        outcomes = session.apply(_survey_in_worker, plan, names, every_layer)
        session.hook("after_case")
        return outcomes

    task = Task(_case(LOAD_CHECKPOINT, plan), backend, through_kernels(LOAD_CHECKPOINT))
    if isinstance(done := runner.attempt(task, run), Outcome):
        evidence = done.verdict.measure.message
        reason, evidence = (str(done.verdict.findings[0]), evidence) if done.verdict.findings else (evidence, "")
        return [
            LayerOutcome(name, done.status, reason, evidence) for name in names or plan.checkpoint.attention_modules
        ]
    return done


def _survey_in_worker(*arguments: Any) -> list[LayerOutcome]:
    from conformance.models.survey import survey  # it imports torch, which only a worker may

    return survey(*arguments)


def _case(op: Op, plan: Plan) -> Case:
    settings = {"quantization": plan.quantization, "kv_cache_dtype": plan.kv_cache_dtype, "route": plan.route}
    return make_case(op.name, next(iter(op.patterns)), path=str(plan.path), **settings)
