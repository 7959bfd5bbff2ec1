"""Judge a backend on a model op. This runs in the harness, which leaves torch to the workers."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance.api import Numerics, Unavailable
from conformance.bounds import Measure
from conformance.errors import InputError
from conformance.models import limits, side_worker
from conformance.models.cache import cached_folder, fingerprint, source_digest, versions
from conformance.models.evaluation import Evaluation, Score, Scores, save_scores
from conformance.models.locate import locate
from conformance.models.plan import Plan
from conformance.models.prompts import passage_tokens, prompt_tokens, vocabulary_size
from conformance.models.results import Run
from conformance.op import Call, Caller, Finding, Problem, Refuted, Reply, Verdict
from conformance.ops.models import GENERATE, LM_EVAL, LOAD_CHECKPOINT
from conformance.references.checkpoint.flaws import header_remarks
from conformance.references.checkpoint.remarks import Flaw
from conformance.references.checkpoint.values import value_remarks

NEW_TOKENS = 6
# Each position or document is a sample of a twin's error, so few twins are needed.
GENERATION_TWINS, SCORE_TWINS = 4, 2
_LIBRARIES = ("torch", "transformers")
_CAUSES = {
    "logits": "the logits differ from the reference run's",
    "tokens": "the tokens are not the greedy ones",
    "score": "the score differs from the reference run's",
    "documents": "documents score differently than in the reference run",
    "expected": "the score is not the expected one",
}


def located(problem: Problem, folder: Path) -> Problem:
    """With its checkpoint found or made, and the parameters that this decides. A broken one is refused."""

    def compute() -> Problem:
        plan = Plan(locate(problem.params.path, folder), problem.params.quantization)
        for remark in itertools.chain(header_remarks(plan.checkpoint), value_remarks(plan.checkpoint)):
            if isinstance(remark, Flaw):
                raise InputError(str(remark))
            if remark.layer:
                raise Unavailable(f"the harness cannot read this: {remark}")
        params = problem.params.changed(quant_method=plan.checkpoint.method, experts=plan.experts, folder=folder)
        examiner = {LOAD_CHECKPOINT: load_checkpoint, GENERATE: generate, LM_EVAL: lm_eval}[problem.op]
        return replace(problem.changed(path=str(plan.path)), params=params, examiner=examiner)

    return problem.once("located", compute)


def load_checkpoint(problem: Problem, caller: Caller, numerics: Numerics) -> Verdict:
    p = problem.params
    run = _run(problem, caller, _same_as=locate(p.same_as, p.folder) if p.same_as else None, _expect=p.expect)
    return _joined(run.outcome, run)


def generate(problem: Problem, caller: Caller, numerics: Numerics) -> Verdict:
    side_worker.require("transformers", "accelerate")
    checkpoint, count = Plan.of(problem.arguments).checkpoint, problem.params.max_new_tokens or NEW_TOKENS
    prompts = prompt_tokens(checkpoint, problem.params.prompt)
    run = _run(problem, caller, prompts=prompts, max_new_tokens=count)
    tokens, logits = run.outcome
    size = vocabulary_size(checkpoint)
    if tokens.min() < 0 or tokens.max() >= size or (logits is not None and logits.shape[2] < size):
        raise Refuted("contract", "generate's tokens or logits do not fit the vocabulary", f"it has {size} tokens")
    texts = [prompt + row for prompt, row in zip(prompts, tokens.tolist(), strict=True)]
    runs = np.load(_reference(_save_logits, run, GENERATION_TWINS, texts, count) / "logits.npy")
    if not np.isfinite(runs).all():
        raise InputError(f"{checkpoint.path}: the reference run gives NaN; `conformance check-model` may show why")
    logits = None if logits is None else logits[..., : runs.shape[2]]  # an engine may pad its vocabulary
    measures = list(limits.check_generation(tokens, logits, runs, routed=bool(problem.params.experts)))
    equal = int((runs[0].argmax(axis=1) == tokens.reshape(-1)).sum())
    details = {"greedy_tokens": {"equal": equal, "of": tokens.size}, "not_observed": ["logits"] * (logits is None)}
    return _with_layers(_verdict(measures, details), run, caller)


def lm_eval(problem: Problem, caller: Caller, numerics: Numerics) -> Verdict:
    side_worker.require("transformers", "accelerate", "lm_eval")
    p = problem.params
    include_path = (p.folder / p.include_path).absolute() if p.include_path else None
    if include_path and not include_path.is_dir():
        raise InputError(f"include_path: there is no folder {include_path}")
    tasks = tuple(name.strip() for name in p.task.split(","))
    evaluation = Evaluation(tasks, include_path, p.metric, p.num_fewshot, p.limit, p.model_args)
    run = _run(problem, caller, _evaluation=evaluation)
    scores: dict[str, Score] = run.outcome.tasks
    by_token: list[Measure] = []
    shown: dict[str, Any] = {
        task: {"metric": score.metric, "value": _plain(score.value)} for task, score in scores.items()
    }
    measures = [_check_expected(task, score, p.expected, p.tolerance) for task, score in scores.items() if p.expected]
    if not p.expected_only:
        extra = fingerprint(include_path) if include_path else None
        folder = _reference(save_scores, run, SCORE_TWINS, evaluation, key=(extra, versions(["lm_eval"])))
        runs = list(map(Scores.of, json.loads((folder / "scores.json").read_text())))
        by_token += limits.check_prefixes(run.outcome, runs, routed=bool(p.experts))
        for task in runs[0].tasks:
            reference, *twins = (each.tasks[task] for each in runs)
            if not reference.parts or not math.isclose(
                reference.of_sum(sum(reference.parts)), reference.value, rel_tol=1e-4
            ):
                raise InputError(f"{task}: {reference.metric} is no sum over documents, so it needs expected_only")
            if task not in scores:
                raise Refuted("contract", "lm_eval leaves out a task", task)
            measures += limits.check_score(task, scores[task], reference, twins)
            shown[task] |= {
                "reference": _plain(reference.value),
                "legal": [_plain(end) for end in limits.score_range(reference, twins)],
            }
    verdict = _verdict([*measures, *by_token], {"scores": shown, "not_observed": ["logits"] * (not by_token)})
    return _with_layers(verdict, run, caller, has_reference=not p.expected_only)


def _plain(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _check_expected(task: str, score: Score, expected: float, tolerance: float) -> Measure:
    share = abs(score.value - expected) / tolerance if math.isfinite(score.value) else math.inf
    return Measure("expected", share, f"{task}: {score.metric} is {score.value:.4g}, not {expected:g} ± {tolerance:g}")


def _run(problem: Problem, caller: Caller, **arguments: Any) -> Run:
    """Arguments that start with an underscore are for the driver alone."""
    return caller(Call({**problem.arguments, **arguments}, driver=partial(_drive, problem.op.name))).report


def _with_layers(verdict: Verdict, run: Run, caller: Caller, *, has_reference: bool = True) -> Verdict:
    """The verdict on the whole, joined with that on each layer of the run."""
    found = None
    if run.layers:
        inputs = _reference(_save_inputs, run, passage_tokens(run.plan.checkpoint)) if has_reference else None
        again: Run = caller(Call({}, driver=partial(_drive_layers, inputs))).report
        run = replace(run, audit=again.audit)
        if again.outcome:
            found = side_worker.ask(_judge_layers, inputs, run.plan, again.noise, again.outcome)
    unseen = ["layers"] if found is None else ["some layers"] * bool(found.details["layers"]["unchecked"])
    details = {**verdict.details, "not_observed": [*verdict.details["not_observed"], *unseen]}
    return _joined(replace(verdict, details=details), run, found)


# These run in workers, the only processes that may import torch.


def _drive(op: str, host: Any, key: int, call: Call) -> Reply:
    from conformance.models.drivers import drive

    return Reply(report=drive(op, host, key, call.arguments))


def _drive_layers(inputs: Path | None, host: Any, key: int, call: Call) -> Reply:
    from conformance.models.drivers import drive_layers

    return Reply(report=drive_layers(inputs))


def _save_inputs(*arguments: Any) -> None:
    from conformance.models.layerwise.inputs import save_inputs

    save_inputs(*arguments)


def _judge_layers(*arguments: Any) -> Verdict:
    from conformance.models.layerwise.judge import judge_layers

    return judge_layers(*arguments)


def _save_logits(*arguments: Any) -> None:
    from conformance.models.reference import save_logits

    save_logits(*arguments)


def _reference(function: Callable[..., None], run: Run, *arguments: Any, key: object = None) -> Path:
    """The folder that `function` fills for the run's plan. It is kept for all backends of the same arithmetic."""
    plan = replace(run.plan, route=run.plan.route if run.plan.route == "weight_only" else None)
    # What no twin shows is left out, so that more backends share one entry.
    noise = replace(run.noise, flush_subnormals=False, min_scale=run.noise.min_scale * (run.noise.min_scale > 1e-9))
    ours = source_digest("models/*.py", "models/layerwise/*.py", "models/tasks/*", "references/**/*.py", "formats/*.py")
    key = (
        function.__name__,
        plan,
        fingerprint(plan.checkpoint.path),
        noise,
        arguments,
        ours,
        versions(_LIBRARIES),
        key,
    )
    return cached_folder("references", key, lambda folder: side_worker.ask(function, folder, plan, noise, *arguments))


def _verdict(measures: Sequence[Measure], details: dict[str, Any]) -> Verdict:
    failed = [measure for measure in measures if not measure.passed]
    if not failed:
        return Verdict(max(measures, key=lambda measure: measure.share), details=details)
    return Verdict(failed[0], [Finding(_CAUSES[failed[0].check])], details)


def _joined(whole: Verdict, run: Run, layers: Verdict | None = None) -> Verdict:
    """A kernel that failed its audit, or a layer that is wrong, fails the case and explains a failure of the whole."""
    details = {**whole.details, **run.details, **(layers.details if layers else {})}
    failed = [each for each in (whole, run.audit, layers) if each and not each.measure.passed]
    if not failed:
        return replace(max(whole, layers or whole, key=lambda each: each.measure.share), details=details)
    measure = replace(failed[0].measure, message="\n".join(each.measure.message for each in failed))
    return Verdict(measure, [finding for each in failed for finding in each.findings], details)
