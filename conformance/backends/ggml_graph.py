"""A ggml graph of one operation on torch tensors, and the graphs of the GGUF ops. Where one runs is a subclass's."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gguf
import torch
from torch import Tensor

from conformance.api import Backend

PREC_F32 = 10
_NODES = 16
_PLAIN = {"F32": torch.float32, "F16": torch.float16, "I32": torch.int32}


class Operand:
    """A contiguous tensor as one of ggml's types: rows of blocks, or numbers, which are cast if they must be."""

    def __init__(self, given: Tensor, kind: str = "F32") -> None:
        self.kind, self.is_blocks, self._given = gguf.GGMLQuantizationType[kind], kind not in _PLAIN, given
        dtype = _PLAIN.get(kind, torch.uint8)
        self.tensor = given if given.dtype == dtype else torch.empty(given.shape, dtype=dtype)

    @property
    def extents(self) -> tuple[int, ...]:
        """ggml's `ne`: four counts of elements, the innermost first."""
        *outer, length = self.tensor.shape
        elements, size = gguf.GGML_QUANT_SIZES[self.kind]
        return (length * self.tensor.element_size() // size * elements, *reversed(outer), 1, 1, 1)[:4]

    def cast(self) -> None:
        if self.tensor is not self._given:
            self.tensor.copy_(self._given)


class Graph(ABC):
    """`operation(context, *operands)`, whose float32 result has as many axes as the operand with the most."""

    def __init__(self, ggml: Any, operation: Callable[..., Any], *operands: Operand) -> None:
        size = _NODES * ggml.ggml_tensor_overhead() + ggml.ggml_graph_overhead_custom(_NODES, False)
        self.ggml = ggml
        self.context = ggml.ggml_init(ggml.ggml_init_params(mem_size=size, mem_buffer=None, no_alloc=True))
        weakref.finalize(self, ggml.ggml_free, self.context)
        self.leaves = {each: ggml.ggml_new_tensor_4d(self.context, each.kind, *each.extents) for each in operands}
        self.result = operation(self.context, *self.leaves.values())
        self.shape = self.result.contents.ne[: max(each.tensor.ndim for each in operands)][::-1]
        self.graph = ggml.ggml_new_graph_custom(self.context, _NODES, False)
        ggml.ggml_build_forward_expand(self.graph, self.result)

    def compute(self) -> Tensor:
        for operand in self.leaves:
            operand.cast()
        out = torch.empty(self.shape, dtype=torch.float32)
        if out.numel() and (status := self.run(out)):
            raise RuntimeError(f"ggml's graph ended with the status {status}")
        return out

    @abstractmethod
    def run(self, out: Tensor) -> int:
        """Compute the result into `out`, and give ggml's status."""


class GgmlGraphs(Backend, ABC):
    """The `prepare` steps that ggml's backends share. `ggml` is their library, under the names of its C header."""

    ggml: Any

    @abstractmethod
    def graph(self, operation: Callable[..., Any], *operands: Operand) -> Graph:
        """A graph that is ready to run."""

    def rows_graph(self, blocks: Tensor, qtype: str) -> dict[str, Graph]:
        rows = Operand(torch.arange(len(blocks), dtype=torch.int32), "I32")
        return {"graph": self.graph(self.ggml.ggml_get_rows, Operand(blocks, qtype), rows)}

    def product_graph(self, x: Tensor, blocks: Tensor, qtype: str) -> dict[str, Graph]:
        return {"graph": self.graph(self.ggml.ggml_mul_mat, Operand(blocks, qtype), Operand(x))}

    def experts_graph(
        self, x: Tensor, blocks: Tensor, topk_ids: Tensor, qtype: str, per_choice: bool | None = None
    ) -> dict[str, Graph]:
        operands = Operand(blocks, qtype), Operand(x if per_choice else x[:, None]), Operand(topk_ids, "I32")
        return {"graph": self.graph(self.ggml.ggml_mul_mat_id, *operands)}

    def attention_graph(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor,
        sinks: Tensor | None,
        softmax_scale: float,
        k_qtype: str,
        v_qtype: str,
        soft_cap: float | None,
    ) -> dict[str, Graph]:
        """As llama.cpp builds it: on views with the tokens inside the heads, and in float32."""

        def attention(context: Any, *leaves: Any) -> Any:
            views = (self.ggml.ggml_permute(context, leaf, 0, 2, 1, 3) for leaf in leaves[:3])
            result = self.ggml.ggml_flash_attn_ext(context, *views, leaves[3], softmax_scale, 0.0, soft_cap or 0.0)
            self.ggml.ggml_flash_attn_ext_add_sinks(result, None if sinks is None else leaves[4])
            self.ggml.ggml_flash_attn_ext_set_prec(result, PREC_F32)
            return result

        operands = Operand(q), Operand(k, k_qtype), Operand(v, v_qtype), Operand(mask, "F16")
        return {"graph": self.graph(attention, *operands, *([] if sinks is None else [Operand(sinks)]))}
