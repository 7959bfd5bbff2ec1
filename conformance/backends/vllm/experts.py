"""What the mixtures of experts share: the sorting of tokens, and the activation between the two products."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.backends.vllm import kernels

# The sort takes up to 992 ids, and an expert map brings over twice as many as there are experts.
SORTABLE = "experts < 496"


@dataclass(frozen=True)
class Order:
    """The choices in tiles of `block` rows, each of one expert.

    Attributes:
        tables: The choices sorted by expert and padded to tiles, each tile's expert, and the padded length.
        is_whole: No choice is left out.
    """

    tables: tuple[Tensor | None, Tensor, Tensor]
    block: int
    is_whole: bool

    def output(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(shape) if self.is_whole else like.new_zeros(shape)


@dataclass(frozen=True)
class Routing:
    """Which expert each (token, choice) goes to.

    Attributes:
        experts: How many ids there are, those that `expert_map` drops included.
    """

    ids: Tensor
    experts: int
    local_experts: int
    expert_map: Tensor | None

    @classmethod
    def of(cls, ids: Tensor, local_experts: int, expert_map: Tensor | None) -> "Routing":
        experts = local_experts if expert_map is None else len(expert_map)
        if bool((ids < 0).any()):  # vLLM has no id of -1, so it becomes one more expert that is not here
            here = torch.arange(experts).to(ids) if expert_map is None else expert_map
            ids, expert_map = ids.masked_fill(ids < 0, experts), torch.cat([here, ids.new_tensor([-1])])
            experts += 1
        return cls(ids, experts, local_experts, expert_map)

    def sorted(self, block: int) -> Order:
        choices = self.ids.numel()
        most = choices + min(choices, self.experts) * (block - 1)
        tables = self.ids.new_empty(most), self.ids.new_empty(-(-most // block)), self.ids.new_empty(1)
        kernels.moe_align_block_size(self.ids, self.experts, block, *tables, self.expert_map)
        return Order(tables, block, self.expert_map is None)


@dataclass(frozen=True)
class Gate:
    activation: str
    limit: float | None = None

    def __call__(self, both: Tensor) -> Tensor:
        out = both.new_empty((len(both), both.shape[1] // 2))
        if self.activation == "swiglu_oai":
            kernels.swigluoai_and_mul(out, both, 1.702, self.limit)
        elif self.limit:
            kernels.silu_and_mul_with_clamp(out, both, self.limit)
        else:
            getattr(kernels, f"{self.activation}_and_mul")(out, both)
        return out
