suite: paged_attention
description: Attention as it is served, over paged and quantized caches; the writers of those caches; DeepSeek's indexer.
define:
  # With one query each: a single key, a last page that is full or has one key, and a context that is split.
  - &decode [0, 15, 16, 63, 128, 700]
  - &fp8 {dtype: float8_e4m3fn}
  - &deepseek {format: deepseek, page_size: 64}

cases:
  - op: paged_attention
    inputs: [needle, indicator, ladder]
    grid: {contexts: [*decode]}
    each: [{}, {<<: *fp8, granularity: head}, {format: int8, granularity: token}]
  - op: paged_attention
    inputs: [needle, indicator]
    each:
      - {queries: 4, contexts: [[0, 13, 126, 300]]}
      - {queries: 70, mixed: true, contexts: [[59, 200, 0, 9, 31]], paging: shared}
      - {window: 33, queries: 3, contexts: [[0, 31, 47, 300]]}
      - {sinks: true, return_lse: true, group: 3, contexts: [*decode]}
      - {contexts: [[128000, 3]], paging: repeated, kv_heads: 1, group: 8}
  # Pages and groups that are no whole number of tiles.
  - op: paged_attention
    inputs: needle
    each:
      - {page_size: 1, group: 3, contexts: [[130, 5]]}
      - {page_size: 48, group: 12, contexts: [[150, 47]]}
      - {page_size: 192, group: 20, contexts: [[400, 191]]}
  - op: paged_attention
    inputs: [outliers, ladder, steep]
    grid: {soft_cap: 30, queries: 2}
  - op: paged_attention
    inputs: [normal, outliers, positive, sink, ramp, shifted]
    grid: {group: 4, contexts: [[1100, 40]]}
  - op: paged_attention
    inputs: [sink, positive]
    grid: {<<: *fp8, contexts: [[4100]], kv_heads: 1}
  # Page ids past 2^16.
  - op: paged_attention
    inputs: needle
    grid: {spare: 66000, kv_heads: 1, head_size: 16, contexts: [[200]]}

  - op: mla_decode
    inputs: [needle, indicator, ladder]
    grid: {contexts: [[0, 63, 64, 300]], page_size: 64}
    each: [*fp8, {<<: *deepseek, topk: 128, queries: 2}]
  - op: mla_decode
    inputs: [needle, indicator]
    each:
      - {queries: 3, return_lse: true}
      - {<<: *deepseek, contexts: [[0, 63, 64, 300]]}
  - op: mla_decode
    inputs: [outliers, sink, ramp]
    grid: {heads: 8, contexts: [[600]]}
    each: [{}, *deepseek]

  - op: mla_cache_quant
    inputs: [outliers, boundaries, zeros, saturating]
    grid: {format: [e4m3fn, deepseek], dtype: bfloat16}
  - op: mla_cache_quant
    each: [{m: [0, 1]}, {spare: 1100}]
  - op: kv_cache_quant
    inputs: [outliers, boundaries, zeros]
    grid: {page_size: 16, dtype: bfloat16}
    each: [{}, {granularity: token, format: [e4m3fn, int8]}]
  - op: kv_cache_quant
    grid: {page_size: 16, m: [0, 1]}

  - op: indexer_logits
    inputs: [normal, exact, large, one_hot]
    grid: {filled: [false, true], m: 13, n: 300, heads: 32}
  - op: indexer_logits
    grid: {m: [0, 1]}

  - op: gguf_attention
    inputs: [outliers, needle, indicator]
    grid: {dtype: float32, keys: 256}
    each: [{m: 1}, {k_qtype: Q4_0, v_qtype: Q4_0, m: 35}, {sinks: true, group: 3, m: 5}]
  - op: gguf_attention
    inputs: positive
    grid: {dtype: float32, keys: 1024, kv_heads: 1}
  - op: gguf_attention
    inputs: [outliers, ladder]
    grid: {dtype: float32, soft_cap: 30}

  - op: [paged_attention, mla_decode]
    profile: standard
    inputs: [needle, indicator, ramp, positive]
    grid: {contexts: [[131071, 33000]], paging: repeated, page_size: 64}
    each: [{}, *fp8]
  - op: paged_attention
    profile: standard
    inputs: [normal, outliers]
    grid: {group: 4, head_size: 128, queries: [1, 5], contexts: [[8000, 1, 513]]}
    each: [{}, *fp8]
  - op: mla_decode
    profile: standard
    inputs: [normal, outliers, needle]
    grid: {heads: [16, 128], contexts: [[3000, 77]], page_size: 64}
    each: [*fp8, {<<: *deepseek, topk: 2048}]
  - op: mla_decode
    profile: standard
    inputs: needle
    grid: {spare: 66000, page_size: 1}
  # What well-known models call, and what the tiers ask for.
  - op: paged_attention
    profile: standard
    inputs: [normal, needle, indicator]
    grid: {sinks: true, window: [null, 128], kv_heads: 1, group: 8, contexts: [[0, 127, 128, 700]]}
  - op: mla_decode
    profile: standard
    inputs: [normal, needle, indicator, ladder]
    grid: {heads: 16, contexts: [[0, 63, 64, 2300]], page_size: 64}
    each: [{}, {<<: *deepseek, topk: 2048}]
  - op: indexer_logits
    profile: standard
    inputs: [normal, exact]
    grid: {m: 67, n: 1100, heads: 64, head_size: 128}
  - op: gguf_attention
    profile: standard
    inputs: [normal, needle]
    grid: {dtype: float32, keys: 512, head_size: 128, group: 4}
    each: [{}, {k_qtype: Q4_0, v_qtype: Q4_0}]

  # Offsets past 2^31, in a cache that is contiguous.
  - op: paged_attention
    profile: full
    requires: memory>=20GiB
    inputs: needle
    grid: {spare: 66000, page_size: 64, kv_heads: 4, head_size: 128}
  - op: mla_decode
    profile: full
    requires: memory>=20GiB
    inputs: needle
    grid: {spare: 66000, page_size: 64}
  - op: mla_cache_quant
    profile: full
    requires: memory>=20GiB
    grid: {spare: 66000}
  - op: indexer_logits
    profile: full
    inputs: huge
    grid: {m: 33001, n: 65536, heads: 16}

  - op: [paged_attention, mla_decode, mla_cache_quant, indexer_logits, gguf_attention]
    fit: all
