"""AWQ's products: with one matrix, and with that of each token's experts."""

from dataclasses import replace

import torch

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, put, s, says, sums, w
from conformance.selfcheck.kernels.awq import Awq, Layer, folded_in_half, unpack

matmul = Shelf("awq_matmul")
matmul.legal("plain", Awq().matmul)
matmul.legal("folded_in_half", Awq(Layer(decode=folded_in_half)).matmul, on="float16", numerics=HALF)
matmul.legal("bfloat16_parts", Awq(Layer(dot=sums.split_k(8, s.to_bf16)), "own").matmul, on="bfloat16", numerics=BFLOAT)
matmul.legal(
    "half_parts",
    Awq(Layer(dot=sums.split_k(8, s.to_f16)), "own").matmul,
    on="float16",
    numerics=Numerics(intermediates="float16", split_k=8),
)
matmul.legal("in_own_type", Awq(stage="own").matmul, numerics=Numerics(intermediates="input"))
matmul.legal(
    "stored_offsets",
    Awq(Layer(decode=lambda q, zero, scale: s.to_bf16((q - 8) * scale + s.to_bf16((8 - zero) * scale)))).matmul,
    on="bfloat16",
    numerics=replace(BFLOAT, offsets="bfloat16"),
)
matmul.faulty(
    "bfloat16_accumulator",
    "narrow",
    says.ACCUMULATOR,
    Awq(Layer(dot=sums.running(32, s.to_bf16))).matmul,
    on="bfloat16",
    numerics=BFLOAT,
)
matmul.faulty(
    "one_zero_point",
    "packing",
    says.LAST_COLUMN,
    Awq(Layer(zeros=lambda words: put(unpack(words), (-1, -1), unpack(words)[-1, -1] + 1)), "own").matmul,
    on="bfloat16",
    numerics=BFLOAT,
)
matmul.faulty(
    "one_group_as_128",
    "sentinel",
    "leaves the last 128 of K out",
    Awq(Layer(activations=s.edited(slice(128, None)))).matmul,
    group_size=[-1],
)
matmul.faulty("unaligned", "strides", says.UNALIGNED, w.given(Awq().matmul, x=w.aligned_down))
matmul.record(undiagnosed="bfloat16_accumulator")

experts = Shelf("awq_expert_matmul")
experts.legal("plain", Awq().experts)
experts.legal("half_weights", Awq(stage="own").experts, on="float16", numerics=HALF)
experts.faulty(
    "wraps_minus_one",
    "sentinel",
    "takes an id of -1 for the last expert",
    w.given(Awq().experts, topk_ids=lambda ids: ids % (ids.max() + 1) if ids.numel() else ids),
)
experts.faulty("one_tile_an_expert", "tails", "only the last 192 tokens", Awq(served=lambda pairs: pairs[:64]).experts)
experts.faulty("unwritten_for_minus_one", "memory", says.STALE_OUTPUT, Awq(buffer=torch.empty).experts)
