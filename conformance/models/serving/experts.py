"""The kernel calls that serve a mixture of experts: its router, and one shard of its experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from conformance.models.serving import products
from conformance.models.serving.keys import Keys
from conformance.models.serving.steps import Call, Free, Model, Uncovered, Way
from conformance.references.checkpoint.schemes import Scheme, Spec

_SELECTIONS = ("greedy", "group_limited_greedy", "noaux_tc")
# Groups of rows are padded to a multiple of this, which the usual alignments divide.
_PADDED_ROWS = 256


def add_router(model: Model, keys: Keys) -> None:
    scoring, method = keys.get("scoring_func", "softmax"), keys.get("topk_method")
    groups, scale = keys.count("n_group", 0), keys.number("routed_scaling_factor")
    chosen_groups, has_bias = keys.count("topk_group", 0), bool(keys.get("use_routing_bias"))
    is_grouped = groups > 1 and method != "greedy"
    values = {
        "renormalize": bool(keys.get("norm_topk_prob", True)),
        "scoring": None if scoring == "softmax" else scoring,
        "bias": has_bias or method == "noaux_tc",
        "groups": groups if is_grouped else None,
        "topk_groups": chosen_groups if is_grouped else None,
        "routed_scale": Free((scale, None)) if scale not in (None, 1) else None,
        "experts": keys.count("num_experts"),
        "topk": keys.count("num_experts_per_tok"),
    }
    if scoring not in ("softmax", "sigmoid"):
        model.leave_out(f"router: no op has the scoring function {scoring!r}")
    elif method not in (None, *_SELECTIONS):
        model.leave_out(f"router: no op has the topk_method {method!r}")
    else:
        model.add("router", lambda tokens: [(Call("moe_topk", values, {"m": tokens}, optional=True),)])


@dataclass(frozen=True)
class Mixture:
    """Experts from `k` to a gate and an up of `n` each, and back.

    Attributes:
        gating: The `activation` and its `limit`; empty if no fused op has that activation.
    """

    n: int
    k: int
    experts: int
    topk: int
    gating: Mapping[str, Any]
    bias: bool
    weight_on_input: bool

    def ways(self, scheme: Scheme, tokens: int, *, may_fall_back: bool) -> list[Way]:
        weight, activation = scheme.weight, scheme.activation
        assert weight is not None
        if not self.gating:
            raise Uncovered("no op has experts with this activation")
        if weight.family == "int4":
            return self._integers(weight, tokens)
        if weight.family not in ("fp8", "int8") and weight.weight_format not in ("mxfp4", "nvfp4"):
            raise Uncovered(f"no op has experts in {weight}")
        ways = self._quantizing(weight, activation, tokens) if activation else []
        if not activation or (may_fall_back and weight.family != "int8"):
            ways.append(self._fused(tokens, _weights(weight)))
        if not activation and weight.format == "mxfp4":  # on Blackwell, engines quantize gpt-oss's activations
            rules = products.scale_rules(weight)
            ways.append(self._fused(tokens, {**_weights(weight), "a_format": "mxfp8_e4m3", "scale_rule": rules}))
        return ways

    @property
    def _sizes(self) -> dict[str, int]:
        return {"n": self.n, "k": self.k, "experts": self.experts, "topk": self.topk}

    @property
    def _matrices(self) -> tuple[dict[str, int], ...]:
        return {"n": 2 * self.n, "k": self.k}, {"n": self.k, "k": self.n}

    def _fused(self, tokens: int, form: Mapping[str, Any]) -> Way:
        flags = {"bias": self.bias, "weight_on_input": self.weight_on_input}
        is_padded = form["format"] == "mxfp4" and self.k % 32 == 0
        padded = {"n": _paddings(self.n), "k": _paddings(self.k)} if is_padded else {}
        return (Call("moe", {**form, **self.gating, **flags, **self._sizes, **padded}, {"m": tokens}),)

    def _quantizing(self, weight: Spec, activation: Spec, tokens: int) -> list[Way]:
        if weight.family in ("mx", "nvfp4"):
            # FP8 activations meet MXFP4 weights with a power of two for each 32.
            a_format = "mxfp8_e4m3" if activation.format == "e4m3fn" else activation.format
            rules = products.scale_rules(activation) if weight.family == "mx" else None
            return [self._fused(tokens, {**_weights(weight), "a_format": a_format, "scale_rule": rules})]
        if not activation.symmetric:
            raise Uncovered(f"no op has experts in {Scheme(weight, activation)}")
        fused, grouped = [], []
        for w, a in products.equivalents(weight, activation):
            granularity = products.product_granularity(w, a)
            form = {"format": w.format, "granularity": granularity.replace("token", "channel"), "a_format": a.format}
            fused.append(self._fused(tokens, {**form, "ue8m0": products.power_scales(a)}))
            grouped += self._grouped(a, granularity, tokens)
        return fused + grouped

    def _grouped(self, a: Spec, granularity: str, tokens: int) -> list[Way]:
        """A quantizer and a grouped product for each matrix, with the experts' rows in each of the three layouts."""
        rows = tokens * self.topk
        layouts: list[tuple[dict[str, Any], int]] = [
            ({}, rows),
            ({"align": Free((128,), open=True)}, -(-rows // _PADDED_ROWS) * _PADDED_ROWS),
            ({"masked": True}, min(-(-2 * rows // self.experts), tokens)),
        ]
        form = {"format": a.format, "granularity": granularity, "experts": self.experts}
        quantizers = products.quantizer(a, self.k, {"m": tokens}), products.quantizer(a, self.n, {"m": rows})
        return [
            (*quantizers, *(Call("grouped_scaled_mm", {**form, **layout, **each}, {"m": m}) for each in self._matrices))
            for layout, m in layouts
        ]

    def _integers(self, weight: Spec, tokens: int) -> list[Way]:
        group = {"group_size": weight.group_size or -1}
        ways = [self._fused(tokens, _weights(weight))]
        if self.gating == {"activation": "silu", "limit": None} and not (self.bias or self.weight_on_input):
            ways.insert(int(weight.symmetric), (Call("awq_moe", {**group, **self._sizes}, {"m": tokens}),))
        first, second = ({**group, **self._sizes, **each} for each in self._matrices)
        up = Call("awq_expert_matmul", first, {"m": tokens})
        return [*ways, (up, Call("awq_expert_matmul", {**second, "topk": 1}, {"m": tokens * self.topk}))]


def _paddings(size: int) -> Free:
    """Engines pad MXFP4 experts to their kernel's tiles, since gpt-oss's 2880 fits few."""
    return Free(tuple(dict.fromkeys(-(-size // tile) * tile for tile in (1, 128, 256))))


def _weights(w: Spec) -> dict[str, Any]:
    if w.family in ("fp8", "int8"):
        return {"format": products.fp8_formats(w.format), "granularity": products.weight_granularity(w)}
    return {**products.weight_form(w), "granularity": "group"}
