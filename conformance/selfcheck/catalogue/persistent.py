"""Kernels that start one block on each multiprocessor, and go wrong when a block takes its second tile."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.attention import BF16_P, FLASH
from conformance.selfcheck.catalogue.scaled_products import ScaledMm
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.gguf import Product
from conformance.selfcheck.kernels.steps import Step
from conformance.selfcheck.shelf import Shelf

BLOCKS, TILE = 132, (128, 256)
LATE_ROWS = r"only the last \d+ rows"


def tiles_of(out: Tensor) -> list[Tensor]:
    return [tile for band in out.split(TILE[0]) for tile in band.split(TILE[1], 1)]


def successors(tiles: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tile that is not its block's first, and the one before it, cropped to what both have."""
    for tile, before in zip(tiles[BLOCKS:], tiles, strict=False):
        shared = tuple(slice(min(sizes)) for sizes in zip(tile.shape, before.shape, strict=True))
        yield tile[shared], before[shared]


def carrying(change: Callable[[Tensor, Tensor], object]) -> Step:
    def store(out: Tensor) -> Tensor:
        for tile, before in successors(tiles_of(out)):
            change(tile, before)
        return out

    return store


def first_round_only(out: Tensor) -> Tensor:
    buffer = torch.empty_like(out)
    for target, tile in zip(tiles_of(buffer)[:BLOCKS], tiles_of(out), strict=False):
        target.copy_(tile)
    return buffer


def keeps_column_scales(**arguments: Any) -> Tensor:
    out: Tensor = w.rewired(ScaledMm(), lambda _: {"out_dtype": torch.float32, "bias": None})(**arguments)
    scales = arguments["b_scale"].T.expand_as(out)
    for (tile, _), (own, stale) in zip(successors(tiles_of(out)), successors(tiles_of(scales)), strict=True):
        tile *= stale / own
    return (out if arguments["bias"] is None else out + arguments["bias"]).to(arguments["out_dtype"])


def keeps_weighted_values(**arguments: Any) -> Any:
    """A tile is up to 128 queries of one head of one sequence."""

    def store(out: Tensor) -> Tensor:
        sequences = [out[start:end] for start, end in itertools.pairwise(arguments["cu_seqlens"].tolist())]
        tiles = [head for rows in sequences if len(rows) for band in rows.split(TILE[0]) for head in band.unbind(1)]
        for tile, before in successors(tiles):
            tile += before / 16
        return out

    return w.then(FLASH, store)(**arguments)


scaled = Shelf("scaled_mm", granularity=["token"])
scaled.faulty("keeps_sums", "memory", LATE_ROWS, w.then(ScaledMm(), carrying(Tensor.add_)), format=["e4m3fn"])
scaled.faulty("keeps_column_scales", "scale", LATE_ROWS, keeps_column_scales, format=["int8"])
scaled.faulty("first_round_only", "tails", says.UNWRITTEN, w.then(ScaledMm(), first_round_only), format=["e4m3fn"])
scaled.faulty(
    "stores_a_stale_row",
    "race",
    "only rows .* mod",
    w.then(ScaledMm(), carrying(lambda tile, before: tile[:1].copy_(before[:1]))),
    format=["int8"],
)

gguf = Shelf("gguf_matmul", qtype=["Q4_K"])
gguf.faulty("keeps_sums", "memory", LATE_ROWS, w.then(Product(), carrying(Tensor.add_)), profile="standard")

mla = Shelf("mla_prefill")
mla.faulty("keeps_weighted_values", "memory", "only .*sequence", keeps_weighted_values, **BF16_P)
