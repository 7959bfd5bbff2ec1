"""Quantized matrices as the kernels take them, and the kernels that make and decode them."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.cases import Declined
from conformance.executors.tensors import to_torch, torch_dtype
from conformance.formats import E8M0_BIAS, E8M0_NAN, awq, store
from conformance.models.kernels import Kernels
from conformance.references.checkpoint.schemes import Spec
from conformance.references.checkpoint.weights import Weights
from conformance.references.numpy.blocks import assemble


@dataclass(frozen=True)
class Operand:
    """A matrix of `shape`, laid out as docs/ops.md says. 4-bit integers are in AWQ's layout."""

    spec: Spec
    shape: tuple[int, ...]
    data: Tensor
    scale: Any = None
    zero: Any = None
    global_scale: Any = None

    @property
    def as_awq(self) -> dict[str, Any]:
        return {"weight": self.data, "scales": self.scale, "zeros": self.zero, "group_size": self.spec.group_size or -1}


def _grouping(spec: Spec) -> dict[str, Any]:
    """As quantizers and decoders state it. They call every row a token."""
    granularity = "token" if spec.granularity == "channel" else spec.granularity
    return {"format": spec.format, "granularity": granularity, "group_size": spec.group_size}


@dataclass(frozen=True)
class Toolkit:
    """A backend's kernels at one floating-point type. With `fnuz`, e4m3fn becomes e4m3fnuz under doubled scales."""

    kernels: Kernels
    dtype: str
    fnuz: bool = False

    def call(self, name: str, **arguments: Any) -> tuple[Tensor, ...]:
        return self.kernels(name, dtype=self.dtype, out_dtype=self.dtype, **arguments)

    def values(self, name: str, **arguments: Any) -> Tensor:
        """A kernel's one output, as float32."""
        return self.call(name, **arguments)[0].float()

    def tensor(self, values: Any, dtype: str) -> Tensor:
        return torch.tensor(values, dtype=torch_dtype(dtype), device=self.kernels.host.device)

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(torch_dtype(self.dtype))

    def stored(self, weights: Weights, shape: tuple[int, int]) -> Operand:
        """A checkpoint's weights."""
        spec, data, scale, zero = weights.spec, weights.data, weights.scale, None
        assert spec is not None
        if scale is not None and spec.family == "mx":
            scale = np.where(np.isnan(scale), E8M0_NAN, np.frexp(scale)[1] - 1 + E8M0_BIAS).astype(np.uint8)
        elif scale is not None and spec.family == "int4":
            if shape[0] % 8:
                raise Declined(
                    "unsupported", f"AWQ's layout needs a multiple of 8 outputs, not {shape[0]}", "awq_matmul"
                )
            fmt = awq(spec.group_size or -1, self.dtype)
            data, scale, zero, *_ = assemble(fmt, data, scale, 0 if weights.zero is None else weights.zero)
        elif scale is not None:
            scale, zero = store(scale, "e4m3fn" if spec.family == "nvfp4" else "float32"), weights.zero
        arrays = (None if array is None else to_torch(np.ascontiguousarray(array)) for array in (data, scale, zero))
        held: list[Any] = [None if tensor is None else tensor.to(self.kernels.host.device) for tensor in arrays]
        operand = Operand(spec, shape, held[0], held[1], held[2], self.tensor([[weights.global_scale]], "float32"))
        return self._to_fnuz(operand) if self.fnuz and spec.format == "e4m3fn" else operand

    def _to_fnuz(self, w: Operand) -> Operand:
        # Other scales than the op's own two shapes are doubled here, beside a stand-in.
        direct = w.spec.granularity in ("tensor", "channel")
        scale = w.scale if direct else self.tensor([[1.0]], "float32")
        granularity = "token" if w.spec.granularity == "channel" else "tensor"
        data, doubled = self.call("fp8_to_fnuz", q=w.data, scale=scale, granularity=granularity)
        return replace(
            w, spec=replace(w.spec, format="e4m3fnuz"), data=data, scale=doubled if direct else w.scale * doubled
        )

    def quantize(self, x: Tensor, spec: Spec, scale: float | None = None, zero: int = 0) -> Operand:
        """`x[M,K]`, under the static `scale` and `zero` if there are any."""
        x = self.narrow(x)
        if self.fnuz and spec.format == "e4m3fn":
            spec, scale = replace(spec, format="e4m3fnuz"), scale and 2 * scale
        static = None if scale is None else self.tensor([[scale]], "float32")
        match spec.family:
            case "fp8":
                outputs = self.call("fp8_quant", x=x, scale=static, **_grouping(spec))
            case "int8" if spec.group_size is None:
                point = None if spec.symmetric or static is None else self.tensor([[zero]], "int32")
                scheme = "symmetric" if spec.symmetric else "asymmetric"
                outputs = self.call("int8_quant", x=x, scale=static, zero_point=point, scheme=scheme, **_grouping(spec))
            case "mx":
                outputs = self.call("mx_quant", x=x, format=spec.format, scale_rule=spec.scale_rule)
            case "nvfp4":
                outputs = self.call("nvfp4_quant", x=x, global_scale=static)
            case _:
                raise Declined("unsupported", f"no op quantizes activations to {spec}")
        return Operand(spec, x.shape, outputs[0], outputs[1], outputs[2] if len(outputs) > 2 else None, static)

    def dequantize(self, w: Operand) -> Tensor:
        """Its values, as float32."""
        match w.spec.family:
            case "fp8":
                return self.values("fp8_dequant", q=w.data, scale=w.scale, **_grouping(w.spec))
            case "mx":
                return self.values("mx_dequant", packed=w.data, scale=w.scale, format=w.spec.format)
            case "nvfp4":
                return self.values("nvfp4_dequant", packed=w.data, scale=w.scale, global_scale=w.global_scale)
            case "gguf":
                return self.values("gguf_dequant", blocks=w.data, qtype=w.spec.format)
            case "int4":
                return self.values("awq_dequant", **w.as_awq).T
        raise Declined("unsupported", f"no op dequantizes {w.spec}")

    def round_trip(self, x: Tensor, spec: Spec, scale: float | None, zero: int) -> Tensor:
        """`x` quantized and dequantized, in one kernel where there is one."""
        if spec.family == "mx":
            with contextlib.suppress(Declined):
                return self.values("mx_qdq", x=self.narrow(x), format=spec.format, scale_rule=spec.scale_rule)
        return self.dequantize(self.quantize(x, spec, scale, zero))

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        """`A @ B.T`, as float32."""
        sides = (a.spec.granularity, b.spec.granularity)
        scales = {"a_scale": a.scale, "a_zero": a.zero, "b_scale": b.scale}
        if a.spec.family == b.spec.family == "mx":
            formats = {"a_format": a.spec.format, "b_format": b.spec.format}
            return self.values("mx_matmul", a=a.data, b=b.data, **scales, **formats)
        whole = a.spec.group_size is None and b.spec.group_size is None
        blocks = sides == ("group", "block") and a.spec.group_size == b.spec.group_size == 128
        if (
            a.spec.format != b.spec.format
            or a.spec.family not in ("fp8", "int8")
            or b.zero is not None
            or not (whole or blocks)
        ):
            raise Declined("unsupported", f"no op multiplies {b.spec} by {a.spec}")
        granularity = "block" if blocks else "tensor" if sides == ("tensor", "tensor") else "token"
        if granularity == "token":
            rows = {"a_scale": a.shape[0], "a_zero": a.shape[0], "b_scale": b.shape[0]}
            scales = {key: None if value is None else value.expand(rows[key], 1) for key, value in scales.items()}
        return self.values("scaled_mm", a=a.data, b=b.data, format=a.spec.format, granularity=granularity, **scales)

    def apply(self, x: Tensor, w: Operand) -> Tensor:
        """`x @ W.T` for unquantized `x`, as float32."""
        spec, x = w.spec, self.narrow(x)
        if spec.family == "fp8" and spec.granularity != "group" and spec.group_size in (None, 128):
            given = {"weight": w.data, "scale": w.scale, "format": spec.format, "granularity": spec.granularity}
            return self.values("fp8_weight_matmul", x=x, **given)
        if spec.family == "int4":
            return self.values("awq_matmul", x=x, **w.as_awq)
        if spec.family != "gguf":
            raise Declined("unsupported", f"no op multiplies {spec} by 16-bit activations")
        by_row = ("gguf_matvec", x.split(1))
        reasons = []
        for name, parts in [by_row, ("gguf_matmul", (x,))][:: 1 if len(x) == 1 else -1]:
            try:
                return torch.cat([self.values(name, x=part, blocks=w.data, qtype=spec.format) for part in parts])
            except Declined as declined:
                reasons.append(declined)
        raise reasons[len(x) == 1]

    def through_cache(self, k: Tensor, v: Tensor, scales: tuple[float, float]) -> tuple[Tensor, Tensor]:
        """`k[T,H,D]` and `v`, written to an FP8 cache in reverse order and read back."""
        if k.shape != v.shape:
            raise Declined("unsupported", "kv_cache_quant needs keys and values of one size", "kv_cache_quant")
        slots = torch.arange(len(k) - 1, -1, -1, device=k.device)
        k_scale, v_scale = (self.tensor([scale * (1 + self.fnuz)], "float32") for scale in scales)
        caches = self.call(
            "kv_cache_quant",
            k=self.narrow(k), v=self.narrow(v), k_scale=k_scale, v_scale=v_scale, slot_mapping=slots,
            slots=-(-len(k) // 16) * 16, format="e4m3fnuz" if self.fnuz else "e4m3fn", granularity="tensor",
        )  # fmt: skip
        return caches[0].float()[slots] * k_scale, caches[1].float()[slots] * v_scale
