"""`check-model` inside a backend's worker: which layers its kernels serve, and whether they compute them right."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from conformance.cases import Declined
from conformance.executors.host import Host
from conformance.models.experts import expert_stacks, gguf_stacks
from conformance.models.kernels import Kernels
from conformance.models.operands import Toolkit
from conformance.models.plan import Plan
from conformance.models.results import LayerOutcome
from conformance.models.routes import KernelExecutor
from conformance.models.verdicts import NOT_COVERED
from conformance.op import Refuted
from conformance.references.checkpoint.configs import EMBEDDING
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.reader import scale_values

# One token, as in decoding, and a count that fills no tile.
TOKENS = (1, 19)
# Without `every_layer`, further layers of a scheme and shape are run until this many weights have been.
MOST_WEIGHTS = 1 << 26
# A mixture is run in parts of this many weights, or of two experts.
MOST_AT_ONCE = 1 << 24


def survey(host: Host, plan: Plan, names: list[str], attention: list[str], every_layer: bool) -> Iterator[LayerOutcome]:
    """An outcome for each of the quantized layers `names`, and for each of the modules of `attention`."""
    executor, checkpoint = KernelExecutor(plan, Kernels(host, most_audited=np.inf)), plan.checkpoint
    layers, spent = {name: checkpoint.layers[name] for name in names}, dict[object, int]()
    for stack in (*expert_stacks(checkpoint).values(), *gguf_stacks(checkpoint)):
        if not all(layer.name in layers for expert in stack for layer in expert):
            continue
        size, kind = sum(math.prod(layer.shape) for layer in stack[0]), (stack[0][0].scheme, stack[0][0].shape)
        for some in np.array_split(range(len(stack)), min(-(-len(stack) * size // MOST_AT_ONCE), len(stack) // 2) or 1):
            outcome, experts = LayerOutcome("", "not run"), [stack[index] for index in some]
            if every_layer or spent.setdefault(kind, 0) <= MOST_WEIGHTS // len(spent):
                outcome = _attempt(executor, partial(_run_experts, executor, experts))
                if outcome.status == "unsupported":
                    break
                spent[kind] = spent.get(kind, 0) + size * len(experts)
            yield from (outcome.of(layers.pop(layer.name).name) for expert in experts for layer in expert)
    yield from _plain_layers(executor, list(layers.values()), every_layer)
    for owner in attention:
        yield _attempt(executor, partial(_run_attention, executor, owner)).of(owner)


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
        with np.errstate(all="ignore"), torch.no_grad():
            run()
    except Declined as declined:
        return LayerOutcome("", declined.status if declined.op else NOT_COVERED, declined.reason)
    except Refuted as refuted:
        return LayerOutcome("", "failed", refuted.cause, refuted.detail)
    if kernels.audit and not kernels.audit.measure.passed:
        cause = "; ".join(finding.kind for finding in kernels.audit.findings[:2])
        return LayerOutcome("", "failed", cause, kernels.audit.measure.message)
    way = next(iter(executor.ways - ways), "native").replace("_", "-")
    return LayerOutcome("", "passed", f"{way}, through {', '.join(kernels.counts)}")


def _run_layer(executor: KernelExecutor, layer: Layer) -> None:
    if EMBEDDING.search(layer.name):
        executor.weight(layer)
        return
    route = executor.route(layer)
    for tokens in TOKENS:
        route(executor.sample(layer, tokens))


def _run_experts(executor: KernelExecutor, stack: list[list[Layer]]) -> None:
    if (mixture := executor.fused(stack)) is None:
        raise Declined("unsupported", "they are run one by one", "moe")
    chosen = min(executor.plan.checkpoint.settings.get("num_experts_per_tok") or 2, len(stack))
    for tokens in (1, max(TOKENS[-1], len(stack))):  # so that every expert gets one
        ids = (torch.arange(tokens)[:, None] + torch.arange(chosen)).to(executor.device) % len(stack)
        executor.kernels.audited.clear()
        mixture(executor.sample(stack[0][0], tokens), ids, torch.ones_like(ids) / chosen)


def _run_attention(executor: KernelExecutor, owner: str) -> None:
    checkpoint = executor.plan.checkpoint
    heads = checkpoint.settings.get("num_attention_heads") or 1
    size = checkpoint.settings.get("head_dim") or checkpoint.settings.get("hidden_size", 64) // heads
    kv_heads, rng = checkpoint.settings.get("num_key_value_heads") or heads, np.random.default_rng(0)
    scales = checkpoint.kv_scales().get(owner, (1.0, 1.0))
    q, k, v = (
        torch.from_numpy(rng.normal(0, 150, (TOKENS[-1], count, size))).float().to(executor.device)
        for count in (heads, kv_heads, kv_heads)
    )
    k_scale, v_scale = (k.new_tensor(scale).reshape(-1, 1) for scale in scales)
    executor.cached(owner, k * k_scale, v * v_scale)
    if checkpoint.config.queries:
        q_scale = checkpoint.attention_scales.get(owner, {}).get("q")
        attend = partial(
            Toolkit.attend, q=q / 2, k=k / 2, v=v / 2, scales=[*scales, scale_values(q_scale) if q_scale else 1.0]
        )
        makers = [partial(replace, toolkit) for toolkit in executor.toolkits(fp8=True)]
        attend(executor.first("attention", "attention in FP8", makers, attend))
