"""`check-model` inside a backend's worker: which layers its kernels serve, and whether they compute them right."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from conformance.cases import Declined
from conformance.executors.host import Host
from conformance.models.architecture import expert_stacks
from conformance.models.kernels import Kernels
from conformance.models.plan import Plan
from conformance.models.results import LayerOutcome
from conformance.models.routes import KernelExecutor
from conformance.op import Refuted
from conformance.references.checkpoint.layers import Layer

# One token, as in decoding, and a count that fills no tile.
TOKENS = (1, 19)
# Without `every_layer`, further layers of a scheme and shape are run until this many weights have been.
MOST_WEIGHTS = 1 << 26


def survey(host: Host, plan: Plan, names: list[str], every_layer: bool) -> list[LayerOutcome]:
    """An outcome for each of the quantized layers `names`, and for the KV cache if the plan has one."""
    executor = KernelExecutor(plan, Kernels(host, most_audited=np.inf))
    layers = {name: plan.checkpoint.layers[name] for name in names}
    outcomes: list[LayerOutcome] = []
    with np.errstate(all="ignore"), torch.no_grad():
        stacks = [
            stack
            for stack in expert_stacks(plan.checkpoint).values()
            if all(layer.name in layers for expert in stack for layer in expert)
        ]
        for stack in stacks:
            members = [layer.name for expert in stack for layer in expert]
            if outcomes and not every_layer and len(outcomes) * np.prod(stack[0][0].shape) > MOST_WEIGHTS:
                outcomes += [LayerOutcome(name, "not run") for name in members]
            elif (outcome := _attempt(executor, partial(_run_experts, executor, stack))).status != "unsupported":
                outcomes += [outcome.of(name) for name in members]
        for outcome in outcomes:
            del layers[outcome.name]
        outcomes += _plain_layers(executor, list(layers.values()), every_layer)
        for owner in plan.checkpoint.attention_modules if plan.kv_cache_dtype else ():
            outcomes.append(_attempt(executor, partial(_run_cache, executor, owner)).of(owner))
    return outcomes


def _plain_layers(executor: KernelExecutor, layers: list[Layer], every_layer: bool) -> Iterator[LayerOutcome]:
    kinds: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        kinds[executor.plan.scheme(layer), layer.shape].append(layer)
    for first, *rest in kinds.values():
        outcome = _attempt(executor, partial(_run_layer, executor, first))
        yield outcome.of(first.name)
        count = len(rest) if every_layer else MOST_WEIGHTS // len(kinds) // max(first.shape[0] * first.shape[1], 1)
        for index, layer in enumerate(rest):
            if outcome.status not in ("passed", "failed"):
                yield outcome.of(layer.name)
            elif index < count:
                yield _attempt(executor, partial(_run_layer, executor, layer)).of(layer.name)
            else:
                yield LayerOutcome(layer.name, "not run")


def _attempt(executor: KernelExecutor, run: Callable[[], None]) -> LayerOutcome:
    kernels = executor.kernels
    kernels.audit, ways = None, executor.ways.copy()
    kernels.audited.clear()
    kernels.counts.clear()
    try:
        run()
    except Declined as declined:
        return LayerOutcome("", declined.status, declined.reason)
    except Refuted as refuted:
        return LayerOutcome("", "failed", refuted.cause, refuted.detail)
    if kernels.audit and not kernels.audit.measure.passed:
        cause = "; ".join(finding.kind for finding in kernels.audit.findings[:2])
        return LayerOutcome("", "failed", cause, kernels.audit.measure.message)
    way = next(iter(executor.ways - ways), "native").replace("_", "-")
    return LayerOutcome("", "passed", f"{way}, through {', '.join(kernels.counts)}")


def _run_layer(executor: KernelExecutor, layer: Layer) -> None:
    if "embd" in layer.name or "embed" in layer.name:
        executor.weight(layer)
        return
    route = executor.route(layer)
    for tokens in TOKENS:
        route(executor.sample(layer, tokens))


def _run_experts(executor: KernelExecutor, stack: list[list[Layer]]) -> None:
    if (mixture := executor.mixture(stack)) is None:
        raise Declined("unsupported", "they are run one by one")
    chosen = min(executor.plan.checkpoint.settings.get("num_experts_per_tok") or 2, len(stack))
    for tokens in (1, max(TOKENS[-1], len(stack))):  # so that every expert gets one
        ids = (torch.arange(tokens)[:, None] + torch.arange(chosen)).to(executor.device) % len(stack)
        executor.kernels.audited.clear()
        mixture(executor.sample(stack[0][0], tokens), ids, torch.ones_like(ids) / chosen)


def _run_cache(executor: KernelExecutor, owner: str) -> None:
    checkpoint = executor.plan.checkpoint
    heads = checkpoint.settings.get("num_attention_heads") or 1
    size = checkpoint.settings.get("head_dim") or checkpoint.settings.get("hidden_size", 64) // heads
    shape, rng = (TOKENS[-1], checkpoint.settings.get("num_key_value_heads") or heads, size), np.random.default_rng(0)
    scales = checkpoint.kv_scales().get(owner, (1.0, 1.0))
    k, v = (torch.from_numpy(rng.normal(0, 150 * scale, shape)).float().to(executor.device) for scale in scales)
    executor.cached(owner, k, v)
