"""AITER's FP8 MLA prefill for gfx950, directly and through vLLM. Written from their source; never run on hardware.

The kernel splits the work into tiles, writes partial results to scratch, and a second kernel merges them by their
log-sum-exp.
"""

import inspect
from collections.abc import Mapping
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from conformance.api import Numerics, implements
from conformance.backends.aiter_paged import PagedKernels
from conformance.backends.libraries import require

_QUERY_TILE, _KEY_TILE = 256, 128
_VLLM_MODULE = "vllm.v1.attention.backends.mla.rocm_aiter_mla"
_KERNELS = 'gfx950 and has("aiter:mla_prefill_ps_asm_fwd") and has("aiter:mla_reduce_v1")'
_COMMON: dict[str, Any] = {"out_dtype": ["bfloat16"], "where": "s > 0 and heads % 16 == 0", "layouts": ["contiguous"]}
_THROUGH_VLLM = {"requires": f'{_KERNELS} and has("{_VLLM_MODULE}:AiterMLAImpl")', "prepare": "vllm_layer", **_COMMON}


class Aiter(PagedKernels):
    name = "aiter"
    device = "cuda"

    def setup(self) -> None:
        self.aiter = require("aiter", "install AITER for ROCm")

    def describe(self) -> Mapping[str, str]:
        names = (name for module in ("aiter", "vllm") for name in metadata.packages_distributions().get(module, ()))
        return {"library": ", ".join(f"{name} {metadata.version(name)}" for name in names) or "aiter"}

    def schedule(self, q: Tensor, cu_seqlens: Tensor, cu_seqlens_k: Tensor | None) -> dict[str, Any]:
        """AITER's plan of the tiles, which it makes on the host."""
        cu_seqlens_k = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        query_ends, key_ends, heads = cu_seqlens.cpu(), cu_seqlens_k.cpu(), q.shape[1]
        longest = int(query_ends.diff().max())
        layouts = self.aiter.get_ps_metadata_info_v1(
            batch_size=len(query_ends) - 1, num_head_k=heads, max_qlen=longest, qlen_granularity=_QUERY_TILE
        )
        tables = [torch.empty(shape, dtype=dtype, device=q.device) for shape, dtype in layouts]
        self.aiter.get_ps_metadata_v1(
            *(query_ends, key_ends, key_ends.diff(), 1, heads, *tables),
            qhead_granularity=1,
            qlen_granularity=_QUERY_TILE,
            kvlen_granularity=_KEY_TILE,
            block_size=1,
            is_causal=True,
        )
        pages = torch.arange(int(key_ends[-1]), dtype=torch.int32, device=q.device)
        return {"work": (cu_seqlens, cu_seqlens_k, pages, *tables[1:3], longest), "merges": tables[3:]}

    @implements(
        "mla_prefill",
        dtype=["float8_e4m3fn"],
        numerics=Numerics(probabilities="e4m3fn"),
        requires=_KERNELS,
        prepare="schedule",
        **_COMMON,
    )
    def direct(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        softmax_scale: float,
        q_scale: float | None,
        k_scale: float | None,
        v_scale: float | None,
        work: tuple[Any, ...],
        merges: list[Tensor],
    ) -> Tensor:
        (queries, heads, _), width = q.shape, v.shape[2]
        rows = len(merges[-1]) * _QUERY_TILE
        out, lse = self.empty((queries, heads, width), torch.bfloat16), self.empty((queries, heads), torch.float32)
        parts = self.empty((rows, heads, width), torch.float32), self.empty((rows, heads), torch.float32)
        scales = (torch.tensor(1.0 if s is None else s, device=q.device) for s in (q_scale, k_scale, v_scale))
        self.aiter.mla_prefill_ps_asm_fwd(q, k, v, *work, softmax_scale, True, *parts, out, *scales)
        try:
            self.aiter.mla_reduce_v1(*parts, *merges, _QUERY_TILE, out, lse)
        except (TypeError, RuntimeError):  # later releases also take a number of key splits, 0 for this kernel
            self.aiter.mla_reduce_v1(*parts, *merges, _QUERY_TILE, 0, out, lse)
        return out

    def vllm_layer(self, q: Tensor, v: Tensor, cu_seqlens: Tensor, softmax_scale: float) -> dict[str, Any]:
        """vLLM's builder and layer, given only what prefill reads: their constructors need a whole engine."""
        mla, workspace = (require(name, "install vLLM for ROCm") for name in (_VLLM_MODULE, "vllm.v1.worker.workspace"))
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(q.device)
        builder, layer = object.__new__(mla.AiterMLAMetadataBuilder), object.__new__(mla.AiterMLAImpl)
        builder.num_heads = layer.num_heads = q.shape[1]
        builder.mla_dims = SimpleNamespace(v_head_dim=v.shape[2])
        layer.v_head_dim, layer.scale, layer._fp8_prefill_one_scale = v.shape[2], softmax_scale, None
        layer._mla_prefill_ps_asm_fwd = self.aiter.mla_prefill_ps_asm_fwd
        layer._mla_reduce_v1 = self.aiter.mla_reduce_v1
        ends = cu_seqlens.cpu()
        longest = int(ends.diff().max())
        batch = SimpleNamespace(
            prefill=SimpleNamespace(query_start_loc=cu_seqlens, max_query_len=longest), num_decodes=0
        )
        # vLLM 0.36 also reserves its scratch here.
        takes = inspect.signature(builder._init_fp8_prefill_ps_buffers).parameters
        scratch = (len(q), torch.bfloat16) if "max_num_batched_tokens" in takes else ()
        builder._init_fp8_prefill_ps_buffers(len(ends) - 1, longest, *scratch, q.device)
        builder._build_fp8_prefill_ps_metadata(batch, SimpleNamespace(query_start_loc_cpu=ends))
        return {"layer": layer, "batch": batch}

    @implements("mla_prefill", dtype=["float8_e4m3fn"], numerics=Numerics(probabilities="e4m3fn"), **_THROUGH_VLLM)
    @implements(
        "mla_prefill", dtype=["bfloat16"], numerics=Numerics(probabilities="e4m3fn", operands="e4m3fn"), **_THROUGH_VLLM
    )
    def through_vllm(self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: SimpleNamespace) -> Tensor:
        out = self.empty((len(q), q.shape[1] * v.shape[2]), torch.bfloat16)
        layer._mla_fp8_prefill_attn(q, k, v, batch, out)
        return out.view(len(q), q.shape[1], v.shape[2])
