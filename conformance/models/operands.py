"""Quantized matrices as the kernels take them, and the kernels that make and decode them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.cases import Declined
from conformance.executors.tensors import to_torch, torch_dtype
from conformance.formats import store
from conformance.formats.mx import E8M0_BIAS, E8M0_NAN
from conformance.formats.packing import pack_int32
from conformance.models.kernels import Kernels
from conformance.references.checkpoint.schemes import Spec
from conformance.references.checkpoint.weights import Weights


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
    def group_size(self) -> int:
        return self.spec.group_size or -1


@dataclass(frozen=True)
class Toolkit:
    """A backend's kernels at one floating-point type. With `fnuz`, e4m3fn becomes e4m3fnuz under doubled scales."""

    kernels: Kernels
    dtype: str
    fnuz: bool = False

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
            each = (shape[0], scale.shape[1])
            zero = pack_int32(np.broadcast_to(0 if weights.zero is None else weights.zero, each).T.astype(np.uint8))
            data, scale = pack_int32(data.T), store(np.broadcast_to(scale, each).T, self.dtype)
        elif scale is not None:
            scale, zero = store(scale, "e4m3fn" if spec.family == "nvfp4" else "float32"), weights.zero
        arrays = (None if array is None else to_torch(np.ascontiguousarray(array)) for array in (data, scale, zero))
        held: list[Any] = [None if tensor is None else tensor.to(self.kernels.host.device) for tensor in arrays]
        operand = Operand(spec, shape, held[0], held[1], held[2], self.tensor([[weights.global_scale]], "float32"))
        return self._to_fnuz(operand) if self.fnuz and spec.format == "e4m3fn" else operand

    def _to_fnuz(self, w: Operand) -> Operand:
        (m, k), granularity = w.shape, "token" if w.spec.granularity == "channel" else "tensor"
        # Other scales than the op's own two shapes are doubled here, beside a stand-in.
        direct = w.spec.granularity in ("tensor", "channel")
        scale = w.scale if direct else self.tensor([[1.0]], "float32")
        data, doubled = self.kernels("fp8_to_fnuz", {"m": m, "k": k, "granularity": granularity}, q=w.data, scale=scale)
        return replace(
            w, spec=replace(w.spec, format="e4m3fnuz"), data=data, scale=doubled if direct else w.scale * doubled
        )

    def quantize(self, x: Tensor, spec: Spec, scale: float | None = None, zero: int = 0) -> Operand:
        """`x[M,K]`, under the static `scale` and `zero` if there are any."""
        x, (m, k) = self.narrow(x), x.shape
        sizes = {"m": m, "k": k, "dtype": self.dtype}
        granularity = "token" if spec.granularity == "channel" else spec.granularity
        if self.fnuz and spec.format == "e4m3fn":
            spec, scale = replace(spec, format="e4m3fnuz"), scale and 2 * scale
        static = None if scale is None else self.tensor([[scale]], "float32")
        match spec.family:
            case "fp8":
                given = {"format": spec.format, "granularity": granularity, "group_size": spec.group_size}
                outputs = self.kernels("fp8_quant", sizes, x=x, scale=static, **given)
            case "int8" if spec.group_size is None:
                point = None if spec.symmetric or static is None else self.tensor([[zero]], "int32")
                given = {"granularity": granularity, "scheme": "symmetric" if spec.symmetric else "asymmetric"}
                outputs = self.kernels("int8_quant", sizes, x=x, scale=static, zero_point=point, **given)
            case "mx":
                outputs = self.kernels("mx_quant", sizes, x=x, format=spec.format, scale_rule=spec.scale_rule)
            case "nvfp4":
                outputs = self.kernels("nvfp4_quant", sizes, x=x, global_scale=static)
            case _:
                raise Declined("unsupported", f"no op quantizes activations to {spec}")
        return Operand(spec, (m, k), outputs[0], outputs[1], outputs[2] if len(outputs) > 2 else None, static)

    def dequantize(self, w: Operand) -> Tensor:
        """Its values, as float32."""
        spec, (rows, k), call = w.spec, w.shape, self.kernels
        sizes = {"m": rows, "n": rows, "k": k, "dtype": self.dtype}
        match spec.family:
            case "fp8":
                granularity = "token" if spec.granularity == "channel" else spec.granularity
                given = {"format": spec.format, "granularity": granularity, "group_size": spec.group_size}
                (values,) = call("fp8_dequant", sizes, q=w.data, scale=w.scale, out_dtype=self.dtype, **given)
            case "mx":
                (values,) = call(
                    "mx_dequant", sizes, packed=w.data, scale=w.scale, format=spec.format, out_dtype=self.dtype
                )
            case "nvfp4":
                scales = {"scale": w.scale, "global_scale": w.global_scale}
                (values,) = call("nvfp4_dequant", sizes, packed=w.data, out_dtype=self.dtype, **scales)
            case "gguf":
                (values,) = call("gguf_dequant", sizes, blocks=w.data, qtype=spec.format, out_dtype=self.dtype)
            case "int4":
                (values,) = call(
                    "awq_dequant", sizes, weight=w.data, scales=w.scale, zeros=w.zero, group_size=w.group_size
                )
                values = values.T
            case _:
                raise Declined("unsupported", f"no op dequantizes {spec}")
        return values.float()

    def round_trip(self, x: Tensor, spec: Spec, scale: float | None, zero: int) -> Tensor:
        """`x` quantized and dequantized, in one kernel where there is one."""
        if spec.family == "mx":
            sizes = {"m": len(x), "k": x.shape[1], "dtype": self.dtype}
            try:
                given = {"format": spec.format, "scale_rule": spec.scale_rule}
                return self.kernels("mx_qdq", sizes, x=self.narrow(x), **given)[0].float()
            except Declined:
                pass
        return self.dequantize(self.quantize(x, spec, scale, zero))

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        """`A @ B.T`, as float32."""
        (m, k), n, sides = a.shape, b.shape[0], (a.spec.granularity, b.spec.granularity)
        sizes, given = {"m": m, "n": n, "k": k}, {"a": a.data, "b": b.data, "out_dtype": self.dtype}
        if a.spec.family == b.spec.family == "mx":
            formats = {"a_format": a.spec.format, "b_format": b.spec.format}
            return self.kernels("mx_matmul", sizes, a_scale=a.scale, b_scale=b.scale, **formats, **given)[0].float()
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
        scales = {"a_scale": a.scale, "a_zero": a.zero, "b_scale": b.scale}
        if granularity == "token":
            rows = {"a_scale": m, "a_zero": m, "b_scale": n}
            scales = {key: None if value is None else value.expand(rows[key], 1) for key, value in scales.items()}
        (product,) = self.kernels("scaled_mm", sizes, format=a.spec.format, granularity=granularity, **scales, **given)
        return product.float()

    def apply(self, x: Tensor, w: Operand) -> Tensor:
        """`x @ W.T` for unquantized `x`, as float32."""
        spec, x, call = w.spec, self.narrow(x), self.kernels
        sizes = {"m": len(x), "n": w.shape[0], "k": w.shape[1], "dtype": self.dtype}
        if spec.family == "fp8" and spec.granularity != "group" and spec.group_size in (None, 128):
            given = {"weight": w.data, "scale": w.scale, "format": spec.format, "granularity": spec.granularity}
            return call("fp8_weight_matmul", sizes, x=x, **given)[0].float()
        if spec.family == "int4":
            layer = {"weight": w.data, "scales": w.scale, "zeros": w.zero, "group_size": w.group_size}
            return call("awq_matmul", sizes, x=x, **layer)[0].float()
        if spec.family != "gguf":
            raise Declined("unsupported", f"no op multiplies {spec} by 16-bit activations")
        by_row = ("gguf_matvec", x.split(1))
        reasons = []
        for name, parts in [by_row, ("gguf_matmul", (x,))][:: 1 if len(x) == 1 else -1]:
            try:
                rows = [
                    call(name, sizes | {"m": len(part)}, x=part, blocks=w.data, qtype=spec.format)[0] for part in parts
                ]
                return torch.cat(rows).float()
            except Declined as declined:
                reasons.append(declined)
        raise reasons[len(x) == 1]

    def through_cache(self, k: Tensor, v: Tensor, scales: tuple[float, float]) -> tuple[Tensor, Tensor]:
        """`k[T,H,D]` and `v`, written to an FP8 cache in reverse order and read back."""
        if k.shape != v.shape:
            raise Declined("unsupported", "kv_cache_quant needs keys and values of one size", "kv_cache_quant")
        tokens, heads, size = k.shape
        slots = torch.arange(tokens - 1, -1, -1, device=k.device)
        k_scale, v_scale = (self.tensor([scale * (1 + self.fnuz)], "float32") for scale in scales)
        caches = self.kernels(
            "kv_cache_quant",
            {"m": tokens, "heads": heads, "head_size": size, "dtype": self.dtype},
            k=self.narrow(k), v=self.narrow(v), k_scale=k_scale, v_scale=v_scale, slot_mapping=slots,
            slots=-(-tokens // 16) * 16, format="e4m3fnuz" if self.fnuz else "e4m3fn", granularity="tensor",
        )  # fmt: skip
        return caches[0].float()[slots] * k_scale, caches[1].float()[slots] * v_scale
