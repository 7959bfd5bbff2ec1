suite: mla_prefill
description: Merging the partial results of chunked attention.

cases:
  - op: attention_merge
    inputs: [normal, extreme, empty]
    each:
      - {dtype: [float16, bfloat16]}
      - {dtype: [bfloat16, float32], s: 5, heads: 12, head_size: 72, return_lse: true}
  - op: attention_merge
    each: [{s: 0}, {s: 5, layout: [sliced, transposed, unaligned]}]

  - op: attention_merge
    profile: standard
    inputs: [normal, extreme, empty]
    grid: {dtype: [float16, bfloat16, float32], return_lse: true}
    each: [{s: 513, heads: 16}, {s: 9, heads: 128}, {s: 67, heads: 1, head_size: 512}]

  - op: attention_merge
    fit: all
