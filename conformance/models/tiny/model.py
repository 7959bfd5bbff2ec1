"""A random two-layer model whose weights make a loader's faults show."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from conformance.formats import Array, store
from conformance.references.checkpoint.tensors import INDEX

VOCABULARY, HIDDEN, INNER, EXPERT_INNER, HEADS, KV_HEADS, DEPTH, EXPERTS = 256, 256, 384, 128, 4, 2, 2, 4
# Values this faint are lost in an FP8 cache that drops its scale.
FAINT = 2.0**-11

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "phi3": "Phi3ForCausalLM", "qwen2_moe": "Qwen2MoeForCausalLM"}
# The shards of a fused layer differ in size, so that no one scale fits two of them.
_GAINS = {"q_proj": 1.5, "k_proj": 0.8, "v_proj": 2.1, "o_proj": 0.9, "gate_proj": 1.4, "up_proj": 0.6, "gate": 2.0}


@dataclass
class Model:
    """A `config.json`, and the tensors as they are to be stored."""

    config: dict[str, Any]
    tensors: dict[str, Array]

    def linear_layers(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self.tensors if name.endswith("_proj.weight")]

    def save(self, folder: Path, shards: int = 1) -> None:
        """Tensors are dealt to the shards in turn, which parts weights from their scales."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        _write_tokenizer(folder)
        files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        places = {name: files[index % shards] for index, name in enumerate(sorted(self.tensors))}
        for file in files:
            held = {name: np.array(self.tensors[name], order="C") for name in places if places[name] == file}
            save_file(held, folder / file, {"format": "pt"})
        if shards > 1:
            (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def random_model(kind: str = "llama", *, faint_values: bool = False) -> Model:
    """A `llama`, a `phi3` with its fused layers, or a `qwen2_moe`. In float16, or bfloat16 with `faint_values`."""
    rng, dtype, values = np.random.default_rng(0), "bfloat16" if faint_values else "float16", dict[str, Array]()

    def matrix(name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        gain *= _GAINS.get(name.rpartition(".")[2], 1.0) * rng.uniform(0.9, 1.1) / np.sqrt(columns)
        values[f"{name}.weight"] = rng.standard_normal((rows, columns)) * rng.uniform(0.6, 1.4, (rows, 1)) * gain

    def mlp(name: str, inner: int) -> None:
        matrix(f"{name}.gate_proj", inner, HIDDEN)
        matrix(f"{name}.up_proj", inner, HIDDEN)
        matrix(f"{name}.down_proj", HIDDEN, inner, 2.0)

    matrix("model.embed_tokens", VOCABULARY, HIDDEN, np.sqrt(HIDDEN))
    matrix("lm_head", VOCABULARY, HIDDEN, 2.0)
    values["model.norm.weight"] = rng.uniform(0.8, 1.2, HIDDEN)
    faint, cached = FAINT if faint_values else 1.0, HIDDEN // HEADS * KV_HEADS
    for block in (f"model.layers.{index}" for index in range(DEPTH)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            values[f"{block}.{norm}.weight"] = rng.uniform(0.8, 1.2, HIDDEN)
        sizes = {"q": (HIDDEN, 1.0), "k": (cached, 1.0), "v": (cached, faint), "o": (HIDDEN, 1 / faint)}
        for letter, (rows, gain) in sizes.items():
            matrix(f"{block}.self_attn.{letter}_proj", rows, HIDDEN, gain)
            if kind == "qwen2_moe" and letter != "o":
                values[f"{block}.self_attn.{letter}_proj.bias"] = rng.normal(0, 0.3 * gain, rows)
        if kind == "qwen2_moe":
            matrix(f"{block}.mlp.gate", EXPERTS, HIDDEN)
            matrix(f"{block}.mlp.shared_expert_gate", 1, HIDDEN)
            for expert in ("shared_expert", *(f"experts.{index}" for index in range(EXPERTS))):
                mlp(f"{block}.mlp.{expert}", EXPERT_INNER)
        else:
            mlp(f"{block}.mlp", INNER)
        if kind == "phi3":
            for owner, fused, parts in (("self_attn", "qkv", "qkv"), ("mlp", "gate_up", ("gate", "up"))):
                shards = [values.pop(f"{block}.{owner}.{part}_proj.weight") for part in parts]
                values[f"{block}.{owner}.{fused}_proj.weight"] = np.concatenate(shards)
    return Model(_config(kind, dtype), {name: store(tensor, dtype) for name, tensor in values.items()})


def _config(kind: str, dtype: str) -> dict[str, Any]:
    config = {
        "architectures": [_ARCHITECTURES[kind]], "model_type": kind, "dtype": dtype, "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None,
    }  # fmt: skip
    if kind == "qwen2_moe":
        config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": False}
        config |= {"moe_intermediate_size": EXPERT_INNER, "shared_expert_intermediate_size": EXPERT_INNER}
    return config


def _write_tokenizer(folder: Path) -> None:
    """One token for each byte. Byte-level tokenizers spell the unprintable ones as U+0100 and on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(VOCABULARY) if byte not in printable]
    vocabulary = {chr(byte if byte in printable else 256 + hidden.index(byte)): byte for byte in range(VOCABULARY)}
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": by_byte, "decoder": by_byte, "model": model}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": chr(256), "eos_token": chr(256)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
