"""Run lm_eval, and keep each document's part of the score."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from conformance.api import Unavailable
from conformance.errors import InputError, suggest
from conformance.op import Refuted

TASKS = Path(__file__).parent / "tasks"
# The arguments that bear on a score whatever the model's type, so the reference run has them too.
PORTABLE = ("add_bos_token", "max_length", "prefix_token_id", "batch_size")
_BATCH_SIZE = 32
# Of this many positions, the logits of this many tokens from all over the vocabulary are kept.
_MOST_POSITIONS, _KEPT_LOGITS = 4096, 64
_LOGITS = "conformance_logits"


@dataclass(frozen=True)
class Score:
    """One task's metric.

    Attributes:
        parts: Each document's part: its value, or for a perplexity its log-likelihood.
        weight: What their sum is divided by: the number of documents, words or bytes.
    """

    metric: str
    value: float
    parts: list[float]
    weight: float

    def of_sum(self, total: float) -> float:
        """The score that this sum of the parts gives."""
        mean = total / self.weight
        if "perplexity" in self.metric:
            return math.exp(min(-mean, 700))
        return -mean / math.log(2) if self.metric.startswith("bits_per") else mean


@dataclass(frozen=True)
class Scores:
    """Each task's score, and some of the `logits` that follow each prefix that was scored, by the prefix's hash."""

    tasks: dict[str, Score]
    logits: dict[int, list[float]]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Scores":
        tasks = {task: Score(**score) for task, score in stored["tasks"].items()}
        return cls(tasks, {int(prefix): logits for prefix, logits in stored["logits"].items()})


@contextmanager
def _watched(model: Any) -> Iterator[dict[int, list[float]]]:
    """Fills with `Scores.logits`, if `model` is a causal `HFLM`. lm_eval's other models show no logits."""
    seen: dict[int, list[float]] = {}
    if getattr(model, "backend", None) != "causal" or not hasattr(model, "_model_call"):
        yield seen
        return
    call, stride = model._model_call, max(model.tokenizer.vocab_size // _KEPT_LOGITS, 1)

    def watched(inputs: Any, *arguments: Any, **options: Any) -> Any:
        logits = call(inputs, *arguments, **options)
        for row, kept in zip(inputs.tolist(), logits[..., : _KEPT_LOGITS * stride : stride], strict=True):
            if len(seen) < _MOST_POSITIONS:
                tokens = np.trim_zeros(row, "b")  # its padding
                prefixes = itertools.accumulate(tokens, lambda before, token: hash((before, token)))
                seen.update(zip(prefixes, kept.tolist(), strict=False))
        return logits

    model._model_call = watched
    try:
        yield seen
    finally:
        del model._model_call


@dataclass(frozen=True)
class Evaluation:
    """A case's tasks and their settings."""

    tasks: tuple[str, ...]
    include_path: Path | None = None
    metric: str | None = None
    num_fewshot: int | None = None
    limit: int | None = None
    model_args: str | None = None

    def arguments(self) -> dict[str, Any]:
        from lm_eval.utils import simple_parse_args_string

        return dict(simple_parse_args_string(self.model_args or ""))

    def evaluator(self) -> Callable[..., Any]:
        """Load the tasks. Gives `evaluate(model, model_args=None)`, which takes what `simple_evaluate` does."""
        import lm_eval

        manager, tasks = self._load()

        def evaluate(model: Any, model_args: Any = None) -> Any:
            options = {"num_fewshot": self.num_fewshot, "limit": self.limit, "bootstrap_iters": 0, "log_samples": True}
            if isinstance(model_args, Mapping):
                model_args = dict(model_args)
                options["batch_size"] = model_args.pop("batch_size", _BATCH_SIZE)
            with _watched(model) as logits:
                results = lm_eval.simple_evaluate(model, model_args, tasks, task_manager=manager, **options)
            return results and {**results, _LOGITS: logits}

        return evaluate

    def _load(self) -> tuple[Any, list[Any]]:
        from lm_eval.tasks import TaskManager

        manager = TaskManager(include_path=self.include_path, include_defaults=False)
        if any(name not in _LOCAL and name not in manager.all_tasks for name in self.tasks):
            manager = TaskManager(include_path=self.include_path)  # indexing lm_eval's own takes half a minute
        tasks = []
        for name in self.tasks:
            if name not in _LOCAL and name not in manager.all_tasks:
                raise InputError(f"there is no task {name!r}; {suggest(name, [*_LOCAL, *manager.all_tasks])}"[:300])
            try:
                tasks += manager.load([_local_task(name) if name in _LOCAL else name])["tasks"].values()
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                raise Unavailable(f"the data of the task {name} cannot be had: {reason}") from None
        return manager, tasks

    def wrap(self, model: Any, path: Path, *, portable_only: bool = False) -> Any:
        """One of transformers' models as lm_eval's."""
        from lm_eval.models.huggingface import HFLM
        from transformers import AutoTokenizer

        from conformance.models.architecture import pretrained

        try:
            tokenizer = pretrained(AutoTokenizer, path)
        except Exception as error:
            raise InputError(
                f"{path}: lm_eval needs a tokenizer, and none can be read ({type(error).__name__})"
            ) from None
        given = {name: value for name, value in self.arguments().items() if name in PORTABLE or not portable_only}
        if portable_only and "max_model_len" in self.arguments():
            given.setdefault("max_length", self.arguments()["max_model_len"])
        return HFLM(pretrained=model, tokenizer=tokenizer, **{"batch_size": _BATCH_SIZE, **given})

    def scores(self, results: Any) -> Scores:
        if not (isinstance(results, Mapping) and results.get("samples") and "results" in results):
            raise Refuted(
                "contract", "lm_eval does not return what `evaluate` gave it", f"got {type(results).__name__}"
            )
        tasks = {task: self._score(task, results["results"][task], rows) for task, rows in results["samples"].items()}
        return Scores(tasks, results.get(_LOGITS, {}))

    def _score(self, task: str, totals: Mapping[str, Any], samples: list[Any]) -> Score:
        keys = [key for key in totals if "," in key and "_stderr" not in key]
        wanted = (key for key in keys if self.metric in (None, key, key.partition(",")[0]))
        if (key := next(wanted, None)) is None:
            raise InputError(f"{task} has no metric {self.metric!r}; {suggest(self.metric, keys)}")
        metric, _, filter_name = key.partition(",")
        kept = sorted(
            (sample for sample in samples if sample["filter"] == filter_name), key=lambda sample: sample["doc_id"]
        )
        try:
            pairs = [
                value if isinstance(value, tuple | list) else (value, 1)
                for value in (sample[metric] for sample in kept)
            ]
            parts, weight = [float(part) for part, _ in pairs], float(sum(weight for _, weight in pairs))
        except (TypeError, ValueError):
            parts, weight = [], 1.0  # such as BLEU, which is no sum over documents
        return Score(key.removesuffix(",none"), float(totals[key]), parts, weight)


def _perplexity() -> dict[str, Any]:
    """Each sentence is scored from its second word on. A start token that all shared would make them err together."""
    return {
        "output_type": "loglikelihood",
        "doc_to_text": lambda doc: doc["text"].split()[0],
        "doc_to_target": lambda doc: " " + doc["text"].split(maxsplit=1)[1],
        "process_results": lambda doc, results: {"word_perplexity": (results[0][0], len(doc["text"].split()) - 1)},
        "metric_list": [{"metric": "word_perplexity", "aggregation": "weighted_perplexity", "higher_is_better": False}],
    }


def _exact_match() -> dict[str, Any]:
    first_word = [{"function": "regex", "regex_pattern": r"^\s*(\w+)"}, {"function": "take_first"}]
    return {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 2, "do_sample": False},
        "filter_list": [{"name": "first-word", "filter": first_word}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }


_LOCAL = {"perplexity": _perplexity, "exact_match": _exact_match}


def _local_task(name: str) -> dict[str, Any]:
    import datasets

    lines = (TASKS / f"{name}.jsonl").read_text().splitlines()
    data = {"test": datasets.Dataset.from_list(list(map(json.loads, lines)))}
    return {"task": name, "custom_dataset": lambda **_: data, "test_split": "test", **_LOCAL[name]()}


def save_scores(host: object, folder: Path, plan: Any, noise: Any, twins: int, evaluation: Evaluation) -> None:
    """Write the scores of the reference run, and then of each twin."""
    from conformance.models.reference import models

    runs = [
        evaluation.scores(evaluation.evaluator()(evaluation.wrap(model, plan.checkpoint.path, portable_only=True)))
        for model in models(plan, noise, twins)
    ]
    (folder / "scores.json").write_text(json.dumps(list(map(asdict, runs))))
