"""The dimensions of models that people serve, from their published configs, and their shards."""

from collections.abc import Iterator
from dataclasses import dataclass

TENSOR_PARALLEL = (1, 2, 4, 8)


@dataclass(frozen=True)
class Model:
    """`mlp` is the width of a dense or shared MLP, and 0 if it has none.

    Attributes:
        projections: For latent attention, each layer's outputs and inputs, in place of those that the heads give.
            A shard has a part of the outputs of the second and the third, and of the inputs of the last.
    """

    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    experts: int = 0
    topk: int = 0
    expert_width: int = 0
    projections: tuple[tuple[int, int], ...] = ()

    def layers(self, shards: int) -> Iterator[tuple[int, int]]:
        """One shard's linear layers, as outputs and inputs, with q, k and v fused, and gate and up."""
        if self.projections:
            down, *ups, out = self.projections
            yield from (down, *((n // shards, k) for n, k in ups), (out[0], out[1] // shards))
        else:
            heads = self.heads // shards
            yield (heads + 2 * self.local_kv_heads(shards)) * self.head_size, self.hidden
            yield self.hidden, heads * self.head_size
        if self.mlp:
            yield from ((2 * self.mlp // shards, self.hidden), (self.hidden, self.mlp // shards))
        yield self.vocabulary // shards, self.hidden

    def local_kv_heads(self, shards: int) -> int:
        return max(self.kv_heads // shards, 1)


MODELS = {
    "Llama 3 8B": Model(4096, 128256, 32, 8, 128, 14336),
    "Llama 3 70B": Model(8192, 128256, 64, 8, 128, 28672),
    "Llama 3.1 405B": Model(16384, 128256, 128, 8, 128, 53248),
    "Llama 4 Scout": Model(5120, 202048, 40, 8, 128, 8192, 16, 1, 8192),
    "Llama 4 Maverick": Model(5120, 202048, 40, 8, 128, 16384, 128, 1, 8192),
    "Qwen3 8B": Model(4096, 151936, 32, 8, 128, 12288),
    "Qwen3 32B": Model(5120, 151936, 64, 8, 128, 25600),
    "Qwen3 30B-A3B": Model(2048, 151936, 32, 4, 128, 0, 128, 8, 768),
    "Qwen3 235B-A22B": Model(4096, 151936, 64, 4, 128, 0, 128, 8, 1536),
    "DeepSeek V3": Model(
        7168, 129280, 128, 1, 576, 18432, 256, 8, 2048, ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384))
    ),
    "gpt-oss 20B": Model(2880, 201088, 64, 8, 64, 0, 32, 4, 2880),
    "gpt-oss 120B": Model(2880, 201088, 64, 8, 64, 0, 128, 4, 2880),
    "Mixtral 8x7B": Model(4096, 32000, 32, 8, 128, 0, 8, 2, 14336),
}


def shards() -> list[tuple[Model, int]]:
    """Each model at each degree of tensor parallelism."""
    return [(model, count) for count in TENSOR_PARALLEL for model in MODELS.values()]


def mixtures() -> list[tuple[Model, int]]:
    """Each mixture of experts, with the width of a shard's experts."""
    return [(model, model.expert_width // count) for model, count in shards() if model.experts]


def linear_layers() -> list[tuple[int, int]]:
    """Outputs and inputs, each pair once."""
    return list(dict.fromkeys(layer for model, count in shards() for layer in model.layers(count)))
