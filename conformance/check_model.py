"""Will this model run correctly on this backend? The answer of `conformance check-model`, as lines of text."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from conformance.cases import Case, Task, make_case, tasks_of
from conformance.cases.claims import BackendInfo, through_kernels
from conformance.engine import Outcome, Runner
from conformance.files.results import SETUP_CHECK, SKIPPED
from conformance.models.plan import Plan
from conformance.models.results import LayerOutcome
from conformance.models.verdicts import NOT_COVERED, Answer
from conformance.op import Op
from conformance.ops.models import GENERATE, LOAD_CHECKPOINT
from conformance.progress import tracked
from conformance.references.checkpoint.flaws import header_remarks
from conformance.references.checkpoint.remarks import Flaw, Gap, Remark
from conformance.references.checkpoint.values import value_remarks

Say = Callable[[str], None]
_MOST_FLAWS, _MOST_LINES = 30, 8
# A worker's survey, which is taken up for a second at a time so that its progress shows.
_outcomes: Iterator[LayerOutcome] = iter(())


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
        cache = checkpoint.config.cache
        kind = "FP8" if not cache or cache.family == "fp8" else cache.format
        words = (
            " for each head" * bool(cache and cache.granularity == "head")
            + ", and queries'" * checkpoint.config.queries
        )
        say(f"  {kind} KV-cache scales{words}: {_count(len(checkpoint.kv_tensors), 'attention module')}")


def examine_checkpoint(plan: Plan, say: Say) -> list[Remark]:
    """Read every tensor. Tell what is wrong with the checkpoint itself, and what the harness cannot read."""
    checkpoint = plan.checkpoint
    found = (*header_remarks(checkpoint), *value_remarks(checkpoint, partial(tracked, what="read")))
    remarks: list[Remark] = list(dict.fromkeys(found))
    if not checkpoint.layers:
        remarks.append(Gap(f"{checkpoint.path}: the harness finds no linear layer in it"))
    flaws, gaps = ([remark for remark in remarks if isinstance(remark, kind)] for kind in (Flaw, Gap))
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent

    def shown(remark: Remark) -> str:
        return remark.removeprefix(f"{folder}/").removeprefix(f"{folder}: ")

    sound = "no flaw in what the harness can read" if gaps else "sound"
    say(f"\nCheckpoint: {_count(len(flaws), 'problem') if flaws else sound}")
    for flaw in flaws[:_MOST_FLAWS]:
        say(f"  {shown(flaw)}")
    if len(flaws) > _MOST_FLAWS:
        say(f"  and {len(flaws) - _MOST_FLAWS} more")
    if gaps:
        say("\nNot covered: the harness cannot read this")
        alike: dict[str, list[Remark]] = defaultdict(list)
        for gap in gaps:  # those that differ only in their layers and shards are shown once
            alike[re.sub(r"\d+-of-\d+|\[\d+\]", "", gap.replace(gap.layer, ""))].append(gap)
        for first, *rest in alike.values():
            others = f"; the same in {_count(len(rest), 'more layer')}{_names([gap.layer for gap in rest])}"
            say(f"  {shown(first)}{others * bool(rest)}")
    return remarks


def check_backend(
    runner: Runner,
    backend: BackendInfo,
    plan: Plan,
    remarks: Sequence[Remark],
    say: Say,
    *,
    every_layer: bool,
    whole: bool,
) -> Answer:
    """Run the sound layers through a backend's kernels, or have an engine load the model."""
    say(f"\nBackend {backend.name}")
    ops, statuses = [GENERATE] * whole, list[str]()
    if own := [op for op in (LOAD_CHECKPOINT, GENERATE) if any(method.op == op.name for method in backend.methods)]:
        ops = list(dict.fromkeys([own[0], *ops]))
    else:
        statuses += _check_kernels(runner, backend, plan, remarks, say, every_layer)
    for op in ops:
        if any(isinstance(remark, Flaw) or remark.layer for remark in remarks):
            say(f"  {op.name}: not run on a checkpoint that has problems, or cannot all be read")
            continue
        for task in tasks_of(_case(op, plan), [backend]):
            result = runner.run(task)
            statuses.append(_status(result.status, result.check))
            lines = (result.message or result.behaviour).splitlines()
            say(f"  {op.name}: {statuses[-1]}" + "".join(f"\n    {line}" for line in lines))
    if set(statuses) - {"passed", "not run", NOT_COVERED, *SKIPPED}:
        return "wrong"
    if set(statuses) & set(SKIPPED):
        return "unserved"
    return "unchecked" if remarks or NOT_COVERED in statuses else "yes"


