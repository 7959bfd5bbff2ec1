"""Check one loaded layer's scales and weights, and name the mistake behind a wrong one."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from conformance.formats import FLOAT16, Array, float_format
from conformance.models.noise import Noise
from conformance.models.plan import Plan
from conformance.op import Refuted
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.quantize import dynamic_scale, quantize_dequantize
from conformance.references.checkpoint.schemes import Spec

# A dequantized weight may have had its scale, its product and its result rounded.
_ROUNDINGS = 3
# What a quantizer may divide amax by.
_PEAKS = {"e4m3fn": (448,), "e4m3fnuz": (240, 224), "int8": (127, 127.5)}


class Wrong(Refuted):
    """A fault of one layer, after which the other layers are still checked."""

    def at(self, name: str) -> "Wrong":
        return Wrong(self.check, self.cause, f"{name}: {self.detail}")


def close(got: Array, wanted: Array | float, noise: Noise) -> bool:
    """Whether a scale is `wanted`, but for one rounding."""
    return bool(np.all(np.abs(got - wanted) <= noise.unit * np.abs(wanted)))


@dataclass
class WeightCheck:
    """`run` raises `Wrong`, or gives the worst error as a share of its limit."""

    plan: Plan
    layer: Layer
    noise: Noise
    fnuz: bool
    weight_only: bool
    given_as: str | None = None
    behaviour: set[str] = field(default_factory=set)

    @cached_property
    def source(self) -> Array:
        values = self.layer.read().dequantized()
        return float_format(self.given_as).round(values) if self.given_as else values

    def run(self, weight: Array, scale: Array | None) -> float:
        spec, on_load = self.plan.scheme(self.layer).weight, self.plan.on_load(self.layer)
        if weight.shape != self.source.shape:
            raise Wrong(
                "weights",
                "a weight has the wrong shape",
                f"got {list(weight.shape)}, expected {list(self.source.shape)}",
            )
        if self.noise.flush_subnormals:
            weight = self._unflushed(weight)
        wanted, step = self.source, 0.0
        if spec and spec.family == "mx" and on_load:
            wanted = quantize_dequantize(self.source, spec)
        if spec and scale is not None and spec.family != "gguf":
            scale, is_new = self._check_scale(spec, scale)
            if is_new:
                return self._check_rounded(replace(spec, format="e4m3fnuz") if self.fnuz else spec, weight, scale)
        elif spec and spec.family in ("fp8", "int8") and (on_load or not self.weight_only):
            raise Wrong("scales", "a weight scale is dropped", f"none is reported for {spec}")
        if spec and spec.family in (
            "int4",
            "intn",
            "affine",
            "gguf",
        ):  # a kernel may subtract the offset after it has rounded
            step = self.noise.unit * np.abs(wanted).max(axis=1, keepdims=True)
        return self._within(weight, wanted, step + self._slack(wanted))

    def _unflushed(self, weight: Array) -> Array:
        """`weight`, with the stored value wherever a subnormal code or result has become zero."""
        stored, tiny = self.layer.read(), np.abs(self.source) < FLOAT16.min_normal
        if stored.spec and stored.spec.family == "fp8":
            tiny |= np.abs(stored.codes()) < stored.spec.element.min_normal
        return np.where(tiny & (weight == 0), self.source, weight)

    def _slack(self, values: Array) -> Array:
        return np.asarray(_ROUNDINGS * self.noise.unit * np.abs(values) + FLOAT16.min_subnormal)

    def _legal_scales(self, spec: Spec) -> Iterator[tuple[Array, bool]]:
        """Each scale that the layer may have, and whether its codes are rounded anew under it."""
        plan, layer, factor = self.plan, self.layer, 1 + self.fnuz
        if not plan.on_load(layer):
            yield np.asarray(layer.read().scale) * factor, False
            if plan.may_requantize(layer):
                yield np.full((1, 1), plan.greatest_fused(layer, "scale") * factor), True
        elif spec.family == "mx":
            yield dynamic_scale(self.source, spec), False
        else:
            peaks = _PEAKS["e4m3fnuz" if self.fnuz else spec.format]
            yield from (
                (np.maximum(spec.groups(layer.shape).amax(self.source) / peak, self.noise.min_scale), True)
                for peak in peaks
            )
            if spec.granularity == "tensor":
                amax = max(np.abs(other.read().dequantized()).max() for other in plan.fused_with(layer))
                yield from ((np.full((1, 1), max(amax / peak, self.noise.min_scale)), True) for peak in peaks)

    def _check_scale(self, spec: Spec, scale: Array) -> tuple[Array, bool]:
        groups, activation = spec.groups(self.layer.shape), self.plan.scheme(self.layer).activation
        shape, rows = groups.scale_shape, self.layer.shape[0]
        # A kernel that scales each token, or no activations, may want a tensor's scale once for each channel.
        repeats = spec.granularity == "tensor" and (self.weight_only or not (activation and activation.static))
        if repeats and scale.size == rows:
            shape = (rows, 1)
        if scale.size != shape[0] * shape[1] or (scale.squeeze().ndim > 1 and scale.shape != shape):
            raise Wrong(
                "scales", "a weight scale has the wrong shape", f"got {list(scale.shape)}, expected {list(shape)}"
            )
        scale = scale.reshape(shape)
        # On load, a group of zeros may have any scale.
        used = np.broadcast_to(groups.amax(self.source) > 0 if self.plan.on_load(self.layer) else True, shape)
        for legal, is_new in self._legal_scales(spec):
            if close(scale[used], np.broadcast_to(legal, shape)[used], self.noise):
                if is_new and not self.plan.on_load(self.layer):
                    self.behaviour.add("puts fused shards under their greatest scale")
                return scale, is_new
        legal = np.broadcast_to(next(self._legal_scales(spec))[0], shape)
        worst = np.argmax(np.nan_to_num(np.abs(scale / legal - 1), nan=np.inf))
        cause = self._factor(scale, legal) or "a weight scale is wrong"
        raise Wrong("scales", cause, f"got {scale.flat[worst]:.6g}, expected {legal.flat[worst]:.6g}")

    def _check_rounded(self, spec: Spec, weight: Array, scale: Array) -> float:
        """Each weight is a value of the format, and the nearest one to its source."""
        steps = np.where(scale > 0, scale, 1.0)
        values, half = (
            spec.element.round(weight / steps, saturate=True) * steps,
            spec.element.ulp(self.source / steps) / 2,
        )
        on_grid = self._within(weight, values, self._slack(weight))
        return max(on_grid, self._within(weight, self.source, self._slack(self.source), half * scale))

    def _within(self, weight: Array, wanted: Array, limit: Array, free: Array | float = 0.0) -> float:
        shares = np.nan_to_num((np.abs(weight - wanted) - free) / limit, nan=np.inf, posinf=np.inf)
        if (share := float(shares.max(initial=0))) <= 1:
            return share
        row, column = np.unravel_index(np.argmax(shares), shares.shape)
        detail = f"{(shares > 1).sum()} of {shares.size} weights are off; [{row}, {column}] is "
        raise Wrong(
            "weights", self._cause(weight), detail + f"{weight[row, column]:.6g}, not {wanted[row, column]:.6g}"
        )

    def _cause(self, weight: Array) -> str:
        if not np.isfinite(weight).all():
            return "weights are NaN or infinite"
        for other in self.plan.fused_with(self.layer):
            if other is not self.layer and other.shape == weight.shape and _alike(weight, other.read().dequantized()):
                return "fused shards are out of order"
        if self.layer.scheme.weight and np.allclose(weight, self.layer.read().codes(), rtol=0.01):
            return "a weight scale is dropped"
        return self._factor(weight, self.source) or "weights are wrong"

    def _factor(self, got: Array, wanted: Array) -> str | None:
        """The cause, if `got` is `wanted` times a factor that tells it."""
        factor = float(np.vdot(got, wanted) / np.vdot(wanted, wanted))
        if not np.allclose(got, factor * wanted, rtol=0.02, atol=FLOAT16.min_subnormal):
            return None
        if np.isclose(abs(np.log2(abs(factor))), 1, atol=0.01):
            return "off by a factor of 2, as when fn is taken for fnuz or the reverse"
        if self.plan.may_requantize(self.layer):
            scales = {
                other.name: np.asarray(other.read().scale).item()
                for other in self.plan.fused_with(self.layer)
                if self.plan.may_requantize(other)
            }
            own = scales.pop(self.layer.name)
            if any(np.isclose(factor * own, scale, rtol=0.01) for scale in scales.values()):
                return "one shard's scale is used for another shard of a fused layer"
        return "a weight scale is dropped" if (got == 1).all() else None


def _alike(one: Array, other: Array) -> bool:
    """Whether two matrices are the same but for a factor and rounding."""
    return bool(np.vdot(one, other) > 0.95 * np.linalg.norm(one) * np.linalg.norm(other))
