"""Quantized matrices as the kernels take them, and the kernels that make and decode them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.cases import Declined
from conformance.executors.tensors import to_torch, torch_dtype
from conformance.formats import E8M0_BIAS, E8M0_NAN, Array, awq, pack_bits, store
from conformance.models.kernels import Kernels
from conformance.references.checkpoint.schemes import Spec
from conformance.references.checkpoint.weights import Weights
from conformance.references.numpy.blocks import assemble

_PAGE = 16


@dataclass(frozen=True)
class Operand:
    """A matrix of `shape`, laid out as docs/ops.md says.

    Attributes:
        by_row: The arguments of `weight_matmul`, if it is laid out for that. Otherwise 4-bit integers are as AWQ's.
    """

    spec: Spec
    shape: tuple[int, ...]
    data: Tensor
    scale: Any = None
    zero: Any = None
    global_scale: Any = None
    by_row: Mapping[str, Any] | None = None

    @property
    def as_awq(self) -> dict[str, Any]:
        return {"weight": self.data, "scales": self.scale, "zeros": self.zero, "group_size": self.spec.group_size or -1}


def _grouping(spec: Spec) -> dict[str, Any]:
    """As quantizers and decoders state it. They call every row a token."""
    granularity = "token" if spec.granularity == "channel" else spec.granularity
    return {"format": spec.format, "granularity": granularity, "group_size": spec.group_size}


def _by_channel(values: Array | None, rows: int, columns: int = 1) -> Array:
    """What a whole tensor shares, once for each row. None stands for zeros."""
    values = np.zeros((1, columns)) if values is None else values
    return np.broadcast_to(values, (rows, values.shape[1]))


def _stored_scales(spec: Spec, scale: Array) -> Array:
    if spec.family == "mx":
        return np.where(np.isnan(scale), E8M0_NAN, np.frexp(scale)[1] - 1 + E8M0_BIAS).astype(np.uint8)
    return store(scale, "e4m3fn" if spec.family == "nvfp4" else "float32")


@dataclass(frozen=True)
class Toolkit:
    """A backend's kernels at one floating-point type.

    Attributes:
        fnuz: e4m3fn becomes e4m3fnuz under doubled scales.
        by_row: Weights are laid out for `weight_matmul` and `weight_dequant`.
    """

    kernels: Kernels
    dtype: str
    fnuz: bool = False
    by_row: bool = False

    def call(self, name: str, **arguments: Any) -> tuple[Tensor, ...]:
        return self.kernels(name, dtype=self.dtype, out_dtype=self.dtype, **arguments)

    def values(self, name: str, **arguments: Any) -> Tensor:
        """A kernel's one output, as float32."""
        return self.call(name, **arguments)[0].float()

    def tensor(self, values: Any, dtype: str) -> Tensor:
        return torch.tensor(values, dtype=torch_dtype(dtype), device=self.kernels.host.device)

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(torch_dtype(self.dtype))

    def placed(self, array: Array | None, dtype: str | None = None) -> Any:
        if array is None:
            return None
        tensor = to_torch(np.ascontiguousarray(array if dtype is None else store(array, dtype)))
        return tensor.to(self.kernels.host.device)

    def stored(self, weights: Weights, shape: tuple[int, int]) -> Operand:
        """A checkpoint's weights."""
        spec, data, scale, zero = weights.spec, weights.data, weights.scale, None
        assert spec is not None
        global_scale = self.tensor([[weights.global_scale]], "float32")
        if self.by_row:
            given = self._by_row(weights, spec)
            given["global_scale"] = global_scale if spec.family == "nvfp4" else None
            turned = given["scale"].T if spec.family == "int4" else given["scale"]
            return Operand(spec, shape, given["weight"], turned, given["zero_point"], global_scale, given)
        if scale is not None and spec.family == "int4":
            if shape[0] % 8:
                raise Declined("unsupported", f"AWQ's layout needs a multiple of 8 outputs, not {shape[0]}")
            fmt = awq(spec.group_size or -1, self.dtype)
            scale, zero = (_by_channel(each, shape[0]) for each in (scale, weights.zero))
            data, scale, zero, *_ = assemble(fmt, data, scale, zero)
        elif scale is not None:
            scale, zero = _stored_scales(spec, scale), weights.zero
        operand = Operand(spec, shape, self.placed(data), self.placed(scale), self.placed(zero), global_scale)
        return self._to_fnuz(operand) if self.fnuz and spec.format == "e4m3fn" else operand

    def _by_row(self, weights: Weights, spec: Spec) -> dict[str, Any]:
        data, rows, zero = weights.data, len(weights.data), None
        if spec.family in ("mx", "nvfp4", "nf4"):
            scale = self.placed(_stored_scales(spec, np.asarray(weights.scale)))
        else:
            if data.shape[1] * spec.element.bits % 8:
                raise Declined("unsupported", f"no op takes rows of {data.shape[1]} codes of {spec}")
            raised = 128 * (spec.family == "int8")
            data = pack_bits(data.view(np.uint8) ^ np.uint8(raised), spec.element.bits)
            scale = self.placed(_by_channel(weights.scale, rows), self.dtype)
            if not spec.symmetric:
                zero = self.placed((_by_channel(weights.zero, rows, scale.shape[1]) + raised).astype(np.int32))
        return {
            "weight": self.placed(data),
            "scale": scale,
            "zero_point": zero,
            "offset": self.placed(weights.offset, self.dtype),
            "format": spec.weight_format,
            "group_size": None if spec.family in ("mx", "nvfp4") else spec.group_size,
        }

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
        if w.by_row:
            return self.values("weight_dequant", **w.by_row)
        match w.spec.family:
            case "fp8":
                return self.values("fp8_dequant", q=w.data, scale=w.scale, **_grouping(w.spec))
            case "mx":
                return self.values("mx_dequant", packed=w.data, scale=w.scale, format=w.spec.format)
            case "nvfp4":
                return self.values("nvfp4_dequant", packed=w.data, scale=w.scale, global_scale=w.global_scale)
            case "gguf":
                return self.values("gguf_dequant", blocks=w.data, qtype=w.spec.format) * w.global_scale
            case "int4":
                return self.values("awq_dequant", **w.as_awq).T
        raise Declined("unsupported", f"no op dequantizes {w.spec}")

    def round_trip(self, x: Tensor, spec: Spec, scale: float | None, zero: int) -> Tensor:
        """`x` quantized and dequantized, in one kernel where there is one."""
        if spec.family == "mx":
            with contextlib.suppress(Declined):
                return self.values("mx_qdq", x=self.narrow(x), format=spec.format, scale_rule=spec.scale_rule)
        q = self.quantize(x, spec, scale, zero)
        return (
            (q.data.float() - (0 if q.zero is None else q.zero)) * q.scale
            if spec.family == "int8"
            else self.dequantize(q)
        )

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        """`A @ B.T`, as float32."""
        sides = (a.spec.granularity, b.spec.granularity)
        scales = {"a_scale": a.scale, "a_zero": a.zero, "b_scale": b.scale}
        if a.spec.family == b.spec.family == "mx":
            formats = {"a_format": a.spec.format, "b_format": b.spec.format}
            return self.values("mx_matmul", a=a.data, b=b.data, **scales, **formats)
        if a.spec.family == b.spec.family == "nvfp4":
            global_scales = {"a_global_scale": a.global_scale, "b_global_scale": b.global_scale}
            return self.values("nvfp4_matmul", a=a.data, b=b.data, **scales, **global_scales)
        whole = a.spec.group_size is None and b.spec.group_size is None
        blocks = sides == ("group", "block") and a.spec.group_size == b.spec.group_size == 128
        if (
            a.spec.format != b.spec.format
            or a.spec.family not in ("fp8", "int8")
            or b.zero is not None
            or b.by_row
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
        if w.by_row:
            return self.values("weight_matmul", x=x, **w.by_row)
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
                products = [self.values(name, x=part, blocks=w.data, qtype=spec.format) for part in parts]
                return torch.cat(products) * w.global_scale
            except Declined as declined:
                reasons.append(declined)
        raise reasons[len(x) == 1]

    def _cache_scales(self, scales: Sequence[Any]) -> tuple[dict[str, str], list[Tensor]]:
        tensors = [self.tensor(np.reshape(scale, -1) * (1 + self.fnuz), "float32") for scale in scales]
        granularity = "head" if len(tensors[0]) > 1 else "tensor"
        return {"format": "e4m3fnuz" if self.fnuz else "e4m3fn", "granularity": granularity}, tensors

    def through_cache(self, k: Tensor, v: Tensor, scales: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """`k[T,H,D]` and `v`, written to an FP8 cache in reverse order and read back."""
        if k.shape != v.shape:
            raise Declined("unsupported", "no op writes keys and values of two sizes to a cache")
        slots = torch.arange(len(k) - 1, -1, -1, device=k.device)
        stated, (k_scale, v_scale) = self._cache_scales(scales)
        given = {"k": self.narrow(k), "v": self.narrow(v), "k_scale": k_scale, "v_scale": v_scale}
        caches = self.call("kv_cache_quant", **given, **stated, slot_mapping=slots, slots=-(-len(k) // _PAGE) * _PAGE)
        return caches[0].float()[slots] * k_scale[:, None], caches[1].float()[slots] * v_scale[:, None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scales: Sequence[Any]) -> Tensor:
        """Attention all in FP8, for one sequence. The operands are in units of the `scales` of k, v and q."""
        stated, (k_scale, v_scale, q_scale) = self._cache_scales(scales)
        dtype, pages = f"float8_{stated['format']}", -(-len(k) // _PAGE)
        q, k, v = (each.clamp(-240, 240) for each in (q, k, v))
        k_cache, v_cache = (F.pad(each, (0, 0, 0, 0, 0, -len(k) % _PAGE)).unflatten(0, (pages, -1)) for each in (k, v))
        operands = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
        batch = {"block_table": [list(range(pages))], "cu_seqlens": [0, len(q)], "seq_lens": [len(k)]}
        given = {name: each.to(torch_dtype(dtype)) for name, each in operands.items()}
        given |= {name: self.tensor(each, "int32") for name, each in batch.items()}
        given |= {"k_scale": k_scale, "v_scale": v_scale, "q_scale": q_scale.amax(0, keepdim=True)}
        stated |= {"dtype": dtype, "out_dtype": self.dtype}
        return self.kernels("paged_attention", **given, **stated, softmax_scale=q.shape[2] ** -0.5)[0].float()
