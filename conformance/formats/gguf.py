"""Where each GGUF block type keeps its scales and its codes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from conformance.formats.numbers import Array


@dataclass(frozen=True)
class BlockType:
    """`weights` weights in `size` bytes.

    Attributes:
        scales: The byte offsets of the block's own scales: d and, if there is one, the minimum's.
        scale_type: `scattered` is a float16 spread over the top nibbles of four 16-bit words.
        codes: For types with a zero point, the byte ranges of the codes.
        code_mask: Where such a range also holds sub-scales, (start, stop, code bits of each 16-bit word).
    """

    name: str
    weights: int
    size: int
    scales: tuple[int, ...] = (0,)
    scale_type: Literal["float16", "scattered", "e8m0", "ue4m3"] = "float16"
    codes: tuple[tuple[int, int], ...] = ()
    code_mask: tuple[int, int, int] | None = None

    def split(self, rows: Array) -> Array:
        """A copy of rows of bytes, as `[..., blocks, size]`."""
        return np.array(rows).reshape(*rows.shape[:-1], rows.shape[-1] // self.size, self.size)

    @property
    def has_minimum(self) -> bool:
        """Whether a weight is a difference of two products, which float32 cannot always hold."""
        return self.scale_type == "float16" and len(self.scales) == 2


BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("Q4_0", 32, 18, codes=((2, 18),)),
        BlockType("Q4_1", 32, 20, (0, 2), codes=((4, 20),)),
        BlockType("Q5_0", 32, 22, codes=((2, 22),)),
        BlockType("Q5_1", 32, 24, (0, 2), codes=((4, 24),)),
        BlockType("Q8_0", 32, 34),
        BlockType("Q2_K", 256, 84, (80, 82), codes=((16, 80),)),
        BlockType("Q3_K", 256, 110, (108,), codes=((0, 96),)),
        BlockType("Q4_K", 256, 144, (0, 2), codes=((16, 144),)),
        BlockType("Q5_K", 256, 176, (0, 2), codes=((16, 176),)),
        BlockType("Q6_K", 256, 210, (208,), codes=((0, 192),)),
        BlockType("IQ1_S", 256, 50, codes=((2, 34),), code_mask=(34, 50, 0x0FFF)),
        BlockType("IQ1_M", 256, 56, (48,), "scattered", codes=((0, 32),), code_mask=(32, 48, 0x7777)),
        BlockType("IQ2_XXS", 256, 66),
        BlockType("IQ2_XS", 256, 74),
        BlockType("IQ2_S", 256, 82),
        BlockType("IQ3_XXS", 256, 98),
        BlockType("IQ3_S", 256, 110),
        BlockType("IQ4_NL", 32, 18),
        BlockType("IQ4_XS", 256, 136),
        BlockType("TQ1_0", 256, 54, (52,), codes=((0, 52),)),
        BlockType("TQ2_0", 256, 66, (64,), codes=((0, 64),)),
        BlockType("MXFP4", 32, 17, scale_type="e8m0"),
        BlockType("NVFP4", 64, 36, (0, 1, 2, 3), "ue4m3"),
    )
}
