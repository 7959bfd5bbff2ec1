"""A decoder's layers, from the keys of its config, fused and sharded as engines do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from conformance.models.serving import attention, products
from conformance.models.serving.experts import Mixture, add_router
from conformance.models.serving.keys import Keys
from conformance.models.serving.naming import Schemes
from conformance.models.serving.products import Linear, Producer
from conformance.models.serving.steps import TOKENS, Call, Model, Uncovered
from conformance.references.checkpoint.schemes import Scheme

_MOST_LAYERS = 1024
# Engines pad the vocabulary to a multiple of this before they shard it.
_VOCABULARY_TILE = 64
_GATED = {"silu": "silu", "swish": "silu", "swiglu": "silu", "gelu": "gelu"}
_GATED |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh")
_UNGATED = ("relu", "relu2", "xielu")


@dataclass(frozen=True)
class Projection:
    """Layers of one module that share their input, and that engines fuse.

    Attributes:
        outputs: For each layer's name, one shard's outputs.
        split: The axis that shards divide, if each does not hold all of it.
    """

    name: str
    module: str
    outputs: Mapping[str, int]
    inputs: int
    split: Literal["outputs", "inputs"] | None = None
    bias: bool = False
    producer: Producer | None = None


class Decoder:
    """Adds the steps of its linear layers and experts to a model."""

    def __init__(self, model: Model, keys: Keys, schemes: Schemes) -> None:
        self.model, self.keys, self.schemes = model, keys, schemes
        self.shards, self.may_fall_back = schemes.options.tensor_parallel, schemes.options.route is None
        self.hidden, self.depth = keys.count("hidden_size"), keys.count("num_hidden_layers", most=_MOST_LAYERS)
        self.has_biases, self.eps = bool(keys.get("use_bias")), keys.number("rms_norm_eps")

    def add_attention_layers(self) -> None:
        types = self.keys.listed("layer_types") or []
        unknown = [] if self.keys.get("compress_ratios") else [t for t in types if not attention.is_attention(t)]
        for kind in unknown:
            self.model.leave_out(f"layer_types: no op has {kind!r}")
        layers = [index for index in range(self.depth) if index >= len(types) or types[index] not in unknown]
        for projection in self._attention():
            self._add(projection, layers)

    def add_mlps(self) -> None:
        keys, sparse = self.keys, self._sparse_layers()
        dense = [index for index in range(self.depth) if index not in sparse]
        key = "intermediate_size_mlp" if keys.get("intermediate_size_mlp") else "intermediate_size"
        keys.get("intermediate_size")
        if dense:
            width = keys.count(key, None if self._is_gated else 4 * self.hidden)
            self._add_mlp("", "mlp", keys.shard(key, width, self.shards), dense)
        if sparse:
            add_router(self.model, keys)
            self._add_experts(sparse)

    def add_vocabulary(self) -> None:
        embedding = self.schemes.embedding()
        head = self.schemes.head()
        head = replace(embedding, activation=None) if self.keys.get("tie_word_embeddings") else head
        if embedding.weight:
            with self.model.covering("embedding"):
                values = {**products.weight_form(embedding.weight), "k": self.hidden}
                self.model.add("embedding", lambda tokens: [(Call("weight_dequant", values, {"n": tokens}),)])
        if head.weight:
            padded = -(-self.keys.count("vocab_size") // _VOCABULARY_TILE) * _VOCABULARY_TILE
            linear = Linear(self.keys.shard("vocab_size", padded, self.shards), self.hidden)
            ways = partial(linear.ways, head, may_fall_back=self.may_fall_back)
            self.model.add("lm_head", ways, TOKENS[:-1])  # it sees one token of each sequence

    def _norm(self, *, residual: bool = True) -> Producer | None:
        return ("rms_norm_quant", {"residual": residual, "eps": self.eps}) if self.eps else None

    @cached_property
    def _activation(self) -> str:
        return str(self.keys.get("hidden_activation", "silu"))

    @cached_property
    def _is_gated(self) -> bool:
        """Models with GELU have a gate if they have RMSNorm, as Gemma does and Phi-2 does not."""
        return self._activation not in _UNGATED and (self.eps is not None or "gelu" not in self._activation)

    @cached_property
    def _gating(self) -> dict[str, Any]:
        """The parameters of `act_quant` and `moe`; none if they do not have the activation."""
        alpha, limit = self.keys.number("swiglu_alpha"), self.keys.number("swiglu_limit")
        if self._activation not in (*_GATED, *_UNGATED) or alpha not in (None, 1.702):
            what = f"swiglu_alpha {alpha}" if alpha else f"the activation {self._activation!r}"
            self.model.leave_out(f"MLP: {what} is unknown, and was taken for one with a gate")
            return {}
        activation = "swiglu_oai" if alpha else _GATED.get(self._activation)
        return {"activation": activation, "limit": limit} if self._is_gated else {}

    def _attention(self) -> Iterator[Projection]:
        keys, hidden, part = self.keys, self.hidden, partial(Projection, module="self_attn")
        heads = keys.shard("num_attention_heads", keys.count("num_attention_heads"), self.shards)
        bias, out_bias = bool(keys.get("attention_bias")) or self.has_biases, bool(keys.get("attention_out_bias"))
        size, kv_heads = attention.head_size(keys), attention.local_kv_heads(keys, self.shards)
        rank, latent, values = (
            keys.count("q_lora_rank", 0),
            keys.count("kv_lora_rank", 0),
            keys.count("v_head_dim", size),
        )
        rope = keys.count("qk_rope_head_dim", 0)
        from_hidden = partial(part, inputs=hidden, bias=bias, producer=self._norm())
        from_rank = partial(part, split="outputs", producer=self._norm(residual=False))
        if latent:
            plain = keys.count("qk_nope_head_dim")
            size, compressed = plain + rope, {"kv_a_proj_with_mqa": latent + rope}
            if rank:
                yield from_hidden("qkv_a", outputs={"q_a_proj": rank, **compressed})
            else:
                yield from_hidden("q", outputs={"q_proj": heads * size}, split="outputs")
                yield from_hidden("kv_a", outputs=compressed)
            yield from_rank("kv_b", outputs={"kv_b_proj": heads * (plain + values)}, inputs=latent)
        elif rank:
            yield from_hidden("qkv_a", outputs={"q_a_proj": rank, "kv_proj": kv_heads * size})
        else:
            outputs = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * values}
            yield from_hidden("qkv", outputs=outputs, split="outputs")
        if rank:
            yield from_rank("q_b", outputs={"q_b_proj": heads * size}, inputs=rank)
        if keys.get("index_topk"):
            size, module = keys.count("index_head_dim"), "self_attn.indexer"
            yield Projection("indexer q", module, {"wq_b": keys.count("index_n_heads") * size}, rank or hidden)
            if latent:
                yield Projection("indexer k", module, {"wk": size}, hidden)
        inputs = heads * values
        if out_rank := keys.count("o_lora_rank", 0):  # each group of heads has a matrix of its own before the last
            groups = keys.shard("o_groups", keys.count("o_groups", 1), self.shards)
            yield part("o_a", outputs={"o_a_proj": out_rank}, inputs=inputs // groups)
            inputs = groups * out_rank
        yield part("o", outputs={"o_proj": hidden}, inputs=inputs, split="inputs", bias=out_bias or self.has_biases)

    def _sparse_layers(self) -> list[int]:
        keys = self.keys
        if not keys.count("num_experts", 0):
            return []
        first, step = keys.count("first_k_dense_replace", 0), keys.count("decoder_sparse_step", 1)
        last, dense = keys.get("moe_layer_end_index", -1), keys.listed("mlp_only_layers") or []
        every = keys.get("moe_layer_freq", 1)
        named, kinds = keys.listed("moe_layers"), keys.listed("mlp_layer_types") or []
        if keys.get("num_hash_layers") or "hash_moe" in kinds:
            self.model.leave_out("router: no op routes by a hash of the token")
        for kind in (kind for kind in kinds if kind not in ("dense", "sparse", "moe", "hash_moe")):
            self.model.leave_out(f"mlp_layer_types: no op has {kind!r}")
        if kinds or isinstance(every, list):
            return [index for index, kind in enumerate((kinds or every)[: self.depth]) if kind not in ("dense", 0)]
        every = keys.count("moe_layer_freq", 1)
        end = self.depth if last == -1 else min(keys.count("moe_layer_end_index", 0) + 1, self.depth)
        regular = [i for i in range(first, end) if (i + 1) % step == 0 and i % every == 0 and i not in dense]
        return regular if named is None else [index for index in range(self.depth) if index in named]

    def _add_mlp(self, prefix: str, module: str, width: int, layers: Sequence[int]) -> None:
        bias = bool(self.keys.get("mlp_bias")) or self.has_biases
        name, leaves = ("gate_up", ("gate_proj", "up_proj")) if self._is_gated else ("up", ("up_proj",))
        up = Projection(prefix + name, module, dict.fromkeys(leaves, width), self.hidden, "outputs", bias, self._norm())
        producer = ("act_quant", self._gating) if self._gating else None
        down = Projection(prefix + "down", module, {"down_proj": self.hidden}, width, "inputs", bias, producer)
        self._add(up, layers)
        self._add(down, layers)

    def _add_experts(self, layers: Sequence[int]) -> None:
        keys, count = self.keys, self.keys.count("num_experts")
        key = "moe_intermediate_size" if keys.get("moe_intermediate_size") else "intermediate_size"
        width, topk = keys.count(key), keys.count("num_experts_per_tok", most=count)
        flags = bool(keys.get("expert_bias")), bool(keys.get("weight_on_input"))
        whole = Mixture(keys.shard(key, width, self.shards), self.hidden, count, topk, self._gating, *flags)
        inputs = {"gate_proj": self.hidden, "up_proj": self.hidden, "down_proj": width}
        names = [(f"mlp.experts.0.{leaf}", k) for leaf, k in inputs.items()]
        for schemes in dict.fromkeys(frozenset(self.schemes.layer(i, *each) for each in names) for i in layers):
            with self.model.covering("experts"):
                if len(schemes) > 1:
                    raise Uncovered(f"no op mixes {' and '.join(sorted(map(str, schemes)))} in one layer")
                self._add_mixture(whole, *schemes)
        shared = keys.count("n_shared_experts", 0) * width
        if stated := keys.count("shared_expert_intermediate_size", 0):
            key, shared = "shared_expert_intermediate_size", stated
        if shared:
            self._add_mlp("shared ", "mlp.shared_experts", keys.shard(key, shared, self.shards), layers)

    def _add_mixture(self, mixture: Mixture, scheme: Scheme) -> None:
        if (weight := scheme.weight) is None:
            return
        if weight.format == "mxfp4":  # engines give such a shard whole blocks, and pad the last
            mixture = replace(mixture, n=-(-mixture.n // 32) * 32)
        if self.shards > 1:
            products.require_whole_groups(weight, inputs=mixture.n)
        self.model.add("experts", partial(mixture.ways, scheme, may_fall_back=self.may_fall_back))

    def _add(self, projection: Projection, layers: Sequence[int]) -> None:
        """Layers are fused only where their schemes agree."""
        inputs = projection.inputs * (self.shards if projection.split == "inputs" else 1)
        kinds: dict[tuple[Scheme, tuple[str, ...]], None] = {}
        for index in layers:
            fused: dict[Scheme, list[str]] = defaultdict(list)
            for leaf in projection.outputs:
                fused[self.schemes.layer(index, f"{projection.module}.{leaf}", inputs)].append(leaf)
            kinds |= dict.fromkeys((scheme, tuple(leaves)) for scheme, leaves in fused.items())
        for scheme, leaves in kinds:
            if scheme.weight is None:
                continue
            name = projection.name if len(leaves) == len(projection.outputs) else "+".join(leaves)
            outputs = [projection.outputs[leaf] for leaf in leaves]
            with self.model.covering(name):
                if self.shards > 1 and projection.split:
                    for size in outputs if projection.split == "outputs" else [projection.inputs]:
                        products.require_whole_groups(scheme.weight, **{projection.split: size})
                linear = Linear(sum(outputs), projection.inputs, projection.bias, projection.producer)
                self.model.add(name, partial(linear.ways, scheme, may_fall_back=self.may_fall_back))
