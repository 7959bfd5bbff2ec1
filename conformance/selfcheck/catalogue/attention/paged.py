"""`paged_attention`, `mla_decode` and `gguf_attention`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch import AllTorchOps
from conformance.backends.torch.paged import latent_values
from conformance.selfcheck.catalogue.declared import HOPPER
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, ix, put, s, says, sums, w
from conformance.selfcheck.catalogue.matmul.weights import in_int8
from conformance.selfcheck.kernels.gguf import Decoder
from conformance.selfcheck.kernels.paged import GgufAttention, PagedAttention, causal

BFLOAT16 = Numerics(probabilities="bfloat16", intermediates="bfloat16")
FINITE = Numerics(finite_unused_slots=True)
IN_FP8: dict[str, Any] = {"dtype": ["float8_e4m3fn"], "format": ["e4m3fn"]}
# As real kernels are: keys, values and weights in 16 bits, and splits that are merged.
FLASH = PagedAttention(held=s.to_bf16).softmax(probabilities=s.to_bf16, chunk=4096)
FLASH = FLASH.declaring(numerics=BFLOAT16, dtype=["bfloat16"], out_dtype=["bfloat16"])
WHOLE_PAGES = PagedAttention(read=lambda keys, size: keys + -keys % size)


def by_modulo(heads: int, kv_heads: int) -> Tensor:
    return torch.arange(heads) % kv_heads


def sink_twice(lse: Tensor, sinks: Tensor) -> Tensor:
    return torch.logaddexp(lse, sinks + math.log(2))


def tanh_by_exponentials(logits: Tensor, cap: float) -> Tensor:
    up, down = (logits / cap).exp(), (-logits / cap).exp()
    return cap * (up - down) / (up + down)


paged = Shelf("paged_attention")
paged.legal("plain", PagedAttention())
paged.legal("in_bfloat16", FLASH)
paged.legal(
    "as_on_hopper",
    PagedAttention().softmax(probabilities=s.through_fp8("e4m3fn", 256), qk=sums.truncating(14), tile=2048),
    numerics=replace(HOPPER, probabilities="e4m3fn"),
    granularity=["tensor", "head"],
    **IN_FP8,
)
paged.legal("finite_unused_slots", WHOLE_PAGES, numerics=FINITE, on="bfloat16")
paged.faulty(
    "multiplies_unused_slots",
    "memory",
    "NaN it multiplies by zero|reads the rest of the last page",
    WHOLE_PAGES,
    legal_under=FINITE,
)
paged.faulty(
    "whole_pages_only",
    "tails",
    "leaves out the last page",
    FLASH.but(read=lambda keys, size: max(keys - keys % size, 1)),
    queries=[1],
    without=["window"],
)
paged.faulty(
    "pages_in_uint16",
    "index",
    "page ids in 16 bits|block_table in u?int16",
    FLASH.given(block_table=lambda table: table % 65536),
)
paged.faulty(
    "keys_in_uint16", "index", "only the first 65536 keys", FLASH.given(seq_lens=lambda keys: keys.clamp_max(65536))
)
paged.faulty("empty_splits", "mask", "a split without keys", FLASH.softmax(chunk=32, shift=s.same), window=[33, 128])
paged.faulty("long_window", "mask", "window is one key too long", FLASH.given(window=lambda size: size + 1))
paged.faulty("short_window", "mask", "window is one key too short", FLASH.given(window=lambda size: max(size - 1, 1)))
paged.faulty("sink_twice", "factor", "counts the sink twice", FLASH.but(with_sink=sink_twice))
paged.faulty("no_sink", "factor", "ignores sinks", FLASH.but(with_sink=lambda lse, _: lse))
paged.faulty(
    "sink_overflows",
    "saturation",
    says.OVERFLOW,
    FLASH.but(with_sink=lambda lse, sinks: lse + (sinks - lse).exp().log1p()),
)
paged.faulty("no_k_scale", "factor", "ignores k_scale", FLASH.given(k_scale=torch.ones_like))
paged.faulty("first_heads_v_scale", "scale", "first head's v_scale", FLASH.given(v_scale=ix.clamped(-1, 0)))
paged.faulty("no_q_scale", "factor", "ignores q_scale", PagedAttention().given(q_scale=lambda _: None), **IN_FP8)
paged.faulty("heads_by_modulo", "index", "modulo kv_heads", FLASH.but(kv_head=by_modulo))
paged.faulty(
    "drafts_see_each_other",
    "mask",
    "applies no causal mask",
    FLASH.but(visible=lambda own, key, size: key > own - size),
)
paged.faulty(
    "top_left",
    "mask",
    "top left",
    FLASH.but(first_query=lambda keys, queries: keys - 1 if queries == 1 else 0),
    queries=[2, 4],
    mixed=[False],
)
paged.faulty(
    "window_of_the_last_query",
    "mask",
    "window.*last query",
    FLASH.but(visible=lambda own, key, size: causal(own, key, size) & (key > key.max() - size)),
)
paged.faulty("no_cap", "factor", "ignores soft_cap", FLASH.given(soft_cap=lambda _: None))
paged.faulty("cap_overflows", "saturation", says.OVERFLOW, FLASH.but(capped=tanh_by_exponentials))
paged.faulty(
    "probabilities_underflow",
    "narrow",
    "rounds its probabilities to FP8",
    PagedAttention().softmax(probabilities=s.to_e4m3),
    legal_under=Numerics(probabilities="e4m3fn"),
    **IN_FP8,
)


def first_tiles_scale(rows: Tensor, scale: None) -> Tensor:
    return latent_values(put(rows, (..., slice(512, 528)), rows[:, 512:516].repeat(1, 4)), scale)


def rope_unscaled(rows: Tensor, scale: Tensor) -> Tensor:
    return torch.cat([rows[:, :512].float() * scale, rows[:, 512:].float()], 1)


mla = Shelf("mla_decode")
mla.legal("plain", PagedAttention())
mla.legal("in_bfloat16", FLASH)
mla.legal(
    "fp8_probabilities",
    PagedAttention().softmax(probabilities=s.to_e4m3),
    numerics=Numerics(probabilities="e4m3fn"),
    **IN_FP8,
)
mla.faulty(
    "minus_one_is_a_slot", "sentinel", "takes -1 in indices for", FLASH.but(named=lambda indices: indices.clamp_min(0))
)
mla.faulty(
    "stops_at_minus_one",
    "sentinel",
    "stops at the first -1",
    FLASH.but(named=lambda indices: indices[(indices >= 0).cumprod(0) > 0]),
)
mla.faulty("first_tiles_scale", "scale", "first tile's scale", FLASH.but(latent=first_tiles_scale), on="deepseek")
mla.faulty("rope_unscaled", "scale", "does not scale the rotary part", FLASH.but(latent=rope_unscaled), on="e4m3fn")
mla.faulty("no_rope", "tails", "last 64 of the channels", FLASH.given(q=lambda q: put(q, (..., slice(512, None)), 0)))
mla.faulty(
    "drafts_see_each_other", "mask", "applies no causal mask", FLASH.but(visible=lambda own, key, _: own - key > -1e9)
)

GGML = Numerics(activation_block=32, intermediates="float16")
AS_GGML = GgufAttention(queries=in_int8).declaring(numerics=GGML, dtype=["float32"])
gguf = Shelf("gguf_attention")
gguf.legal("plain", GgufAttention())
gguf.legal("int8_queries", AS_GGML)
# As llama.cpp's shaders: the maximum is raised by 3 ln 2, which keeps a float16 running output in range.
IN_HALVES = GgufAttention(held=s.to_f16, queries=s.to_f16).softmax(
    tile=64, shift=lambda peak: peak.nan_to_num(neginf=0.0) + math.log(8), probabilities=s.to_f16, kept=s.to_f16
)
IN_HALVES = IN_HALVES.declaring(numerics=Numerics(intermediates="float16", probabilities="float16"))
gguf.legal("weights_under_an_eighth", IN_HALVES)
gguf.legal("decodes_in_float16", IN_HALVES.but(decoder=partial(Decoder(stage=s.F16).weights, own=torch.float16)))
gguf.faulty(
    "boolean_mask", "mask", "ignores the mask's finite values", AS_GGML.given(mask=lambda mask: mask.isfinite().log())
)
gguf.faulty("heads_by_modulo", "index", "modulo kv_heads", AS_GGML.but(kv_head=by_modulo))
gguf.faulty("sink_twice", "factor", "counts the sink twice", AS_GGML.but(with_sink=sink_twice))
gguf.faulty("first_mask", "mask", "first query's mask", AS_GGML.given(mask=ix.clamped(0, 0)))

CHUNK = AllTorchOps().mla_prefill
prefill = Shelf("mla_prefill", api=2, dtype=["bfloat16"], out_dtype=["bfloat16"])
prefill.faulty(
    "ignores_non_causal",
    "mask",
    "ignores non_causal",
    w.given(CHUNK, non_causal=lambda _: None),
    without=["cu_seqlens_k"],
)
prefill.faulty(
    "lse_without_keys",
    "mask",
    "only sequence 2",
    w.then(CHUNK, lambda lse: lse.nan_to_num(neginf=0.0), 1),
    non_causal=[True],
)
paged.record(undiagnosed="empty_splits sink_overflows window_of_the_last_query cap_overflows pages_in_uint16")
mla.record(undiagnosed="minus_one_is_a_slot rope_unscaled")
