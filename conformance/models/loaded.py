"""Hold what a backend reports of a loaded checkpoint to what the reference reader finds in it."""

import fnmatch
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.bounds import Measure
from conformance.formats import FLOAT_DTYPES, Array, spelling_key
from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.models.weight_checks import WeightCheck, Wrong, close
from conformance.op import Finding, Refuted, Verdict
from conformance.references.checkpoint.layers import FLOATS, Layer
from conformance.references.checkpoint.reader import is_quantized_on_load
from conformance.references.checkpoint.schemes import UNQUANTIZED

_MOST_FINDINGS = 4


@dataclass(frozen=True)
class Report:
    """What a backend says of one layer, or of one attention module's KV cache.

    Attributes:
        given_as: The dtype that the runner over kernels handed a 16-bit weight to their quantizer in.
    """

    scheme: str = UNQUANTIZED
    dtype: str = ""
    scales: Mapping[str, Array] = field(default_factory=dict)
    weight: Callable[[], Array | None] = lambda: None
    details: Mapping[str, Any] = field(default_factory=dict)
    given_as: str | None = None

    @property
    def formats(self) -> list[str]:
        """The weights' format and, if they are quantized, the activations'."""
        return [spelling_key(side.strip().partition(":")[0]) for side in self.scheme.split(" x ")]

    @property
    def fnuz(self) -> bool:
        return "fnuz" in self.dtype or "fnuz" in self.scheme


def judge_loaded(plan: Plan, reports: Mapping[str, Report], noise: Noise, expect: str | None) -> Verdict:
    """Goes through one layer at a time."""
    wrongs: list[Wrong] = []
    share, behaviour = 0.0, set[str]()
    for name, layer in plan.checkpoint.layers.items():
        try:
            share = max(share, _check_layer(plan, layer, reports.get(name), noise, behaviour))
        except Wrong as wrong:
            wrongs.append(wrong.at(name))
    wrongs += [*_check_cache(plan, reports, noise), *_check_expected(reports, json.loads(expect or "{}"))]
    if not wrongs:
        return Verdict(Measure("weights", share), details={"behaviour": "; ".join(sorted(behaviour))})
    causes = list(dict.fromkeys(wrong.cause for wrong in wrongs))[:_MOST_FINDINGS]
    more = f" (and {len(wrongs) - 1} more)" * (len(wrongs) > 1)
    return Verdict(Measure(wrongs[0].check, np.inf, wrongs[0].detail + more), [Finding(cause) for cause in causes])


def _check_layer(plan: Plan, layer: Layer, report: Report | None, noise: Noise, behaviour: set[str]) -> float:
    scheme = plan.scheme(layer)
    if report is None:
        if layer.held.stack and not scheme.weight:
            return 0.0
        if is_quantized_on_load(layer) or (scheme.weight and not layer.name.startswith(("token_embd", "output"))):
            raise Wrong("scheme", "a layer is not reported", "it is in the checkpoint, but not in the report")
        return 0.0  # the head, a router or the embedding
    got = [name.replace("fnuz", "fn") for name in report.formats]
    wanted = [spelling_key(spec.format) for spec in (scheme.weight, scheme.activation) if spec] or [UNQUANTIZED]
    got, wanted = ([name.replace("uint4", "int4") for name in names] for names in (got, wanted))
    family, seen = scheme.weight.family if scheme.weight else "", f"got {report.scheme}, expected {scheme}"
    if got == wanted[:1] != wanted and family == "fp8" and plan.route is None:
        behaviour.add("runs FP8 layers on the weight-only path")
    elif got == [UNQUANTIZED] and family:
        return _check_dequantized(plan, layer, report, noise, behaviour)
    elif got != wanted:
        raise Wrong("scheme", "a layer has the wrong scheme" if family else "an ignored layer is quantized", seen)
    dtype = spelling_key(report.dtype)
    stays = dtype not in FLOAT_DTYPES and (family != "fp8" or dtype.startswith("e") or len(got) == 1)
    if (not stays and family in ("fp8", "int8") and plan.route != "emulated") or (not family and dtype not in FLOATS):
        raise Wrong("dtype", "weights are held in the wrong dtype", f"got {report.dtype or 'none'} for {scheme}")
    if len(got) > 1 and scheme.activation and scheme.activation.static and family != "nvfp4":
        _check_input_scale(plan, layer, report, noise)
    check = WeightCheck(plan, layer, noise, report.fnuz, weight_only=len(got) == 1, given_as=report.given_as)
    share = check.run(_weight(layer, report), report.scales.get("weight"))
    behaviour |= check.behaviour
    return share


def _weight(layer: Layer, report: Report) -> Array:
    if (weight := report.weight()) is None:
        raise Refuted("contract", "load_checkpoint reports no weight for a layer", layer.name)
    return weight


