"""Loaders of checkpoints. Each is also an engine, on which `generate` can be run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.formats import load, store
from conformance.formats.packing import pack_int32, unpack_int32
from conformance.models.plan import Plan
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.schemes import Scheme, Spec
from conformance.references.checkpoint.weights import Weights
from conformance.selfcheck.catalogue.models.engine import FP8, Loaded, Loader, to_fp8
from conformance.selfcheck.shelf import Kind, Shelf

shelf = Shelf("load_checkpoint")
Step = Callable[[Plan, Layer, Weights], Loaded | Weights | None]


def _loader(name: str, step: Step | None = None, **members: Any) -> type[Loader]:
    """`step` gives a layer's new weights, or its scheme too, or None to leave it alone."""

    def layer(self: Loader, plan: Plan, layer: Layer) -> Loaded:
        weights = layer.read()
        changed = (step(plan, layer, weights) if step else None) or weights
        return changed if isinstance(changed, tuple) else (layer.scheme, changed)

    return type(f"load_checkpoint_{name}", (Loader,), {"layer": layer, **members})


def _faulty(name: str, kind: Kind, says: str, step: Step | None = None, **members: Any) -> None:
    shelf.faulty(name, kind, says, _loader(name, step, **members))


def _kv(change: Callable[[float, float], tuple[float, float]]) -> Any:
    return lambda self, plan: {owner: change(*pair) for owner, pair in plan.checkpoint.kv_scales().items()}


def _requantized(plan: Plan, layer: Layer, weights: Weights) -> Weights | None:
    if layer.scheme.weight == FP8 and plan.may_requantize(layer):
        return to_fp8(weights.dequantized(), plan.greatest_fused(layer, "scale"), weights)
    return None


def _fnuz(factor: int) -> Step:
    def step(plan: Plan, layer: Layer, weights: Weights) -> Loaded | None:
        spec, activation = layer.scheme.weight, layer.scheme.activation
        if spec is None or spec.format != "e4m3fn":
            return None
        spec, data = replace(spec, format="e4m3fnuz"), store(load(weights.data) / 2, "e4m3fnuz")
        scales = {
            "scale": np.asarray(weights.scale) * factor,
            "input_scale": weights.input_scale and weights.input_scale * 2,
        }
        scheme = Scheme(spec, activation and replace(activation, format="e4m3fnuz"))
        return scheme, replace(weights, spec=spec, data=data, **scales)

    return step


def _weight_only(plan: Plan, layer: Layer, weights: Weights) -> Loaded | None:
    """As Marlin holds a layer: with a 16-bit scale for each channel."""
    if layer.scheme.weight != FP8:
        return None
    dtype = "bfloat16" if plan.checkpoint.dtype == "bfloat16" else "float16"
    scale = load(store(np.broadcast_to(np.asarray(weights.scale), (layer.shape[0], 1)), dtype))
    return Scheme(FP8), replace(weights, spec=Spec("e4m3fn", "channel"), scale=scale, input_scale=None)


def _kv_only(single: bool) -> Any:
    """Knows either `kv_scale` or the pair of `k_scale` and `v_scale`."""

    def kv_scales(self: Loader, plan: Plan) -> dict[str, tuple[float, float]]:
        held, scales = plan.checkpoint.kv_tensors, plan.checkpoint.kv_scales()
        return {owner: pair for owner, pair in scales.items() if ("kv_scale" in held[owner]["k"].name) == single}

    return kv_scales


def _ignores_by_prefix(plan: Plan, layer: Layer, weights: Weights) -> Loaded | None:
    """`mlp.gate` takes in `mlp.gate_up_proj`, whose codes are then copied into a 16-bit weight."""
    if layer.scheme.weight and layer.name.startswith(plan.checkpoint.config.ignored):
        return Scheme(), Weights(None, weights.codes().astype(np.float16))
    return None


def _overlooks(kind: Callable[[str], bool]) -> Step:
    """Entries of this kind in the ignore list match nothing, so their layers are cast to FP8."""

    def step(plan: Plan, layer: Layer, weights: Weights) -> Loaded | None:
        config = plan.checkpoint.config
        seen = replace(config, ignored=tuple(entry for entry in config.ignored if not kind(entry)))
        if config.ignores(layer.name) and (scheme := seen.scheme(layer.name)).weight:
            return scheme, to_fp8(weights.dequantized(), 1.0, weights)
        return None

    return step


