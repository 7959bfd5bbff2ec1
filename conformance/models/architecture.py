"""Build a checkpoint's model from transformers, in float32, around somebody else's quantized layers."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from conformance.api import Unavailable
from conformance.errors import InputError
from conformance.executors.tensors import to_torch
from conformance.formats import Array
from conformance.models.experts import expert_stacks
from conformance.models.plan import Plan
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.reader import Checkpoint, unwrapped

Product: TypeAlias = Callable[[Tensor], Tensor]
Mixture: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_ATTENTION = "conformance_fp8_cache"
_GGUF_MODELS = ("llama", "qwen2", "qwen3")
_GGUF_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm", "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip


class Executor(Protocol):
    """Whoever computes the quantized parts. Tensors are float32, with a row for each token."""

    plan: Plan
    device: torch.device

    def product(self, layer: Layer) -> Product: ...

    def weight(self, layer: Layer) -> Tensor: ...

    def mixture(self, experts: Sequence[Sequence[Layer]]) -> Mixture | None:
        """All experts' gate, up and down with SiLU as one function of x, ids and weights; None to go one by one."""

    def cached(self, owner: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`k[T,H,D]` and `v` as they come back out of an FP8 cache."""


class Routed(nn.Module):
    """Stands in for a linear layer."""

    bias: Tensor | None

    def __init__(self, product: Product, has_bias: bool) -> None:
        super().__init__()
        self.product = product
        self.register_parameter("bias", nn.Parameter(torch.empty(0, device="meta")) if has_bias else None)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class Experts(nn.Module):
    """Stands in for transformers' `stack` of experts. Each has gate, up and down, or the first two in one."""

    def __init__(self, executor: Executor, experts: Sequence[Sequence[Layer]], stack: Any) -> None:
        super().__init__()
        activation, self.width = getattr(stack, "act_fn", None), len(experts[0])
        # A model with a clamp, or with gate and up in turns, has its own way from both to one.
        own = vars(type(stack)).get("_apply_gate")
        is_plain = own is None or own.__name__.startswith("_default")
        self.gate = partial(_gated, activation) if is_plain else stack._apply_gate
        is_silu = is_plain and self.width == 3 and "silu" in type(activation).__name__.lower()
        self.fused = executor.mixture(experts) if is_silu else None
        layers = [] if self.fused else [layer for expert in experts for layer in expert]
        self.parts = nn.ModuleList(Routed(executor.product(layer), has_bias=False) for layer in layers)
        for part, layer in zip(self.parts, layers, strict=True):
            if bias := layer.tensors.get("bias") or layer.held.bystanders.get("bias"):
                part.bias = nn.Parameter(floats(bias.read()), requires_grad=False)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.fused:
            return self.fused(x, ids, weights)
        y = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            *inward, down = (self.parts[self.width * expert + place] for place in range(self.width))
            tokens, slots = torch.where(ids == expert)
            hidden = self.gate(torch.cat([part(x[tokens]) for part in inward], 1))
            y.index_add_(0, tokens, down(hidden) * weights[tokens, slots, None])
        return y


def _gated(activation: Any, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, 1)
    return activation(gate) * up


def floats(array: Array) -> Tensor:
    return to_torch(array).float()


def pretrained(kind: Any, path: Path) -> Any:
    """A config or tokenizer of transformers', read from `path` without running any of its code."""
    place, options = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    return kind.from_pretrained(place, trust_remote_code=False, local_files_only=True, **options)


def build_model(executor: Executor) -> Any:
    """Raises `Unavailable` if the harness cannot build such a model, and `InputError` if the tensors do not fill it."""
    plan = executor.plan
    checkpoint, model = plan.checkpoint, _skeleton(plan)
    modules = dict(model.named_modules())
    place = partial(_place, checkpoint, model.base_model_prefix, modules)
    for name, layer in checkpoint.layers.items():
        if layer.held.stack:
            continue
        module, quantized = modules.get(place(name)), plan.scheme(layer).weight is not None
        if quantized and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"):
            product = executor.product(layer)
            if (order := _rotary_order(model.config, checkpoint, name, layer.shape[0])) is not None:
                product = partial(lambda inner, order, x: inner(x)[:, order], product, order)
            model.set_submodule(place(name), Routed(product, getattr(module, "bias", None) is not None))
        elif module is not None:
            stored = layer.tensors["weight"]
            values = executor.weight(layer) if quantized else floats(stored.read())
            order = _rotary_order(model.config, checkpoint, name, len(values))
            _assign(module, "weight", values if order is None else values[order], stored.where)
    for name, experts in expert_stacks(checkpoint).items():
        stack, first = modules.get(place(name)), experts[0][0]
        is_as_stored = first.held.stack and not plan.scheme(first).weight and place(name) == name
        if stack is not None and place(first.name) not in modules and not is_as_stored:
            if len(inspect.signature(stack.forward).parameters) < 3:
                raise Unavailable(f"the harness cannot stand in for {type(stack).__name__}, which routes by itself")
            if len(experts) != getattr(stack, "num_experts", len(experts)):
                raise InputError(f"{checkpoint.path}: {name} has {len(experts)} whole experts, not {stack.num_experts}")
            model.set_submodule(place(name), Experts(executor, experts, stack))
    _fill(model, checkpoint, place)
    for owner in checkpoint.attention_modules if plan.kv_cache_dtype else ():
        name = place(f"{owner}.attn_k").rpartition(".")[0] if checkpoint.method == "gguf" else place(owner)
        modules[name].conformance_cache = partial(executor.cached, owner)
    return model.to(executor.device).eval()


def _skeleton(plan: Plan) -> Any:
    import transformers
    from accelerate import init_empty_weights

    checkpoint, options = plan.checkpoint, {}
    if checkpoint.method == "gguf":
        kind, odd = checkpoint.settings.get("general.architecture"), ("rope_freqs.weight", "blk.0.ffn_gate_inp.weight")
        if kind not in _GGUF_MODELS or any(name in checkpoint.tensors for name in odd):
            models = f"dense {', '.join(_GGUF_MODELS)} models without a rope_freqs tensor"
            raise Unavailable(f"of GGUF files the harness runs {models}, and this {kind} is none")
    if checkpoint.config.rotated:
        raise Unavailable("the harness cannot build a model that rotates its activations")
    if plan.kv_cache_dtype:
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        transformers.AttentionMaskInterface.register(_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
        options["attn_implementation"] = _ATTENTION
    try:
        config = pretrained(transformers.AutoConfig, checkpoint.path)
        vars(config).pop("quantization_config", None)
        causal, any_input = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
        is_multimodal = type(config) in any_input._model_mapping
        with init_empty_weights(include_buffers=False):
            model = (any_input if is_multimodal else causal).from_config(
                config, dtype=torch.float32, trust_remote_code=False, **options
            )
    except (ValueError, KeyError, OSError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise Unavailable(f"transformers cannot build {checkpoint.path}: {reason}") from None
    for parent in (model, model.base_model) if is_multimodal else ():  # text never reaches the rest
        for name, child in parent.named_children():
            if not {model.get_input_embeddings(), model.get_output_embeddings()} & {*child.modules()}:
                setattr(parent, name, nn.Identity())
    return model


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Any:
    """Attention on keys and values that have been through the cache, after their rotation."""
    from transformers import AttentionInterface

    if not hasattr(module, "conformance_cache"):
        raise Unavailable(f"the harness does not know where {type(module).__name__} keeps its KV cache")
    stored = module.conformance_cache(*(side.transpose(1, 2).flatten(0, 1) for side in (k, v)))
    k, v = (side.unflatten(0, (len(q), -1)).transpose(1, 2) for side in stored)
    return AttentionInterface()["sdpa"](module, q, k, v, *arguments, **options)


def _place(checkpoint: Checkpoint, prefix: str, modules: dict[str, Any], name: str) -> str:
    """transformers' name for one of the checkpoint's modules."""
    if checkpoint.method == "gguf":
        return ".".join(_GGUF_NAMES.get(part, part) for part in name.split("."))
    plain, tail = name.replace(".block_sparse_moe.", ".mlp.").replace(".switch_mlp", ".experts"), unwrapped(name)
    spellings = (name, plain, f"{prefix}.{name}", f"model.language_model.{unwrapped(plain)}", f"model.{tail}", tail)
    return next((spelling for spelling in spellings if spelling in modules), name)


def _rotary_order(config: Any, checkpoint: Checkpoint, name: str, rows: int) -> Array | None:
    """llama.cpp stores the halves of a rotated pair side by side; transformers has them half a head apart."""
    if checkpoint.settings.get("general.architecture") != "llama" or not name.endswith(("attn_q", "attn_k")):
        return None
    return np.arange(rows).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).reshape(-1)


def _assign(module: nn.Module, leaf: str, values: Tensor, where: str) -> None:
    held = getattr(module, leaf)
    if held.shape != values.shape and not isinstance(module, Routed):
        raise InputError(f"{where} has the shape {list(values.shape)}, but the config calls for {list(held.shape)}")
    setattr(module, leaf, nn.Parameter(values, requires_grad=False) if isinstance(held, nn.Parameter) else values)


def _fill(model: Any, checkpoint: Checkpoint, place: Callable[[str], str]) -> None:
    """Give the model its embeddings, norms and biases."""
    wanted = model.state_dict().keys()
    stacks = (
        held.tensors["weight"] for held in checkpoint.holdings.values() if held.is_matrix and not held.is_quantized
    )
    for tensor in (*checkpoint.others(), *(stack for stack in stacks if len(stack.shape) == 3)):
        owner, _, leaf = tensor.name.rpartition(".")
        if f"{place(owner)}.{leaf}" in wanted:
            values = floats(replace(tensor, shape=tensor.shape or (1,)).read()).reshape(tensor.shape)
            order = _rotary_order(model.config, checkpoint, owner, tensor.size)
            _assign(model.get_submodule(place(owner)), leaf, values if order is None else values[order], tensor.where)
    head = model.get_output_embeddings()
    tied = getattr(model.config, "tie_word_embeddings", False) or checkpoint.method == "gguf"
    if tied and isinstance(head, nn.Linear) and head.weight.is_meta:
        head.weight = model.get_input_embeddings().weight
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InputError(f"{checkpoint.path}: the harness finds no {name}, which {type(model).__name__} needs")


@torch.no_grad()
def greedy(model: Any, prompts: Sequence[Sequence[int]], count: int) -> dict[str, Any]:
    """Continue each prompt through the model's cache. The end-of-text token stops nothing."""
    from transformers import GenerationConfig

    model.generation_config = GenerationConfig(max_new_tokens=count, output_logits=True, return_dict_in_generate=True)
    inputs = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    runs = [model.generate(ids, attention_mask=torch.ones_like(ids)) for ids in inputs]
    return {
        "tokens": [run.sequences[0, -count:].tolist() for run in runs],
        "logits": [torch.cat(run.logits) for run in runs],
    }
