"""ggml's CPU kernels, through ggml-python. Its graphs work on the caller's memory, with torch's number of threads."""

import ctypes
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics, implements
from conformance.backends.ggml_graph import GgmlGraphs, Graph, Operand
from conformance.backends.libraries import extra, implements_each, require

# Activations become Q8_0 or Q8_1, with float16 scales, for these types, and Q8_K, with float32 scales, for the rest.
_SHORT = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4"]
_LONG = [
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"),
]
_Q8_0 = Numerics(activation_block=32, intermediates="float16")


def _products(prepare: str) -> list[dict[str, Any]]:
    both = {"layouts": ["unaligned"], "prepare": prepare}
    return [
        {"qtype": _LONG, "numerics": Numerics(activation_block=256), **both},
        {"qtype": _SHORT, "numerics": _Q8_0, **both},
    ]


class _CpuGraph(Graph):
    def __init__(self, ggml: Any, operation: Callable[..., Any], *operands: Operand) -> None:
        def placed(context: Any, *leaves: Any) -> Any:
            for operand, leaf in zip(operands, leaves, strict=True):  # first, since a view copies the address
                leaf.contents.data = operand.tensor.data_ptr()
            return operation(context, *leaves)

        super().__init__(ggml, placed, *operands)
        self._plan = ggml.ggml_graph_plan(self.graph, torch.get_num_threads(), None)
        self._work = torch.empty(self._plan.work_size, dtype=torch.uint8)
        self._plan.work_data = ctypes.cast(self._work.data_ptr(), ctypes.POINTER(ctypes.c_uint8))

    def run(self, out: Tensor) -> int:
        self.result.contents.data = out.data_ptr()
        return self.ggml.ggml_graph_compute(self.graph, ctypes.byref(self._plan))


class Ggml(GgmlGraphs):
    name = "ggml"

    def setup(self) -> None:
        self.ggml = require("ggml", extra("ggml"))
        self.ggml.ggml_cpu_init()

    def describe(self) -> Mapping[str, str]:
        features = [name for name in ("avx2", "avx512", "neon") if getattr(self.ggml, f"ggml_cpu_has_{name}")()]
        return {
            "library": f"ggml {self.ggml.ggml_version().decode()} (ggml-python {metadata.version('ggml-python')})",
            "instructions": " ".join(features),
        }

    def graph(self, operation: Callable[..., Any], *operands: Operand) -> Graph:
        return _CpuGraph(self.ggml, operation, *operands)

    @implements("gguf_dequant", layouts=["unaligned"], prepare="rows_graph")
    def get_rows(self, graph: Graph, out_dtype: torch.dtype) -> Tensor:
        return graph.compute().to(out_dtype)

    @implements_each("gguf_matvec", _products("product_graph"))
    @implements_each("gguf_matmul", _products("product_graph"))
    def mul_mat(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.compute().to(x.dtype)

    @implements_each("gguf_expert_matmul", _products("experts_graph"))
    def mul_mat_id(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.compute().to(x.dtype)

    @implements("gguf_attention", layouts=["unaligned"], numerics=_Q8_0, prepare="attention_graph")
    def flash_attn_ext(self, graph: Graph, q: Tensor) -> Tensor:
        return graph.compute().to(q.dtype)