def _shard_scale(leaves: tuple[str, ...], choose: Callable[[list[float]], float]) -> Step:
    def step(plan: Plan, layer: Layer, weights: Weights) -> Weights | None:
        if not (plan.may_requantize(layer) and layer.name.endswith(leaves)):
            return None
        scales = [np.asarray(other.read().scale).item() for other in plan.fused_with(layer)]
        return replace(weights, scale=np.full((1, 1), choose(scales)))

    return step


def _swapped(one: str, other: str, within: str = "") -> Step:
    def step(plan: Plan, layer: Layer, weights: Weights) -> Weights | None:
        parent, _, leaf = layer.name.rpartition(".")
        if leaf not in (one, other) or within not in parent:
            return None
        moved = plan.checkpoint.layers[f"{parent}.{other if leaf == one else one}"].read()
        return replace(weights, data=moved.data) if moved.spec == weights.spec else None

    return step


def _scale_in_other_file(plan: Plan, layer: Layer, weights: Weights) -> Weights | None:
    scale = layer.tensors.get("scale")
    return replace(weights, scale=np.ones((1, 1))) if scale and scale.file != layer.tensors["weight"].file else None


def _inverse_scale(plan: Plan, layer: Layer, weights: Weights) -> Weights | None:
    scale = layer.tensors.get("scale")
    return replace(weights, scale=1 / np.asarray(weights.scale)) if scale and scale.name.endswith("_inv") else None


def _plain_nibble_order(plan: Plan, layer: Layer, weights: Weights) -> Weights | None:
    is_awq = layer.method == "awq" and layer.scheme.weight
    return replace(weights, data=unpack_int32(pack_int32(weights.data.T), range(8)).T) if is_awq else None


def _zero_points_of_8(plan: Plan, layer: Layer, weights: Weights) -> Weights | None:
    return None if weights.zero is None else replace(weights, zero=np.full_like(weights.zero, 8))


_FNUZ_CACHE = {"kv_scales": _kv(lambda k, v: (2 * k, 2 * v)), "cache_dtype": "float8_e4m3fnuz"}
_ANOTHER = "scale is used for another shard"

shelf.legal("plain", _loader("plain"))
shelf.legal("requantizing", _loader("requantizing", _requantized))
shelf.legal("fnuz", _loader("fnuz", _fnuz(2), **_FNUZ_CACHE))
shelf.legal("weight_only", _loader("weight_only", _weight_only))
_faulty("fnuz_scale_not_doubled", "fnuz", "factor of 2, as when fn is taken for fnuz", _fnuz(1), **_FNUZ_CACHE)
_faulty("k_scale_for_v", "factor", "one KV scale serves for both", kv_scales=_kv(lambda k, v: (k, k)))
_faulty("kv_scales_swapped", "factor", "k_scale and v_scale are swapped", kv_scales=_kv(lambda k, v: (v, k)))
_faulty("scale_inv_inverted", "factor", "weight scale is inverted", _inverse_scale)
_faulty("input_scale_lost", "factor", "input scale is dropped", lambda plan, layer, w: replace(w, input_scale=None))
_faulty("awq_nibble_order", "packing", "reads nibbles in plain order", _plain_nibble_order)
_faulty("zero_points_lost", "packing", "takes 8 for every zero point", _zero_points_of_8)
_faulty("one_scale_for_qkv", "shards", _ANOTHER, _shard_scale(("q_proj", "k_proj", "v_proj"), lambda scales: scales[0]))
_faulty("greatest_scale_not_requantized", "shards", _ANOTHER, _shard_scale(("gate_proj", "up_proj"), max))
_faulty("k_and_v_out_of_order", "shards", "shards are out of order", _swapped("k_proj", "v_proj"))
_faulty(
    "experts_gate_and_up_out_of_order",
    "shards",
    "shards are out of order",
    _swapped("gate_proj", "up_proj", ".experts."),
)
_faulty("kv_scale_unknown", "names", "KV scales are dropped", kv_scales=_kv_only(single=False))
_faulty("k_scale_unknown", "names", "KV scales are dropped", kv_scales=_kv_only(single=True))
_faulty("ignores_by_prefix", "names", "a quantized layer is left unquantized", _ignores_by_prefix)
_faulty("fused_name_not_ignored", "names", "ignored layer is quantized", _overlooks(lambda entry: "qkv_proj" in entry))
_faulty("expression_not_ignored", "names", "ignored layer is quantized", _overlooks(lambda entry: entry[:3] == "re:"))
_faulty("scale_in_other_file_lost", "names", "^a weight scale is dropped", _scale_in_other_file)
shelf.record(undiagnosed="scale_inv_inverted awq_nibble_order zero_points_lost")
