"""A kernel for `embedding_bag`, and a twin with a bug. Neither imports the op."""

import torch

from conformance import Backend, implements

LEVELS = torch.tensor([-1.0, -0.5, -0.25, -0.0625, 0.0625, 0.25, 0.5, 1.0])


def decode(table: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    words = (table.int().unflatten(1, (-1, 3)) << torch.tensor([0, 8, 16])).sum(2, keepdim=True)
    codes = (words >> 3 * torch.arange(8)).flatten(1) & 7
    return LEVELS[codes] * scales.float().repeat_interleave(32, dim=1)


class Example(Backend):
    def counted(self, ids: torch.Tensor) -> torch.Tensor:
        return ids >= 0

    @implements("embedding_bag")
    def embedding_bag(
        self, ids: torch.Tensor, table: torch.Tensor, scales: torch.Tensor, out_dtype: torch.dtype, mean: bool | None
    ) -> torch.Tensor:
        counted = self.counted(ids)[:, :, None]
        total = (decode(table, scales)[ids.long()] * counted).sum(1)
        return (total / counted.sum(1).clamp(min=1) if mean else total).to(out_dtype)


class Faulty(Example):
    """It forgets that an id of -1 picks nothing."""

    def counted(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(ids, dtype=torch.bool)
