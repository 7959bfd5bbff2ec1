"""ggml's CPU kernels, through ggml-python. Its graphs work on the caller's memory, with torch's number of threads."""

import ctypes
import weakref
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import extra, require

# Activations become Q8_0 or Q8_1, with float16 scales, for these types, and Q8_K, with float32 scales, for the rest.
_SHORT = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4"]
_LONG = [
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"),
]
_PRODUCT: dict[str, Any] = {"layouts": ["unaligned"], "prepare": "product_graph"}
_Q8_0 = {"qtype": _SHORT, "numerics": Numerics(activation_block=32, intermediates="float16"), **_PRODUCT}
_Q8_K = {"qtype": _LONG, "numerics": Numerics(activation_block=256), **_PRODUCT}
_NODES = 4


class _Graph:
    """One operation on a matrix of blocks and one other tensor."""

    def __init__(self, ggml: Any, operation: Any, blocks: Tensor, qtype: str, other: Tensor) -> None:
        size = _NODES * ggml.ggml_tensor_overhead() + ggml.ggml_graph_overhead_custom(_NODES, False)
        context = ggml.ggml_init(ggml.ggml_init_params(mem_size=size, mem_buffer=None, no_alloc=True))
        weakref.finalize(self, ggml.ggml_free, context)
        kind = getattr(ggml, f"GGML_TYPE_{qtype}")
        k = blocks.shape[1] // ggml.ggml_type_size(kind) * ggml.ggml_blck_size(kind)
        weights = ggml.ggml_new_tensor_2d(context, kind, k, len(blocks))
        other_kind = ggml.GGML_TYPE_F32 if other.is_floating_point() else ggml.GGML_TYPE_I32
        operand = ggml.ggml_new_tensor_2d(context, other_kind, other.shape[1], len(other))
        weights.contents.data, operand.contents.data = blocks.data_ptr(), other.data_ptr()
        self._ggml, self._held, self.other = ggml, blocks, other
        self._result = operation(context, weights, operand)
        self._graph = ggml.ggml_new_graph_custom(context, _NODES, False)
        ggml.ggml_build_forward_expand(self._graph, self._result)
        self._plan = ggml.ggml_graph_plan(self._graph, torch.get_num_threads(), None)
        self._work = torch.empty(self._plan.work_size, dtype=torch.uint8)
        self._plan.work_data = ctypes.cast(self._work.data_ptr(), ctypes.POINTER(ctypes.c_uint8))

    def compute(self) -> Tensor:
        result = self._result.contents
        out = torch.empty((result.ne[1], result.ne[0]), dtype=torch.float32)
        result.data = out.data_ptr()
        if out.numel() and (status := self._ggml.ggml_graph_compute(self._graph, ctypes.byref(self._plan))):
            raise RuntimeError(f"ggml_graph_compute returned {status}")
        return out


class Ggml(Backend):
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

    def rows_graph(self, blocks: Tensor, qtype: str) -> dict[str, _Graph]:
        rows = torch.arange(len(blocks), dtype=torch.int32)[None]
        return {"graph": _Graph(self.ggml, self.ggml.ggml_get_rows, blocks, qtype, rows)}

    def product_graph(self, x: Tensor, blocks: Tensor, qtype: str) -> dict[str, _Graph]:
        wide = x if x.dtype == torch.float32 else torch.empty(x.shape, dtype=torch.float32)
        return {"graph": _Graph(self.ggml, self.ggml.ggml_mul_mat, blocks, qtype, wide)}

    @implements("gguf_dequant", layouts=["unaligned"], prepare="rows_graph")
    def get_rows(self, graph: _Graph, out_dtype: torch.dtype) -> Tensor:
        return graph.compute().to(out_dtype)

    @implements("gguf_matvec", **_Q8_0)
    @implements("gguf_matvec", **_Q8_K)
    @implements("gguf_matmul", **_Q8_0)
    @implements("gguf_matmul", **_Q8_K)
    def mul_mat(self, graph: _Graph, x: Tensor) -> Tensor:
        if graph.other is not x:
            graph.other.copy_(x)
        return graph.compute().to(x.dtype)
