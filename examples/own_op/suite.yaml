suite: embedding_bag
description: An op of our own. Run it with --extend op.py.
cases:
  - op: embedding_bag
    inputs: [normal, padded, one_row]
    grid: {mean: [false, true], out_dtype: [float16, bfloat16, float32]}
  - op: embedding_bag
    inputs: padded
    each:
      - {m: [0, 1, 67], bag: [1, 33], rows: 300, k: [32, 160]}
      - {layout: [sliced, transposed]}
