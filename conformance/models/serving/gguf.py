"""The kernel calls that serve a GGUF file, from the shapes and types in its header."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import gguf

from conformance.models.serving.experts import add_router
from conformance.models.serving.keys import Keys
from conformance.models.serving.steps import TOKENS, Call, Model, Way
from conformance.references.checkpoint.reader import Checkpoint

Matrix = tuple[str, str, tuple[int, ...]]  # its name, its block type and its shape
# The metadata that says what a config's keys do.
_KEYS = {
    "embedding_length": "hidden_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim", "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping", "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok", "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group", "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}  # fmt: skip
_SCORING = {None: "softmax", 1: "softmax", 2: "sigmoid", 3: "softmax"}


def keys_of(checkpoint: Checkpoint) -> Keys:
    prefix = f"{checkpoint.settings.get('general.architecture')}."
    own = {key.removeprefix(prefix): value for key, value in checkpoint.settings.items()}
    gating, names = own.get("expert_gating_func"), " ".join(checkpoint.tensors)
    settings = {key: own.get(name) for name, key in _KEYS.items()}
    settings |= {"use_routing_bias": "exp_probs_b" in names, "attention_sinks": "attn_sinks" in names}
    return Keys(str(checkpoint.path), {**settings, "scoring_func": _SCORING.get(gating, gating)})


def add_layers(model: Model, checkpoint: Checkpoint, keys: Keys) -> None:
    stacks = Counter(name.rpartition(".")[0] for name in checkpoint.layers if "_exps." in name)
    matrices = [
        (name, spec.format, each.shape) for name, each in checkpoint.layers.items() if (spec := each.scheme.weight)
    ]
    for tensor, stored in ((tensor, tensor.qtype) for tensor in checkpoint.others() if tensor.qtype):
        if len(tensor.shape) == 3 and tensor.name.endswith("_b.weight"):  # MLA's matrices, one for each head
            n, k = gguf.quant_shape_from_byte_shape(tensor.shape[1:], gguf.GGMLQuantizationType[stored])
            matrices.append((tensor.name.removesuffix(".weight"), stored, (n, k)))
        else:
            model.leave_out(f"{_kind(tensor.name)}: it is in {stored}, and no matrix of a known kind")
    if "output" not in checkpoint.layers:  # the head is tied to the embedding
        matrices += [("output", qtype, shape) for name, qtype, shape in matrices if name == "token_embd"]
    add_matrices(model, keys, matrices, stacks)


def add_matrices(model: Model, keys: Keys, matrices: Iterable[Matrix], stacks: Mapping[str, int]) -> None:
    """Nothing is fused, as in llama.cpp. Layers of one type and shape share a step, under the first one's name.

    An expert is named as its stack is, with its number after it; `stacks` says how many each has.
    """
    if stacks:
        add_router(model, keys)
    names: dict[tuple[Any, ...], str] = {}
    for name, qtype, (n, k) in matrices:
        values: dict[str, Any] = {"qtype": qtype, "n": n, "k": k}
        if experts := stacks.get(name.rpartition(".")[0]):
            values |= {"per_choice": "down" in name, "experts": experts, "topk": keys.count("num_experts_per_tok")}
        elif "embd" in name:
            del values["n"]
        if (kind := tuple(values.items())) not in names:
            names[kind] = _kind(name)
            model.add(names[kind], partial(_ways, values), TOKENS[: -1 if name == "output" else None])


def _kind(name: str) -> str:
    return ".".join(part for part in name.split(".") if not part.isdigit() and part not in ("blk", "weight"))


def _ways(values: dict[str, Any], tokens: int) -> list[Way]:
    if "n" not in values:
        return [(Call("gguf_dequant", values, {"n": tokens}),)]
    ops = ["gguf_expert_matmul"] if "experts" in values else ["gguf_matvec"] * (tokens == 1) + ["gguf_matmul"]
    return [(Call(op, values, {"m": tokens}),) for op in ops]
