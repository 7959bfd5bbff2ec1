"""The writers of paged caches, in CUDA and in Triton."""

from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.vllm import kernels, sources

_PAGE = 16
_NAMES = {"e4m3fn": "fp8_e4m3", "e5m2": "fp8_e5m2", "deepseek": "fp8_ds_mla"}
_TOKENS: dict[str, Any] = {"where": "m > 0", "layouts": ["contiguous"]}
_LATENT: dict[str, Any] = {"requires": kernels.needs("concat_and_cache_mla", hardware="sm>=80"), **_TOKENS}
_FLASH: dict[str, Any] = {
    "format": ["e4m3fn", "e5m2"],
    "layouts": ["contiguous"],
    "requires": kernels.needs("reshape_and_cache_flash", hardware="sm>=80"),
}
_TRITON: dict[str, Any] = {
    "page_size": [16, 32, 48, 64, 128, 256],
    "requires": f"sm>=89 and {sources.needs('cache_writers')}",
    **_TOKENS,
}


def _any_scale(cache: Tensor, scale: Tensor | None) -> dict[str, Tensor]:
    """The kernel wants a scale even for DeepSeek's rows, which ignore it."""
    return {"scale": cache.new_ones(1, dtype=torch.float32)} if scale is None else {}


class CacheKernels(Backend):
    # With a scale for each head and less than a warp of elements it never returns: see docs/findings.md.
    @implements("kv_cache_quant", granularity=["tensor"], where="m > 0", **_FLASH)
    @implements("kv_cache_quant", granularity=["head"], where="m > 0 and heads * head_size >= 32", **_FLASH)
    def reshape_and_cache(
        self,
        k: Tensor,
        v: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
        slot_mapping: Tensor,
        slots: int,
        format: str,
        k_cache: Tensor | None,
        v_cache: Tensor | None,
    ) -> tuple[Tensor, ...] | None:
        caches = [
            k.new_zeros((slots // _PAGE, _PAGE, *k.shape[1:]), dtype=torch.uint8)
            if given is None
            else given.view(torch.uint8)
            for given in (k_cache, v_cache)
        ]
        kernels.reshape_and_cache_flash(k, v, *caches, slot_mapping, _NAMES[format], k_scale, v_scale)
        dtype = getattr(torch, f"float8_{format}")
        return tuple(cache.flatten(0, 1).view(dtype) for cache in caches) if k_cache is None else None

    @implements("kv_cache_quant", format=["e4m3fn"], granularity=["tensor"], **_TRITON)
    def triton_cache(
        self,
        k: Tensor,
        v: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
        slot_mapping: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
    ) -> None:
        sources.cache_writers.triton_reshape_and_cache_flash(
            k, v, k_cache, v_cache, slot_mapping, "fp8", k_scale, v_scale
        )

    @implements(
        "kv_cache_quant", format=["e4m3fn", "int8"], granularity=["token"], numerics=Numerics(min_scale=1e-6), **_TRITON
    )
    def triton_cache_per_token(
        self,
        k: Tensor,
        v: Tensor,
        slot_mapping: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        k_scale_cache: Tensor,
        v_scale_cache: Tensor,
    ) -> None:
        write = sources.cache_writers.triton_reshape_and_cache_flash_per_token_head_quant
        write(k, v, k_cache, v_cache, k_scale_cache, v_scale_cache, slot_mapping)

    # In DeepSeek's rows the rotary part is copied bit for bit, and read as bfloat16.
    @implements("mla_cache_quant", format=["e4m3fn", "e5m2"], **_LATENT)
    @implements(
        "mla_cache_quant",
        format=["deepseek"],
        dtype=["bfloat16"],
        numerics=Numerics(min_scale=2.0**-126),
        prepare=_any_scale,
        **_LATENT,
    )
    def concat_and_cache(
        self, latent: Tensor, rope: Tensor, cache: Tensor, scale: Tensor, slot_mapping: Tensor, format: str
    ) -> None:
        kernels.concat_and_cache_mla(latent, rope, cache.view(torch.uint8), slot_mapping, _NAMES[format], scale)
