"""The kernel calls of attention and its cache, on one shard."""

from collections.abc import Callable, Mapping
from typing import Any

from conformance.formats.latent_rows import LATENT, ROPE
from conformance.models.serving.keys import Keys
from conformance.models.serving.products import fp8_formats
from conformance.models.serving.steps import TOKENS, Call, Free, Model, Way
from conformance.references.checkpoint.schemes import Spec

# Attention's reference has a term for each query and key, so the more sequences a batch has, the shorter they are.
_DECODE = {1: (4099,), 16: (700, 333, 64, 15) * 4, 67: (130,) * 7 + (37,) * 60}
_PREFILL = {512: (256, (0, 130)), 2048: (32, (0, 17) * 32)}
_LENGTHS = {16: (16,), 512: (512,), 4099: (643,) + (128,) * 27}
_LONGEST_WINDOW = 1 << 15
_PAGES = Free((16, 64), open=True)
_MLA_PAGES = Free((64, 16), open=True)
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "attention")


def local_kv_heads(keys: Keys, shards: int) -> int:
    """With fewer of them than shards, each is held by several."""
    heads = keys.count("num_attention_heads")
    kv_heads = keys.count("num_key_value_heads", heads)
    kv_heads = 1 if keys.get("multi_query") else kv_heads
    if kv_heads < shards and shards % kv_heads == 0:
        return 1
    return keys.shard("num_key_value_heads", kv_heads, shards)


def head_size(keys: Keys) -> int:
    return keys.count("head_dim", keys.count("hidden_size") // keys.count("num_attention_heads"))


def is_attention(layer_type: object) -> bool:
    return layer_type in _LAYER_TYPES


def add_attention(model: Model, keys: Keys, cache: Spec | None, shards: int) -> None:
    """`cache` is None for one in 16 bits."""
    heads = keys.shard("num_attention_heads", keys.count("num_attention_heads"), shards)
    windows = _windows(keys)
    extras = {"sinks": bool(keys.get("attention_sinks")), "soft_cap": keys.number("attn_logit_softcapping")}
    keys.get("attention_chunk_size")  # chunks are served as shorter sequences
    if keys.get("index_topk"):
        _add_indexer(model, keys)
    if keys.get("compress_ratios"):
        model.leave_out(f"attention: no op writes or reads a compressed cache ({keys.spelled('compress_ratios')})")
    elif keys.get("kv_lora_rank"):
        _add_latent(model, keys, cache, heads)
    elif cache:
        kv_heads, size = local_kv_heads(keys, shards), head_size(keys)
        if heads % kv_heads or keys.count("v_head_dim", size) != size:
            model.leave_out("attention: no op has uneven groups of heads, or a v_head_dim other than head_dim")
            return
        form = {"format": fp8_formats(cache.format), "granularity": cache.granularity}
        written = {**form, "page_size": Free((*_PAGES.values, None), open=True), "heads": kv_heads, "head_size": size}
        model.add("KV cache", _by_tokens("kv_cache_quant", written))
        read = {**form, **extras, "kv_heads": kv_heads, "group": heads // kv_heads, "head_size": size}
        for window in windows:
            _add_paged(model, "attention", "paged_attention", {**read, "window": window, "page_size": _PAGES})
    else:
        model.notes.append("The KV cache is in 16 bits, so attention is not run; --kv-cache-dtype fp8 quantizes it.")


def _windows(keys: Keys) -> list[int | None]:
    window = keys.count("sliding_window", 0) or None
    types, is_on = keys.listed("layer_types"), keys.get("use_sliding_window", True)
    if types and window and is_on:
        return list(dict.fromkeys(window if each == "sliding_attention" else None for each in types))
    # Without a list some layers may still have no window, as in Gemma. A window beyond the context is none.
    return [None, window] if window and is_on and window <= _LONGEST_WINDOW else [None]


def _by_tokens(op: str, values: Mapping[str, Any], axis: str = "m", **flags: bool) -> Callable[[int], list[Way]]:
    return lambda tokens: [(Call(op, values, {axis: tokens}, **flags),)]


def _add_paged(model: Model, name: str, op: str, values: Mapping[str, Any], *, prefills: bool = True) -> None:
    def ways(tokens: int) -> list[Way]:
        queries, contexts = _PREFILL.get(tokens) or (1, _DECODE[tokens])
        if tokens == 1:
            contexts = (max(contexts[0], min(values.get("window") or 0, _LONGEST_WINDOW) + 67),)
        return [(Call(op, {**values, "dtype": types}, {"queries": queries, "contexts": contexts}),)]

    types = Free((model.dtype, "bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz"))
    model.add(name, ways, [*_DECODE, *_PREFILL] if prefills else list(_DECODE))


def _add_latent(model: Model, keys: Keys, cache: Spec | None, heads: int) -> None:
    rank, rope = keys.count("kv_lora_rank"), keys.count("qk_rope_head_dim")
    qk_size, v_size = keys.count("qk_nope_head_dim") + rope, keys.count("v_head_dim")
    sizes = {} if (qk_size, v_size) == (192, 128) else {"head_size": qk_size, "v_head_size": v_size}
    values = {**sizes, "heads": heads, "return_lse": Free((True, None))}

    def prefill(tokens: int) -> list[Way]:
        return [(Call("mla_prefill", values, {"lengths": _LENGTHS[tokens]}, optional=True),)]

    model.add("MLA prefill", prefill, list(_LENGTHS))
    merged = {"heads": heads, "head_size": v_size, "return_lse": Free((True, None))}
    model.add("MLA prefill", _by_tokens("attention_merge", merged, "s", optional=True), list(_LENGTHS))
    if cache is None:
        model.notes.append("The latent cache is in 16 bits, so decode is not run; --kv-cache-dtype fp8 quantizes it.")
    elif (rank, rope) != (LATENT, ROPE) or cache.granularity != "tensor":
        model.leave_out(
            f"MLA decode: no op has a cache in {cache} with kv_lora_rank {rank} and qk_rope_head_dim {rope}"
        )
    else:
        topk, plain = keys.count("index_topk", 0) or None, fp8_formats(cache.format).values
        form = {"format": Free(("deepseek", *plain) if topk else (*plain, "deepseek")), "page_size": _MLA_PAGES}
        model.add("latent cache", _by_tokens("mla_cache_quant", form))
        _add_paged(model, "MLA decode", "mla_decode", {**form, "topk": topk, "heads": heads}, prefills=False)


def _add_indexer(model: Model, keys: Keys) -> None:
    """Every shard has all of it, and it works in FP8 whatever the weights are."""
    values = {
        "format": fp8_formats("e4m3fn"),
        "filled": Free((None, True)),
        "heads": keys.count("index_n_heads"),
        "head_size": keys.count("index_head_dim"),
    }
    model.add("indexer", lambda tokens: [(Call("indexer_logits", values, {"m": tokens, "n": TOKENS[-1]}),)], TOKENS[1:])
    model.leave_out("indexer: no op has its paged cache, or its scores in decode")
