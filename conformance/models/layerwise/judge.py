"""Hold the outputs of a backend's layers to the reference's layers. This runs in the reference's worker."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product as every_pair
from pathlib import Path

import torch
from torch import Tensor

from conformance.bounds import Measure
from conformance.models.layerwise import legal
from conformance.models.layerwise.inputs import EXPERT_TOKENS, PARTS, cache_side
from conformance.models.layerwise.legal import DEVIATIONS, Legal
from conformance.models.layerwise.recording import DECODED, Answer, read_inputs
from conformance.models.layerwise.rounding import (
    Quantizer,
    Side,
    activation_quantizers,
    between,
    legal_weights,
    quotient_error,
)
from conformance.models.limits import WORST
from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.models.reference import Reference
from conformance.op import Finding, Verdict

_BLOCK = 32
_MOST_NAMED = 4
_CAUSES = {
    "layer gain": "a layer's output is too large or too small on the reference's inputs",
    "layer error": "a layer's output is wrong on the reference's inputs",
}


@dataclass(frozen=True)
class _Result:
    """`gain_limit` is that of the layer as a whole."""

    name: str
    measure: Measure
    gain_limit: float


@torch.no_grad()
def judge_layers(host: object, folder: Path, plan: Plan, noise: Noise, answers: Mapping[str, Answer]) -> Verdict:
    """The first layer that is wrong, or else the one nearest to its limit."""
    parts, results, unseen = json.loads((folder / PARTS).read_text()), list[_Result](), set[str]()
    stacks = {name: {layer for expert in experts for layer in expert} for name, experts in parts["stacks"].items()}
    for name, arguments in read_inputs(folder):
        if (answer := answers.get(name)) is None:
            unseen |= set() if name in stacks else {name}
            continue
        outputs = [torch.from_numpy(output).float() for output in answer.outputs]
        if name in stacks:
            results += _stack(plan, noise, parts["stacks"][name], arguments, outputs[0], answer.sizes)
        elif name in plan.checkpoint.layers:
            layer = plan.checkpoint.layers[name]
            ways = [None] if name in parts["tables"] else activation_quantizers(plan, layer, noise)
            sides = [_activations(way, arguments[0], answer.sizes, noise) for way in ways]
            candidates = (legal.product(x, w, noise) for w in legal_weights(plan, layer, noise) for x in sides)
            results.append(_best(name, outputs[0], candidates, _phases(len(outputs[0]))))
        else:
            for index, side in enumerate(("keys", "values")):
                got, caches = outputs[index].flatten(1), _caches(plan, noise, name, index, arguments[index])
                results.append(_best(f"{name}, cached {side}", got, caches, _phases(len(got))))
    unseen = unseen.difference(*(layers for name, layers in stacks.items() if name in answers))
    return _verdict(results, unseen)


def _verdict(results: Sequence[_Result], unseen: set[str]) -> Verdict:
    failed = [result for result in results if not result.measure.passed]
    shown = failed[0] if failed else max(results, key=lambda result: result.measure.share)
    message, names = f"{shown.name}: {shown.measure.message}", [result.name for result in failed]
    if others := names[1:]:
        rest = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        message += f"\n{len(failed)} of {len(results)} layers are wrong, also {'; '.join(others[:_MOST_NAMED])}{rest}"
    widest = float(f"{max(result.gain_limit for result in results):.3g}")
    layers = {"checked": len(results), "unchecked": len(unseen), "wrong": names, "gain_limit": widest}
    findings = [Finding(_CAUSES[shown.measure.check])] if failed else []
    return Verdict(replace(shown.measure, message=message), findings, {"layers": layers})


def _phases(count: int) -> dict[str, Tensor]:
    rows = torch.arange(count)
    return {"": rows[:-DECODED], " on single tokens": rows[-DECODED:]}


def _activations(way: Quantizer | None, x: Tensor, sizes: list[int], noise: Noise) -> Side:
    if way is None:
        return Side(x)
    reach = quotient_error(noise, way.spec)
    if way.scale is not None or way.spec.granularity not in ("tensor", "block"):
        return way.side(x, reach)
    calls = [way.side(part, reach) for part in x.split(sizes)]
    doubts = [call.doubt for call in calls if call.doubt is not None]
    return replace(calls[0], values=torch.cat([call.values for call in calls]), doubt=torch.cat(doubts))


def _caches(plan: Plan, noise: Noise, owner: str, index: int, x: Tensor) -> Iterator[Legal]:
    """An engine on e4m3fnuz leaves a scale of 1 as it is, which is e4m3fn under half of it."""
    through = partial(cache_side, Reference(plan), owner, index)
    for gain in (1, 2)[: 1 + noise.engine]:
        value, doubt = (each / gain for each in between(partial(through, x * gain), quotient_error(noise)))
        greatest = through(torch.full_like(x, 1e30)) / gain
        if noise.fnuz or noise.engine:  # e4m3fnuz has one more code at the top
            doubt = doubt + (x.abs() > greatest) * greatest / 14
        if noise.flush_subnormals:
            doubt = doubt + value.abs() * (value.abs() < greatest / 448 / 64)
        yield Legal(value.flatten(1), legal.rounded(value, doubt, noise).flatten(1), 2 * noise.rounding)


def _stack(
    plan: Plan, noise: Noise, names: list[list[str]], arguments: list[Tensor], got: Tensor, sizes: list[int]
) -> Iterator[_Result]:
    """Each expert on the tokens that count for it alone; then, if all are right, their weighted sums."""
    x, ids, weights = arguments
    alone = min(EXPERT_TOKENS, len(x) // (len(names) + 1))
    start, everything = alone * len(names), torch.arange(len(x))
    value, variance, limits, bias, sound = torch.zeros_like(x), torch.zeros_like(x), torch.zeros(len(x)), 0.0, True
    for index, expert in enumerate(names):
        share = (weights * (ids == index)).sum(1)
        rows = everything[share != 0]
        name, own = expert[0].rpartition(".")[0], {"": torch.arange(alone)}
        result, best = _search(name, got[rows], _experts(plan, noise, expert, x, rows, sizes), own)
        yield result
        bias, sound = max(bias, best.bias), sound and result.measure.passed
        value[rows] += share[rows, None] * best.value
        variance[rows] += share[rows, None].square() * (best.variance + legal.rounded(best.value, None, noise))
        for phase in _phases(len(x) - start).values():
            if (chosen := torch.isin(rows, phase + start)).any():
                limits[phase + start] = limits[phase + start].clamp(min=best.gain_limit(torch.where(chosen)[0]))
    if sound:
        value, limits = value[start:], limits[start:] - bias

        def spread(weights: Tensor, rows: Tensor, width: int) -> Tensor:
            total = legal.blocks((weights * value[rows]).sum(0), width)
            return total * limits[rows].max().clamp(min=0) + DEVIATIONS * total.sqrt()

        summed = Legal(value, legal.rounded(value, None, noise) + variance[start:], bias, spread)
        result = _best(names[0][0].rsplit(".", 2)[0], got[start:], [summed], _phases(len(value)))
        yield replace(result, gain_limit=0)  # an error of gain has shown in the experts


def _experts(plan: Plan, noise: Noise, names: list[str], x: Tensor, rows: Tensor, sizes: list[int]) -> Iterator[Legal]:
    """A backend makes the same choice for all three layers, but gate and up have one input, and may be fused."""
    gate, _, down = layers = [plan.checkpoint.layers[name] for name in names]
    firsts, seconds = (activation_quantizers(plan, layer, noise) for layer in (gate, down))
    choices = [list(legal_weights(plan, layer, noise)) for layer in layers]
    for index, first, second in every_pair(range(max(map(len, choices))), firsts, seconds):
        side = _activations(first, x, sizes, noise)
        side = replace(side, values=side.values[rows], doubt=None if side.doubt is None else side.doubt[rows])
        weights = [each[min(index, len(each) - 1)] for each in choices]
        yield legal.expert(side, weights, partial(_inner, second), noise)


def _inner(way: Quantizer | None, inner: Tensor, reach: float) -> Side:
    """A dynamic scale for the whole tensor hangs on the other experts' tokens, so that any code may be the next one."""
    if way is not None and way.scale is None and way.spec.granularity == "tensor":
        scale = float(inner.abs().max()) / way.spec.element.max or 1.0
        return Side(inner, way.spec, torch.as_tensor(way.spec.element.ulp(inner.numpy() / scale) * scale).float())
    return Side(inner) if way is None else way.side(inner, reach)