def _check_dequantized(plan: Plan, layer: Layer, report: Report, noise: Noise, behaviour: set[str]) -> float:
    """Holding a layer in 16 bits computes the same only if its activations were never to be quantized."""
    scheme, cause = plan.scheme(layer), "a quantized layer is left unquantized"
    seen = f"got {report.dtype}, expected {scheme}"
    if plan.on_load(layer):
        raise Wrong("scheme", cause, seen)
    try:
        share = WeightCheck(plan, layer, noise, fnuz=False, weight_only=True).run(_weight(layer, report), None)
    except Wrong as wrong:
        raise Wrong("scheme", f"{cause}, and {wrong.cause}", f"{seen}; {wrong.detail}") from None
    if layer.scheme.activation or plan.route in ("native", "weight_only"):
        raise Wrong("scheme", cause, seen)
    behaviour.add("dequantizes weight-only layers as it loads them")
    return share


def _check_input_scale(plan: Plan, layer: Layer, report: Report, noise: Noise) -> None:
    own, got = float(layer.read().input_scale or 0), report.scales.get("input")
    if got is None:
        raise Wrong("scales", "a static input scale is dropped", f"expected {own:.6g}")
    legal = [own, plan.greatest_fused(layer, "input_scale")]
    stack, is_expert, rest = layer.name.partition(".experts.")
    if is_expert:  # one kernel quantizes the tokens of all experts
        peers = (
            plan.checkpoint.layers.get(f"{stack}.experts.{e}.{rest.partition('.')[2]}") for e in range(plan.experts)
        )
        legal.append(max((plan.greatest_fused(peer, "input_scale") for peer in peers if peer), default=own))
    if got.size != 1 or not any(close(got, scale * (1 + report.fnuz), noise) for scale in legal):
        raise Wrong(
            "scales", "a static input scale is wrong", f"got {_shown(got)}, expected {own * (1 + report.fnuz):.6g}"
        )


def _check_cache(plan: Plan, reports: Mapping[str, Report], noise: Noise) -> Iterator[Wrong]:
    stored = plan.checkpoint.kv_scales()
    for owner in plan.checkpoint.attention_modules:
        report, (k, v) = reports.get(owner, Report()), stored.get(owner, (1.0, 1.0))
        factor = 1 + (report.fnuz and owner in stored)
        got = np.concatenate([report.scales.get(side, np.ones(1)).reshape(-1) for side in "kv"])
        unset = bool((got == 1).all())
        # A 16-bit cache has no use for scales.
        wanted = np.hstack([k, v]) * factor
        if (unset and not plan.kv_cache_dtype) or (got.size == wanted.size and close(got, wanted, noise)):
            continue
        cause = "the KV scales are dropped" if unset else "the KV scales are wrong"
        if got.size == wanted.size == 2 and not unset and k != v:
            cause = "one KV scale serves for both k and v" if got[0] == got[1] else cause
            cause = "k_scale and v_scale are swapped" if close(got, np.array([v, k]) * factor, noise) else cause
        yield Wrong("scales", cause, f"got {_shown(got)}, expected {_shown(wanted)}").at(owner)


def _check_expected(reports: Mapping[str, Report], expect: Mapping[str, Mapping[str, Any]]) -> Iterator[Wrong]:
    for pattern, facts in expect.items():
        names = fnmatch.filter(reports, pattern)
        if not names:
            yield Wrong("expect", "the case expects a layer that is not reported", f"nothing is named {pattern}")
        for name, key, wanted in ((name, key, wanted) for name in names for key, wanted in facts.items()):
            report = reports[name]
            known = {f"{role}_scale": scale for role, scale in report.scales.items()}
            got = {**report.details, **known, "scheme": report.scheme, "dtype": report.dtype}.get(key)
            if not _fits(got, wanted):
                shown = _shown(got) if isinstance(got, np.ndarray) else repr(got)
                yield Wrong("expect", f"{key} is not what the case expects", f"got {shown}, expected {wanted}").at(name)


def _fits(got: Any, wanted: Any) -> bool:
    """`wanted` is a value, a glob, a list of alternatives, or `{above: a, below: b}`."""
    if isinstance(wanted, list):
        return any(_fits(got, one) for one in wanted)
    if isinstance(wanted, str):
        return got is not None and fnmatch.fnmatchcase(str(got), wanted)
    if not isinstance(got, np.ndarray | int | float) or wanted is None:
        return got is None if wanted is None else bool(got == wanted)
    if isinstance(wanted, Mapping):
        return bool(np.all((got > wanted.get("above", -np.inf)) & (got < wanted.get("below", np.inf))))
    return bool(np.allclose(got, wanted, rtol=1e-6, atol=0))


def compare_reports(first: Mapping[str, Report], second: Mapping[str, Report]) -> Verdict | None:
    """A failure unless two checkpoints load to equal tensors."""
    for name in dict.fromkeys([*first, *second]):
        one, other = first.get(name, Report()), second.get(name, Report())
        pairs: dict[str, Any] = {"scheme": (one.formats, other.formats), "weight": (one.weight(), other.weight())}
        pairs |= {
            f"{role} scale": (one.scales.get(role), other.scales.get(role))
            for role in sorted({*one.scales, *other.scales})
        }
        for what, sides in pairs.items():
            if not np.array_equal(np.ravel(sides[0]), np.ravel(sides[1])):
                measure = Measure("parity", np.inf, f"{name}: the {what} differs")
                return Verdict(measure, [Finding("two exports of one model load to different tensors")])
    return None


def _shown(values: Array) -> str:
    return ", ".join(f"{value:.6g}" for value in values.reshape(-1)[:4]) + ", ..." * (values.size > 4)
