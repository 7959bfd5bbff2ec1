"""ONNX Runtime's CPU provider, with one node to a graph."""

from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import extra, implements_each, require
from conformance.backends.torch.layout import joined

_CONTRIB = {"MatMulNBits", "MatMulBnb4", "MatMulIntegerToFloat", "QMoE"}
# ONNX has no strides.
_DENSE: dict[str, Any] = {"layouts": ["unaligned"]}
# The last also serves rows that are one group.
_BLOCKS = [256, 128, 64, 32, 16]
_INTEGERS = ["uint2", "uint2b2", "uint4", "uint4b8", "uint8", "uint8b128"]
_NBITS: dict[str, Any] = {"format": _INTEGERS, "dtype": ["float32", "float16"], **_DENSE}
_STATIC: dict[str, Any] = {"static": [True], "dtype": ["float32"], **_DENSE}
_MOE: dict[str, Any] = {
    "activation": ["silu", "swiglu_oai"],
    "dtype": ["float32", "float16"],
    "prepare": "load_experts",
    **_DENSE,
}


class _Codes(NamedTuple):
    """A tensor of a type that is narrower than a byte."""

    data: Tensor
    type: str
    shape: Sequence[int]


_Value = Tensor | _Codes | None
_Node = Callable[..., list[Tensor]]


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Rows of codes as bytes, the last of which is filled up with zeros."""
    return joined(F.pad(codes, (0, -codes.shape[-1] % (8 // bits))), bits, 8 // bits).byte()


def _axes(granularity: str, group_size: int | None, *tensors: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
    """Scales and zero points in the shape that QuantizeLinear and its inverse take, with their attributes."""
    if granularity == "group":
        return list(tensors), {"axis": 1, "block_size": group_size}
    return [each.reshape(() if granularity == "tensor" else -1) for each in tensors], {"axis": 0}


class OnnxRuntime(Backend):
    name = "onnxruntime"
    api = 2

    def setup(self) -> None:
        self.ort = require("onnxruntime", extra("onnxruntime"))
        self.onnx = require("onnx", extra("onnxruntime"))

    def describe(self) -> Mapping[str, str]:
        return {"library": f"onnxruntime {metadata.version('onnxruntime')}"}

    def _type(self, value: Tensor | _Codes) -> int:
        name = value.type if isinstance(value, _Codes) else str(value.dtype).removeprefix("torch.")
        return getattr(self.onnx.TensorProto, name.replace("float32", "float").replace("_", "").upper())

    def _node(self, op: str, inputs: Sequence[_Value], /, **attributes: Any) -> _Node:
        """A session, as a function of the first input and of buffers for the outputs.

        The other inputs are constants, which the kernel repacks as it does a model's weights.
        """
        helper = self.onnx.helper
        given = {f"x{index}": value for index, value in enumerate(inputs) if value is not None}
        names = [f"x{index}" if f"x{index}" in given else "" for index in range(len(inputs))]
        results = ["y", "scale", "zero_point"] if op == "DynamicQuantizeLinear" else ["y"]
        node = helper.make_node(op, names, results, domain="com.microsoft" if op in _CONTRIB else "", **attributes)
        graph = helper.make_graph([node], op, [], [helper.make_empty_tensor_value_info(name) for name in results])
        for name, value in given.items():
            if name == "x0":
                graph.input.append(helper.make_tensor_value_info(name, self._type(value), value.shape))
            else:
                raw = value.data.contiguous().flatten().view(torch.uint8).numpy().tobytes()
                graph.initializer.add(name=name, data_type=self._type(value), dims=value.shape, raw_data=raw)
        opsets = [helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, ir_version=13, opset_imports=opsets)
        options = self.ort.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = self.ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

        def run(*values: Any) -> list[Tensor]:
            binding = session.io_binding()
            for name, value in zip(["x0", *results], values, strict=True):
                bind = binding.bind_output if name in results else binding.bind_input
                # An empty tensor has a null address, which it refuses.
                bind(name, "cpu", 0, self._type(value), list(value.shape), value.data.data_ptr() or 1)
            session.run_with_iobinding(binding)
            return list(values[1:])

        return run

    def _linear(self, op: str, x: Any, parameters: Sequence[_Value], dtype: torch.dtype, **attributes: Any) -> Tensor:
        return self._node(f"{op}Linear", [x, *parameters], **attributes)(x, self.empty(x.shape, dtype))[0]

    @implements("fp8_quant", granularity=["tensor", "token", "group"], **_STATIC)
    def fp8_quant(
        self, x: Tensor, format: str, granularity: str, scale: Tensor, group_size: int | None
    ) -> tuple[Tensor, Tensor]:
        dtype = getattr(torch, f"float8_{format}")
        parameters, axes = _axes(granularity, group_size, scale, torch.zeros_like(scale, dtype=dtype))
        return self._linear("Quantize", x, parameters, dtype, **axes), scale

    @implements("fp8_dequant", granularity=["tensor", "token", "group"], out_dtype=["float32"], **_DENSE)
    def fp8_dequant(self, q: Tensor, scale: Tensor, granularity: str, group_size: int | None) -> Tensor:
        parameters, axes = _axes(granularity, group_size, scale)
        return self._linear("Dequantize", q, parameters, torch.float32, **axes)

    @implements("int8_quant", **_STATIC)
    def int8_quant(self, x: Tensor, granularity: str, scale: Tensor, zero_point: Tensor | None) -> tuple[Tensor, ...]:
        zero = torch.zeros_like(scale) if zero_point is None else zero_point
        parameters, axes = _axes(granularity, None, scale, zero.to(torch.int8))
        q = self._linear("Quantize", x, parameters, torch.int8, **axes)
        return (q, scale) if zero_point is None else (q, scale, zero_point)

    @implements("int8_quant", scheme=["asymmetric"], granularity=["tensor"], dtype=["float32"], **_DENSE)
    def dynamic_quantize(self, x: Tensor) -> tuple[Tensor, ...]:
        """Its codes are unsigned."""
        outputs = self.empty(x.shape, torch.uint8), self.empty((), torch.float32), self.empty((), torch.uint8)
        q, scale, zero = self._node("DynamicQuantizeLinear", [x])(x, *outputs)
        return (q ^ 128).view(torch.int8), scale.reshape(1, 1), zero.reshape(1, 1).int() - 128

    @implements("weight_dequant", format=_INTEGERS, out_dtype=["float32", "float16"], **_DENSE)
    def dequantize(
        self, weight: Tensor, scale: Tensor, format: str, zero_point: Tensor | None, group_size: int | None
    ) -> Tensor:
        kind, _, middle = format.partition("b")
        bits = int(kind[-1])
        q = _Codes(weight, kind, (len(weight), weight.shape[1] * 8 // bits))
        if middle:
            zero_point = torch.full(scale.shape, int(middle))
        (scale,), axes = _axes("group" if group_size else "token", group_size, scale)
        zero = None if zero_point is None else _Codes(_packed(zero_point.flatten(), bits), kind, scale.shape)
        return self._linear("Dequantize", q, [scale, zero], scale.dtype, **axes)

    @implements("int4_dequant", out_dtype=["float32"], **_DENSE)
    def int4_dequant(
        self, packed: Tensor, scale: Tensor, format: str, group_size: int, zero_point: Tensor | None
    ) -> Tensor:
        return self.dequantize(packed, scale, format, zero_point, group_size)

    @implements("scaled_mm", format=["int8"], granularity=["tensor"], out_dtype=["float32"], **_DENSE)
    def integer_matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, a_zero: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        zero = None if a_zero is None else a_zero.flatten().to(torch.int8)
        node = self._node("MatMulIntegerToFloat", [a, b.T, a_scale.flatten(), b_scale.flatten(), zero, None, bias])
        return node(a, self.empty((len(a), len(b)), torch.float32))[0]

    def _nbits(
        self,
        level: int,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        format: str,
        zero_point: Tensor | None,
        bias: Tensor | None,
        group_size: int,
    ) -> dict[str, _Node]:
        bits = int(format[4])
        block = group_size * bits // 8
        blocks = F.pad(weight, (0, -weight.shape[1] % block)).unflatten(1, (-1, block))
        inputs = [x, blocks, scale, None if zero_point is None else _packed(zero_point, bits), None, bias]
        sizes = {"K": x.shape[1], "N": len(weight), "bits": bits, "block_size": group_size}
        return {"node": self._node("MatMulNBits", inputs, accuracy_level=level, **sizes)}

    def _product(self, node: _Node, x: Tensor, weight: Tensor) -> Tensor:
        return node(x, self.empty((len(x), len(weight)), x.dtype))[0]

    def load_nbits(
        self, x: Tensor, weight: Tensor, scale: Tensor, format: str, zero_point: Any, bias: Any, group_size: int
    ) -> dict[str, _Node]:
        return self._nbits(0, x, weight, scale, format, zero_point, bias, group_size)

    def load_nbits_int8(
        self, x: Tensor, weight: Tensor, scale: Tensor, format: str, zero_point: Any, bias: Any, group_size: int
    ) -> dict[str, _Node]:
        return self._nbits(4, x, weight, scale, format, zero_point, bias, group_size)

    def load_bnb4(self, x: Tensor, weight: Tensor, scale: Tensor, group_size: int) -> dict[str, _Node]:
        sizes = {"K": x.shape[1], "N": len(weight), "block_size": group_size}
        return {"node": self._node("MatMulBnb4", [x, weight.flatten(), scale.flatten()], quant_type=1, **sizes)}

    @implements("weight_matmul", group_size=_BLOCKS, prepare="load_nbits", **_NBITS)
    def matmul_nbits(self, node: _Node, x: Tensor, weight: Tensor) -> Tensor:
        return self._product(node, x, weight)

    @implements_each(
        "weight_matmul",
        [
            {**_NBITS, "group_size": [size], "numerics": Numerics(activation_block=size), "prepare": "load_nbits_int8"}
            for size in _BLOCKS
        ],
    )
    def matmul_nbits_int8(self, node: _Node, x: Tensor, weight: Tensor) -> Tensor:
        """Accuracy level 4, which quantizes the activations in the weights' blocks."""
        return self._product(node, x, weight)

    @implements(
        "weight_matmul",
        format=["nf4"],
        group_size=_BLOCKS,
        dtype=["float32"],
        where="k % 16 == 0 and k % group_size == 0",
        prepare="load_bnb4",
        **_DENSE,
    )
    def matmul_bnb4(self, node: _Node, x: Tensor, weight: Tensor) -> Tensor:
        return self._product(node, x, weight)

    def load_experts(
        self,
        x: Tensor,
        w13: Tensor,
        w13_scale: Tensor,
        w2: Tensor,
        w2_scale: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: str,
        w13_zero_point: Tensor | None,
        w2_zero_point: Tensor | None,
        w13_bias: Tensor | None,
        w2_bias: Tensor | None,
        group_size: int,
        limit: float | None,
    ) -> dict[str, Any]:
        """QMoE chooses by one matrix of scores and weighs by another. In its weights, gate and up take turns."""
        first = [w13, w13_scale, w13_bias, None if w13_zero_point is None else _packed(w13_zero_point, 4)]
        second = [w2, w2_scale, w2_bias, None if w2_zero_point is None else _packed(w2_zero_point, 4)]
        if activation == "silu":
            turns = torch.arange(w13.shape[1]).view(2, -1).T.flatten()
            first = [None if each is None else each[:, turns] for each in first]
        chosen = topk_ids[:, :, None] == torch.arange(len(w13))
        scores, weights = chosen.any(1).to(x.dtype), (chosen * topk_weights[:, :, None]).sum(1).to(x.dtype)
        inputs = [x, scores, *first[:3], *second[:3], None, None, None, first[3], second[3], None, weights]
        alpha, beta = (1.0, 0.0) if activation == "silu" else (1.702, 1.0)
        swiglu = {"activation_alpha": alpha, "activation_beta": beta, "swiglu_limit": limit and float(limit)}
        options = {"k": topk_ids.shape[1], "block_size": group_size, "activation_type": "swiglu", "swiglu_fusion": 1}
        return {"node": self._node("QMoE", inputs, **options, **swiglu)}

    @implements(
        "moe", format=["uint4b8", "uint4"], group_size=_BLOCKS, numerics=Numerics(intermediates="input"), **_MOE
    )
    def qmoe(self, node: _Node, x: Tensor) -> Tensor:
        return node(x, self.empty(x.shape, x.dtype))[0]
