"""Kernels that start one block on each multiprocessor, and go wrong when a block takes its second tile."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from conformance.selfcheck.kernels.steps import Step

BLOCKS, TILE = 132, (128, 256)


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
