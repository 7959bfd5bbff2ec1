"""`mla_prefill`: causal attention with DeepSeek's heads, of 192 for q and k and of 128 for v."""

from collections.abc import Mapping, Sequence

from conformance.ops import served
from conformance.ops.attention.prefill import Prefill
from conformance.ops.attention.signature import PrefillSignature


class MlaPrefillSignature(PrefillSignature):
    qk_size = 192
    v_size = 128


class MlaPrefill(Prefill):
    name = "mla_prefill"
    signature = MlaPrefillSignature

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"heads": model.heads // count} for model, count in served.shards() if model.projections]


OPS = [MlaPrefill()]
