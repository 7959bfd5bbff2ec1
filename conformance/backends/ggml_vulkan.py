"""llama.cpp's Vulkan shaders, on the first Vulkan device: a GPU, or else Mesa's lavapipe."""

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics, Unavailable, implements
from conformance.backends import ggml_library
from conformance.backends.ggml_graph import PREC_F32, GgmlGraphs, Graph, Operand
from conformance.backends.libraries import implements_each

_DEVICES_VARIABLE = "GGML_VK_VISIBLE_DEVICES"
# There are no shaders for TQ1_0 and TQ2_0.
_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "NVFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
]
# Vulkan lets a driver flush float32's subnormals, which only MXFP4's scales reach.
_BY_FLUSHING: list[dict[str, Any]] = [
    {"qtype": [name for name in _TYPES if name != "MXFP4"]},
    {"qtype": ["MXFP4"], "numerics": Numerics(flush_subnormals=True)},
]
# Up to 8 tokens go through the matrix-vector shaders, in float32. More go through tiles of float16.
_FEW = [each | {"where": "m <= 8"} for each in _BY_FLUSHING]
_MANY: dict[str, Any] = {"qtype": _TYPES, "where": "m > 8"}
_HALF_TILES = Numerics(intermediates="float16")
# The running sum is float16 too, unless GGML_PREC_F32 is asked for, which `ggml_mul_mat_id` does not take.
_HALF_SUMS = Numerics(intermediates="float16", accumulator_bits=11, accumulator_rounds=True)
# So is attention's running output, to which the scalar shader adds each key alone.
_HALF_ATTENTION = replace(_HALF_SUMS, probabilities="float16")


class _DeviceGraph(Graph):
    """It runs on one backend, with no scheduler that could move a node to another. Blocks are copied there once."""

    def __init__(self, ggml: Any, backend: int, operation: Callable[..., Any], *operands: Operand) -> None:
        super().__init__(ggml, operation, *operands)
        self._backend = backend
        if not ggml.ggml_backend_supports_op(backend, self.result):
            # A tensor that no op computes is refused for its size alone.
            plain = (*self.leaves.values(), ggml.ggml_dup_tensor(self.context, self.result))
            if not all(ggml.ggml_backend_supports_op(backend, each) for each in plain):
                raise MemoryError("a tensor is larger than the Vulkan device's largest buffer")
            raise RuntimeError(f"the Vulkan device does not support this {ggml.ggml_op_desc(self.result).decode()}")
        if not (buffer := ggml.ggml_backend_alloc_ctx_tensors(self.context, backend)):
            raise MemoryError("the Vulkan device has no room for the tensors")
        weakref.finalize(self, ggml.ggml_backend_buffer_free, buffer)
        # A clear cannot make NaN: off host memory, ggml fills each word with the byte's value.
        ggml.ggml_backend_buffer_clear(buffer, 0)
        unwritten = torch.full(self.shape, torch.nan)
        ggml.ggml_backend_tensor_set(self.result, unwritten.data_ptr(), 0, unwritten.nbytes)
        self._upload(blocks=True)

    def _upload(self, *, blocks: bool) -> None:
        for operand, leaf in self.leaves.items():
            if operand.is_blocks == blocks:
                self.ggml.ggml_backend_tensor_set(leaf, operand.tensor.data_ptr(), 0, operand.tensor.nbytes)

    def run(self, out: Tensor) -> int:
        self._upload(blocks=False)
        status = self.ggml.ggml_backend_graph_compute(self._backend, self.graph)
        self.ggml.ggml_backend_tensor_get(self.result, out.data_ptr(), 0, out.nbytes)
        return status


class GgmlVulkan(GgmlGraphs):
    name = "ggml-vulkan"
    staged = True
    # Whether activations become int8 would otherwise hang on the device's vendor, the type and the shape.
    env: Mapping[str, str] = {"GGML_VK_DISABLE_INTEGER_DOT_PRODUCT": "1"}

    def setup(self) -> None:
        self.ggml = ggml = ggml_library.load()
        # ggml passes over lavapipe unless it is named. Vulkan's loader lists it after any GPU.
        named = os.environ.setdefault(_DEVICES_VARIABLE, "0")
        registry = ggml.ggml_backend_vk_reg()
        if not (registry and ggml.ggml_backend_reg_dev_count(registry)):
            raise Unavailable(
                f"ggml finds no Vulkan device under {_DEVICES_VARIABLE}={named}; "
                "install a GPU's Vulkan driver, or Mesa's lavapipe"
            )
        self._device = ggml.ggml_backend_reg_dev_get(registry, 0)
        self._backend = ggml.ggml_backend_dev_init(self._device, None)

    def describe(self) -> Mapping[str, str]:
        return {
            "device": self.ggml.ggml_backend_dev_description(self._device).decode(),
            "library": f"ggml {self.ggml.ggml_version().decode()} ({self.ggml.ggml_commit().decode()})",
        }

    def graph(self, operation: Callable[..., Any], *operands: Operand) -> Graph:
        return _DeviceGraph(self.ggml, self._backend, operation, *operands)

    def precise_graph(self, x: Tensor, blocks: Tensor, qtype: str) -> dict[str, Graph]:
        prepared = self.product_graph(x, blocks, qtype)
        self.ggml.ggml_mul_mat_set_prec(prepared["graph"].result, PREC_F32)
        return prepared

    @implements_each("gguf_dequant", [each | {"prepare": "rows_graph"} for each in _BY_FLUSHING])
    def get_rows(self, graph: Graph, out_dtype: torch.dtype) -> Tensor:
        return graph.compute().to(out_dtype)

    @implements_each("gguf_matvec", [each | {"prepare": "product_graph"} for each in _BY_FLUSHING])
    @implements_each("gguf_matmul", [each | {"prepare": "product_graph"} for each in _FEW])
    @implements_each("gguf_expert_matmul", [each | {"prepare": "experts_graph"} for each in _FEW])
    def mul_mat_vec(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.compute().to(x.dtype)

    @implements("gguf_matmul", **_MANY, numerics=_HALF_TILES, prepare="precise_graph")
    def mul_mm_f32acc(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.compute().to(x.dtype)

    @implements("gguf_matmul", **_MANY, numerics=_HALF_SUMS, prepare="product_graph")
    @implements("gguf_expert_matmul", **_MANY, numerics=_HALF_SUMS, prepare="experts_graph")
    def mul_mm_f16acc(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.compute().to(x.dtype)

    @implements("gguf_attention", numerics=_HALF_ATTENTION, prepare="attention_graph")
    def flash_attn_ext(self, graph: Graph, q: Tensor) -> Tensor:
        return graph.compute().to(q.dtype)
