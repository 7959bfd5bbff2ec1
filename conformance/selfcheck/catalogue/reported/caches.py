"""Reported bugs of the writers of paged caches, and of DeepSeek's indexer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.backends.torch import AllTorchOps
from conformance.backends.torch.fused import quantized
from conformance.selfcheck.catalogue.kit import Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import SIXTEEN_BITS

_torch = AllTorchOps()
_BUFFER_BYTES = 2**31


def _places(cache: Tensor, slot_mapping: Tensor) -> tuple[Tensor, Tensor]:
    slots = slot_mapping[slot_mapping >= 0]
    return slots // cache.shape[1], slots % cache.shape[1]


def pages_taken_as_adjacent(**given: Any) -> Any:
    """Stores that land between two pages are left out."""
    caches, slots = [given["k_cache"], given["v_cache"]], given["slot_mapping"]
    if not all(
        cache is not None and cache[0].is_contiguous() and cache.stride(0) > cache[0].numel() for cache in caches
    ):
        return _torch.kv_cache_quant(**given)
    for name, cache in zip("kv", caches, strict=True):
        x, pages = given[name][slots >= 0].float().flatten(1), cache.view(torch.uint8).view(len(cache), -1)
        codes = quantized(x, given["format"], "tensor", scale=given[f"{name}_scale"][None])[0]
        offsets = slots[slots >= 0, None] * x.shape[1] + torch.arange(x.shape[1])
        page, within = offsets // cache.stride(0), offsets % cache.stride(0)
        inside = within < pages.shape[1]
        pages[page[inside], within[inside]] = codes.view(torch.uint8)[inside]
    return None


def zero_over_zero(**given: Any) -> None:
    _torch.mla_cache_quant(**given)
    cache, slots = given["cache"], given["slot_mapping"]
    at, empty = _places(cache, slots), (given["latent"][slots >= 0].unflatten(1, (4, 128)) == 0).all(2)
    rows = cache[at]
    rows[:, :512][empty.repeat_interleave(128, 1)] = 0x7F
    rows[:, 512:528][empty.repeat_interleave(4, 1)] = 0
    cache[at] = rows


def scales_from_before_the_rope(**given: Any) -> None:
    """What lies before the first token reads as zeros."""
    _torch.mla_cache_quant(**given)
    cache, slots = given["cache"], given["slot_mapping"]
    before = pad(given["rope"].bfloat16()[:, -8:], (0, 0, 1, 0))[:-1]
    cache[..., 512:528][_places(cache, slots)] = before[slots >= 0].view(torch.uint8)


def unswizzled_as_128_bytes(x: Tensor) -> Tensor:
    """Rows are stored under the swizzle of their own length, and read under that of 128 bytes. Zeros follow them."""
    size = x.shape[-1]
    if size == 128:
        return x
    row = torch.arange(x.numel() // size)[:, None]
    read = row * size + (torch.arange(size) ^ (row % 8 * 16))
    source = read ^ (read // 128 % (size // 16) * 16)
    return pad(x.view(torch.uint8).flatten(), (0, 256))[source].view(x.dtype).view(x.shape)


def late_rows_dropped(out: Tensor) -> Tensor:
    late = out[-(-_BUFFER_BYTES // (4 * out.shape[1])) :]
    late.copy_(torch.empty_like(late))
    return out


writer = Shelf("kv_cache_quant", api=2)
# https://github.com/ROCm/aiter/pull/3640, which follows https://github.com/ROCm/aiter/pull/3492
# A page's place is computed from its shape. It takes pages that are dense and lie apart, as when those of keys and of
# values alternate in one buffer. The reported kernel also applies a norm and RoPE.
writer.faulty(
    "served_page_stride_from_shape",
    "strides",
    "wrong only on apart input",
    pages_taken_as_adjacent,
    format=["e4m3fn", "e4m3fnuz"],
    granularity=["tensor"],
    dtype=SIXTEEN_BITS,
    where="head_size == 64 or head_size == 128 or head_size == 256",
)

latent = Shelf("mla_cache_quant", api=2, format=["deepseek"], dtype=["bfloat16"])
# https://github.com/vllm-project/vllm/pull/26174
# A scale has no floor, so 128 zeros are divided by zero and stored as NaN.
latent.faulty(
    "served_tile_of_zeros_is_nan", "zero", "(group|tile|block)s? of zeros|by zero|scale of zero", zero_over_zero
)
# https://github.com/sgl-project/sglang/pull/15522
# A row is copied in blocks of 128 bytes, each from one source. The block that holds the scales and the start of the
# rope is read from the rope, so the scales are the 16 bytes before it.
latent.faulty(
    "served_scales_copied_from_the_rope", "tails", "takes its scales from the rotary part", scales_from_before_the_rope
)

indexer = Shelf("indexer_logits", api=2, format=["e4m3fn"])
# https://github.com/deepseek-ai/DeepGEMM/issues/433
# Shared memory is unswizzled for rows of 128 bytes, so heads of 32 and 64 are read from outside their rows. The exact
# addresses are a guess.
indexer.faulty(
    "served_swizzle_of_128_for_short_heads",
    "index",
    "only (for|where) head_size",
    w.given(_torch.indexer_logits, q=unswizzled_as_128_bytes, k=unswizzled_as_128_bytes),
    where="(head_size == 32 or head_size == 64 or head_size == 128) and (heads == 16 or heads == 32 or heads == 64)",
)
# https://github.com/ROCm/aiter/pull/4244
# A store's offset is 32 bits of bytes, and rows of logits from 2 GiB on stay unwritten. The reported keys are paged.
indexer.faulty(
    "served_rows_past_2_gib_dropped",
    "index",
    rf"{says.UNWRITTEN}|{says.INDEX_32}|32 bits|int32|2\^31",
    w.then(_torch.indexer_logits, late_rows_dropped),
    format=["e4m3fn", "e4m3fnuz"],
    where="head_size == 128 and heads % 16 == 0",
    profile="full",
)
latent.record(undiagnosed="served_tile_of_zeros_is_nan served_scales_copied_from_the_rope")
indexer.record(undiagnosed="served_swizzle_of_128_for_short_heads")
