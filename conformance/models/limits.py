"""The limits on logits, greedy tokens and scores. They come from how far the reference's twins lie from it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from conformance.bounds import Measure
from conformance.formats import Array
from conformance.models.evaluation import Score, Scores

# A legal run errs no more than a twin does, so its typical error is under the twins' and its worst near theirs.
# These factors are what is allowed on top for chance.
TYPICAL, WORST = 2.0, 3.0
# Standard deviations, for a chance of about 1e-6 with the few dozen documents that the deviation is known from.
DEVIATIONS = 5.5
_LEAST_SAMPLES = 16


def _centred(logits: Array) -> Array:
    """A constant added to all logits changes nothing, so log-probabilities will do for them."""
    return np.asarray(logits - logits.mean(axis=-1, keepdims=True, dtype=np.float64))


def _rms(values: Array, axis: int | None = None) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(values), axis=axis)))


def check_generation(tokens: Array, logits: Array | None, runs: Array, *, routed: bool) -> Iterator[Measure]:
    """Hold `tokens[prompt, step]` and their logits to `runs[run, position, token]`: the reference, then its twins.

    In a `routed` model a near tie sends a token to another expert, so single positions bind nothing.
    """
    reference, chosen = _centred(runs[0]), tokens.reshape(-1)
    strays = np.array([_rms(_centred(twin) - reference, -1) for twin in runs[1:]])
    typical, worst, positions = float(_rms(strays)), float(strays.max()), np.arange(len(chosen))

    def place(position: object) -> str:
        return "prompt {}, step {}".format(*divmod(int(position), tokens.shape[1]))  # type: ignore[call-overload]

    if logits is not None:
        flat = logits.reshape(len(chosen), -1)
        if not np.isfinite(flat).all():
            yield Measure("logits", math.inf, f"they are NaN or infinite at {place(np.isfinite(flat).all(1).argmin())}")
            return
        errors, spread = _rms(_centred(flat) - reference, -1), f"the reference's logits spread by {_rms(reference):.3g}"
        median, limit = float(np.median(errors)), TYPICAL * typical
        yield Measure(
            "logits", median / limit, f"the median RMS error is {median:.3g}, the limit {limit:.3g}; {spread}"
        )
        if not routed:
            message = f"the RMS error is {errors.max():.3g} at {place(errors.argmax())}, the limit {WORST * worst:.3g}"
            yield Measure("logits", float(errors.max()) / (WORST * worst), message)
        if (skipped := flat.max(axis=1) > flat[positions, chosen]).any():
            yield Measure("tokens", math.inf, f"the token at {place(skipped.argmax())} is not its own logits' greatest")
    # The gap between two logits errs by √2 times as much as one does.
    gaps = reference.max(axis=1) - reference[positions, chosen]
    position = np.argsort(gaps)[len(gaps) * 3 // 4 if routed else -1]
    limit = DEVIATIONS * math.sqrt(2) * (typical if routed else worst)
    best = f"{gaps[position]:.3g} under the reference's token {reference[position].argmax()}"
    yield Measure(
        "tokens",
        float(gaps[position]) / limit,
        f"token {chosen[position]} at {place(position)} lies {best}; the limit is {limit:.3g}",
    )


def check_prefixes(got: Scores, runs: Sequence[Scores], *, routed: bool) -> Iterator[Measure]:
    """Hold the logits that follow each scored prefix to those of the reference, which comes first in `runs`."""
    prefixes = [prefix for prefix in got.logits if all(prefix in run.logits for run in runs)]
    if len(prefixes) < _LEAST_SAMPLES:
        return
    own, reference, *twins = (_centred(np.array([run.logits[each] for each in prefixes])) for run in (got, *runs))
    errors = np.nan_to_num(_rms(own - reference, -1), nan=np.inf)
    strays = np.array([_rms(twin - reference, -1) for twin in twins])
    # Where only some tokens go to other experts, the median may be of either kind; the RMS is of both.
    limits = {0.5: _rms(strays)} if routed else {part: np.quantile(strays, part) for part in (0.5, 0.9)}
    for part, typical in limits.items():
        error, limit = float(np.quantile(errors, part, method="lower")), TYPICAL * float(typical)
        seen = f"after {1 - part:.0%} of {len(prefixes)} prefixes their RMS error is {error:.3g} or more"
        yield Measure("logits", error / limit, f"{seen}; the limit is {limit:.3g}")


def score_range(reference: Score, twins: Sequence[Score]) -> tuple[float, float]:
    """The least and the greatest legal score."""
    reach = _reach(reference, twins)
    ends = [reference.of_sum(sum(reference.parts) + end) for end in (-reach, reach)]
    is_share = set(reference.parts) <= {0, 1}
    return (max(min(ends), 0), min(max(ends), 1)) if is_share else (min(ends), max(ends))


def _strays(reference: Score, twins: Sequence[Score]) -> Array:
    return np.array([twin.parts for twin in twins]) - np.array(reference.parts)


def _reach(reference: Score, twins: Sequence[Score]) -> float:
    """How far the sum over documents may lie from the reference's.

    Independent documents add their variances. Where they err together, the twins' own sums show more than that.
    A right-or-wrong document may flip though no twin's did, so one flip is added.
    """
    strays = _strays(reference, twins)
    variance = max(np.square(strays).sum(axis=1).mean(), np.square(strays.sum(axis=1)).mean())
    discrete = all(part == round(part) for part in reference.parts if math.isfinite(part))
    return DEVIATIONS * math.sqrt(variance + discrete)


def check_score(task: str, got: Score, reference: Score, twins: Sequence[Score]) -> Iterator[Measure]:
    """The score, and then the documents one by one, whose errors could cancel in it."""
    if len(got.parts) != len(reference.parts):
        yield Measure("score", math.inf, f"{task}: {len(got.parts)} documents were scored, not {len(reference.parts)}")
        return
    errors, (low, high) = np.array(got.parts) - np.array(reference.parts), score_range(reference, twins)
    total = float(errors.sum())
    share = abs(total) / _reach(reference, twins)
    legal = f"the reference's is {reference.value:.4g}, and {low:.4g} to {high:.4g} is legal"
    yield Measure(
        "score", share if math.isfinite(share) else math.inf, f"{task}: {got.metric} is {got.value:.4g}; {legal}"
    )
    if any(part != round(part) for part in reference.parts) and len(errors) >= _LEAST_SAMPLES and math.isfinite(total):
        error, limit = float(_rms(errors)), WORST * float(_rms(_strays(reference, twins)))
        yield Measure(
            "documents", error / limit, f"{task}: the RMS error of a document is {error:.3g}, the limit {limit:.3g}"
        )