def _best(name: str, got: Tensor, candidates: Iterable[Legal], phases: Mapping[str, Tensor]) -> _Result:
    return _search(name, got, candidates, phases)[0]


def _search(name: str, got: Tensor, candidates: Iterable[Legal], phases: Mapping[str, Tensor]) -> tuple[_Result, Legal]:
    """The legal arithmetic that explains `got` well, or else best. If none does, the one that is most like it."""
    rows, tried = torch.cat(list(phases.values())), list[tuple[float, _Result, Legal]]()
    for candidate in candidates:
        measures = list(_measures(got, candidate, phases))
        failed = next((measure for measure in measures if not measure.passed), None)
        limit = candidate.gain_limit(next(iter(phases.values())))
        result = _Result(name, failed or max(measures, key=lambda measure: measure.share), limit)
        if result.measure.share < 0.5:
            return result, candidate
        likeness = torch.cosine_similarity(got[rows].double(), candidate.value[rows].double()).mean()
        tried.append((2 - float(likeness.nan_to_num()) if failed else result.measure.share, result, candidate))
    return min(tried, key=lambda each: each[0])[1:]


def _measures(got: Tensor, right: Legal, phases: Mapping[str, Tensor]) -> Iterator[Measure]:
    """From the most telling to the least: the gain, that of each block of channels, and then what else is off."""
    rows, channels = torch.cat(list(phases.values())), got.shape[1]
    if not got[rows].isfinite().all():
        yield Measure("layer error", math.inf, "its output is NaN or infinite")
        return
    for width, (phase, chosen) in every_pair(dict.fromkeys([channels, min(_BLOCK, channels)]), phases.items()):
        gains, limits = right.gain(got, chosen, width)
        worst = int((gains.abs() / limits).argmax())
        gain, limit = float(gains[worst]), float(limits[worst])
        place = f" in channels {worst * width} to {min(worst * width + width, channels) - 1}" * (width < channels)
        message = f"its output{place}{phase} is {1 + gain:.4f} times the reference layer's; 1 ± {limit:.2g} is legal"
        yield Measure("layer gain", abs(gain) / limit, message)
    value, errors = right.value[rows], (got[rows] - right.value[rows]).square()
    allowed = right.variance[rows] + right.bias**2 * value.square() / WORST**2
    for axis, factor, what in ((None, WORST, ""), (1, DEVIATIONS, " at token {}"), (0, DEVIATIONS, " in channel {}")):
        shares = (errors / allowed).mean(axis).sqrt().reshape(-1) / factor
        worst = int(shares.argmax())
        size = float((errors.sum(axis) / value.square().sum(axis)).sqrt().reshape(-1)[worst])
        share = float(shares[worst])
        message = f"its RMS error{what.format(worst)} is {size:.2%} of its output, which is {share:.3g} times the limit"
        yield Measure("layer error", share, message)
