"""The kernel calls that serve one linear layer under a scheme."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from conformance.formats import SCALE_RULES
from conformance.models.serving.steps import Call, Free, Uncovered, Way
from conformance.ops.matmul.fp8 import BLOCK
from conformance.references.checkpoint.schemes import Scheme, Spec

_SWIZZLED = Free((None, "swizzled"))
_FUSED_FORMATS = ("e4m3fn", "e4m3fnuz", "int8", "mxfp4", "mxfp8_e4m3", "nvfp4")

# An op that can quantize a layer's input as it computes it, with its own parameters.
Producer = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Linear:
    """One shard of a layer, with `n` outputs and `k` inputs."""

    n: int
    k: int
    bias: bool = False
    producer: Producer | None = None

    def ways(self, scheme: Scheme, tokens: int, *, may_fall_back: bool) -> list[Way]:
        """With `may_fall_back`, floating-point weights may also meet activations that stay in 16 bits."""
        weight, activation, batch = scheme.weight, scheme.activation, {"m": tokens}
        assert weight is not None
        if activation is None or weight.family in ("int4", "intn"):  # a W4A8 kernel quantizes its own input
            return [(call,) for call in self._weight_only(weight, batch)]
        ways: list[Way] = []
        for w, a in equivalents(weight, activation):
            product, plain = self._product(w, a, batch), quantizer(a, self.k, batch)
            if fused := self._fused(a, batch):
                ways += [(replace(fused, optional=True), plain, product), (fused, product)]
            else:
                ways.append((plain, product))
        if may_fall_back and weight.family != "int8" and (weight.family == "fp8" or weight.weight_format):
            ways += [(call,) for call in self._weight_only(weight, batch)]
        return ways

    @property
    def _sizes(self) -> dict[str, Any]:
        """An engine may add the bias itself."""
        return {"n": self.n, "k": self.k} | ({"bias": Free((True, None))} if self.bias else {})

    def _product(self, w: Spec, a: Spec, batch: Mapping[str, int]) -> Call:
        if w.family == a.family == "mx":
            formats = {"a_format": a.format, "b_format": w.format, "scale_layout": _SWIZZLED}
            return Call("mx_matmul", {**formats, "n": self.n, "k": self.k}, batch)
        if w.family == a.family == "nvfp4":
            return Call("nvfp4_matmul", {"scale_layout": _SWIZZLED, **self._sizes}, batch)
        values = {"format": w.format, "granularity": product_granularity(w, a), "a_zero": not a.symmetric}
        return Call("scaled_mm", {**values, **_block_scales(a), **self._sizes}, batch)

    def _fused(self, a: Spec, batch: Mapping[str, int]) -> Call | None:
        is_dynamic_tensor = a.granularity == "tensor" and not a.static
        if not self.producer or a.format not in _FUSED_FORMATS or is_dynamic_tensor or not a.symmetric:
            return None
        values: dict[str, Any] = {"format": a.format, "granularity": a.granularity}
        if a.family in ("mx", "nvfp4"):
            values |= {"scale_rule": scale_rules(a) if a.family == "mx" else None, "scale_layout": _SWIZZLED}
        else:
            values |= {"group_size": a.group_size, **_block_scales(a)}
        return Call(self.producer[0], {**values, **self.producer[1], "k": self.k}, batch)

    def _weight_only(self, w: Spec, batch: Mapping[str, int]) -> list[Call]:
        if w.family == "fp8":
            values = {"format": fp8_formats(w.format), "granularity": weight_granularity(w)}
            return [Call("fp8_weight_matmul", {**values, **self._sizes}, batch)]
        general = Call("weight_matmul", {**weight_form(w), **self._sizes}, batch)
        if w.family != "int4":
            return [general]
        awq = Call("awq_matmul", {"group_size": w.group_size or -1, "n": self.n, "k": self.k}, batch)
        return [general, awq] if w.symmetric else [awq, general]


def equivalents(weight: Spec, activation: Spec) -> Iterator[tuple[Spec, Spec]]:
    """The pair itself, and those that engines run in its place: fnuz, and a dynamic scale for each token."""
    activations = [activation]
    if activation.granularity == "tensor" and not activation.static:
        activations.append(replace(activation, granularity="token"))
    yield from ((weight, each) for each in activations)
    if weight.format == activation.format == "e4m3fn":
        yield from ((replace(weight, format="e4m3fnuz"), replace(each, format="e4m3fnuz")) for each in activations)


def fp8_formats(format: str) -> Free:
    return Free((format, "e4m3fnuz") if format == "e4m3fn" else (format,))


def scale_rules(spec: Spec) -> Free:
    """Activations are quantized by the engine, under the rule of its kernel."""
    return Free((spec.scale_rule, *SCALE_RULES))


def quantizer(a: Spec, k: int, batch: Mapping[str, int]) -> Call:
    if a.family == "mx":
        return Call(
            "mx_quant", {"format": a.format, "scale_rule": scale_rules(a), "scale_layout": _SWIZZLED, "k": k}, batch
        )
    if a.family == "nvfp4":
        return Call("nvfp4_quant", {"scale_layout": _SWIZZLED, "k": k}, batch)
    values = {"granularity": a.granularity, "static": a.static, "k": k}
    if a.family == "int8":
        return Call("int8_quant", {"scheme": "symmetric" if a.symmetric else "asymmetric", **values}, batch)
    return Call("fp8_quant", {"format": a.format, "group_size": a.group_size, **_block_scales(a), **values}, batch)


def _block_scales(a: Spec) -> dict[str, Any]:
    layouts = Free((None, "column", "packed"))
    return {"ue8m0": power_scales(a), "scale_layout": layouts} if a.granularity == "group" else {}


def power_scales(a: Spec) -> Free:
    """Engines round scales to powers of two only for the kernels that want that."""
    return Free((True, None) if a.ue8m0 else (None,))


def weight_granularity(w: Spec) -> str:
    """That of FP8 or INT8 weights."""
    if not w.symmetric or w.granularity == "group" or w.group_size not in (None, BLOCK):
        raise Uncovered(f"no op multiplies by weights in {w}")
    return w.granularity


def product_granularity(w: Spec, a: Spec) -> str:
    """That of `scaled_mm`. One scale for a tensor can be repeated for each of its rows."""
    is_bytes = w.family in ("fp8", "int8") and w.format == a.format
    if not is_bytes or a.group_size != w.group_size:
        raise Uncovered(f"no op multiplies {Scheme(w, a)}")
    granularity = weight_granularity(w)
    return granularity if granularity in ("block", a.granularity) else "token"


def weight_form(w: Spec) -> dict[str, Any]:
    """The `format` and `group_size` of `weight_matmul`."""
    if not w.weight_format or w.granularity == "block":
        raise Uncovered(f"no op multiplies 16-bit activations by weights in {w}")
    return {"format": w.weight_format, "group_size": None if w.family in ("mx", "nvfp4") else w.group_size}


def require_whole_groups(spec: Spec, *, outputs: int = 0, inputs: int = 0) -> None:
    """These sizes are a shard's part of a layer, which engines do not cut within a scale's reach."""
    for size in (outputs * (spec.granularity == "block"), inputs):
        if spec.group_size and size % spec.group_size:
            raise Uncovered(f"a shard of {size} would cut a {spec.granularity} of {spec.group_size} in {spec}")
