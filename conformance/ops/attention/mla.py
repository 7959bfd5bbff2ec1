"""`mla_prefill`: attention over a ragged batch. Unless stated, heads have 192 for q and k, and 128 for v."""

from collections.abc import Mapping, Sequence
from typing import Any

from conformance.op import Arguments
from conformance.op.signature import Objections, count, flag
from conformance.ops import served
from conformance.ops.attention.prefill import Prefill
from conformance.ops.attention.signature import PrefillSignature

_SIZES = (192, 128)


class MlaPrefillSignature(PrefillSignature):
    head_size: int | None = count(
        label="d", claimable=True, argument=False, guessed=False, exclusive=True, tries=(64, 256, 72), since=2
    )
    v_head_size: int | None = count(
        label="dv", claimable=True, argument=False, guessed=False, exclusive=True, tries=(64, 256, 72), since=2
    )
    non_causal: bool | None = flag(claimable=True, exclusive=True, guessed=False, since=2)

    @property
    def qk_size(self) -> int:  # type: ignore[override]
        return self.head_size or _SIZES[0]

    @property
    def v_size(self) -> int:  # type: ignore[override]
        return self.v_head_size or _SIZES[1]

    def rules(self) -> Objections:
        yield from super().rules()
        if (self.head_size is None) != (self.v_head_size is None) or (self.head_size, self.v_head_size) == _SIZES:
            yield "v_head_size", "head_size and v_head_size go together, and are left out for 192 and 128"

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        sizes = (arguments["q"].shape[2], arguments["v"].shape[2])
        return {
            **super().read(arguments),
            **dict(zip(("head_size", "v_head_size"), sizes * (sizes != _SIZES), strict=False)),
        }


class MlaPrefill(Prefill):
    name = "mla_prefill"
    signature = MlaPrefillSignature

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"heads": model.heads // count} for model, count in served.shards() if model.projections]


OPS = [MlaPrefill()]