def _status(status: str, check: str) -> str:
    """What the harness cannot do, or cannot decide, is not held against a backend."""
    is_ours = status in ("error", "inconclusive") or (status == "unavailable" and check != SETUP_CHECK)
    return NOT_COVERED if is_ours else status


def _check_kernels(
    runner: Runner, backend: BackendInfo, plan: Plan, remarks: Sequence[Remark], say: Say, every_layer: bool
) -> Iterable[str]:
    layers, marked = plan.checkpoint.layers, {remark.layer for remark in remarks}
    quantized = [name for name, layer in layers.items() if plan.scheme(layer).weight]
    names = [name for name in quantized if name not in marked]
    scaled = plan.checkpoint.attention_scales
    marked |= {
        owner for owner, held in scaled.items() for each in held.values() if each.name.rpartition(".")[0] in marked
    }
    attention = [owner for owner in plan.quantized_attention if owner not in marked]
    if not quantized and not plan.quantized_attention:
        say("  no layer is quantized, so no kernel has a part in it; --quantization quantizes it on load")
        return []
    outcomes = _survey(runner, backend, plan, names, attention, every_layer)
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
        say(f"  not run: {_count(len(quantized) - len(names), 'layer')} with problems, or not covered")
    return {outcome.status for outcome in outcomes}


def _survey(
    runner: Runner, backend: BackendInfo, plan: Plan, names: list[str], attention: list[str], every_layer: bool
) -> list[LayerOutcome]:
    def run() -> Iterator[LayerOutcome]:
        runner.admit(task)
        session = runner.session(task)
        session.hook("before_case")
        session.apply(_begin_survey, plan, names, attention, every_layer)
        while some := session.apply(_go_on):
            yield from some
        session.hook("after_case")

    task, outcomes = Task(_case(LOAD_CHECKPOINT, plan), backend, through_kernels(LOAD_CHECKPOINT)), list[LayerOutcome]()
    shown = tracked(run(), "run", len(names) + len(attention))
    if isinstance(done := runner.attempt(task, lambda: outcomes.extend(shown)), Outcome):
        evidence, seen = done.verdict.measure.message, {outcome.name for outcome in outcomes}
        reason, evidence = (str(done.verdict.findings[0]), evidence) if done.verdict.findings else (evidence, "")
        stopped = LayerOutcome("", _status(done.status, done.verdict.measure.check), reason, evidence)
        outcomes += [stopped.of(name) for name in [name for name in (*names, *attention) if name not in seen] or seen]
    return outcomes


def _begin_survey(*arguments: Any) -> None:
    from conformance.models.survey import survey  # it imports torch, which only a worker may

    global _outcomes
    _outcomes = survey(*arguments)


def _go_on(host: object) -> list[LayerOutcome]:
    some, deadline = [], time.monotonic() + 1
    for outcome in _outcomes:
        some.append(outcome)
        if time.monotonic() > deadline:
            break
    return some


def _case(op: Op, plan: Plan) -> Case:
    settings = {"quantization": plan.quantization, "kv_cache_dtype": plan.kv_cache_dtype, "route": plan.route}
    return make_case(op.name, next(iter(op.patterns)), path=str(plan.path), **settings)
