"""GGUF blocks, taken apart into their fields."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import gguf.quants
import torch
from torch import Tensor

from conformance.backends.torch.layout import fields
from conformance.selfcheck.kernels.mx import element_values, power_of_two
from conformance.selfcheck.kernels.steps import Step, same

_NON_LINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_ONE, _ZERO = torch.ones(1, 1), torch.zeros(1, 1)


@dataclass(frozen=True)
class Fields:
    """One row for each block. A weight is `d * sub * (code - zero) - dmin * low`, with `sub` and `low` for each run."""

    d: Tensor
    codes: Tensor
    sub: Tensor = _ONE
    zero: float = 0.0
    dmin: Tensor = _ZERO
    low: Tensor = _ONE


def _half(b: Tensor, at: int) -> Tensor:
    return b[:, at : at + 2].byte().view(torch.float16).float()


def _planes(b: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest fields first, then their next, and so on."""
    return fields(b, bits, 8 // bits, run)


def _signed(b: Tensor) -> Tensor:
    return (b ^ 128) - 128


@cache
def _codebook(qtype: str) -> Tensor:
    """A table that the format defines, as data."""
    kind = getattr(gguf.quants, qtype)
    kind.init_grid()
    return torch.tensor(kind.grid[0, 0])


def _five_bits(b: Tensor) -> Tensor:
    return _planes(b[:, 4:], 4, 16) | _planes(b[:, :4], 1, 1) << 4


def _k_quant(b: Tensor, codes: Tensor) -> Fields:
    first, second, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    sub = torch.cat([first & 63, rest & 15 | first >> 6 << 4], 1)
    low = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], 1)
    return Fields(_half(b, 0), codes, sub, 0, _half(b, 2), low)


def _q3_k(b: Tensor) -> Fields:
    sub = _planes(b[:, 96:104], 4, 8) | _planes(b[:, 104:108], 2, 4) << 4
    return Fields(_half(b, 108), _planes(b[:, 32:96], 2, 32) | _planes(b[:, :32], 1, 32) << 2, sub - 32, 4)


def _q6_k(b: Tensor) -> Fields:
    codes = _planes(b[:, :128], 4, 64) | _planes(b[:, 128:192], 2, 32) << 4
    return Fields(_half(b, 208), codes, _signed(b[:, 192:208]), 32)


def _iq4_xs(b: Tensor) -> Fields:
    sub = _planes(b[:, 4:8], 4, 1) | _planes(b[:, 2:4], 2, 1) << 4
    return Fields(_half(b, 0), torch.tensor(_NON_LINEAR)[_planes(b[:, 8:], 4, 16)], sub - 32)


def _with_signs(d: Tensor, sizes: Tensor, words: Tensor) -> Fields:
    """Each word has four times seven signs, whose parity is the eighth, and then a scale."""
    word = (words.long().unflatten(1, (8, 4)) << torch.arange(0, 32, 8)).sum(-1)
    seven = (word[..., None] >> torch.arange(28) & 1).unflatten(-1, (4, 7))
    signs = torch.cat([seven, seven.sum(-1, keepdim=True) % 2], -1).flatten(1)
    return Fields(d, sizes.flatten(1) * (1 - 2 * signs), (word >> 28) + 0.5)


def _iq2_xxs(b: Tensor) -> Fields:
    runs = b[:, 2:].unflatten(1, (8, 8))
    return _with_signs(_half(b, 0) / 4, _codebook("IQ2_XXS")[runs[..., :4]], runs[..., 4:].flatten(1))


def _iq1_s(b: Tensor) -> Fields:
    high = b[:, 34::2] | b[:, 35::2] << 8
    index = b[:, 2:34].unflatten(1, (8, 4)) | (high[..., None] >> torch.arange(0, 12, 3) & 7) << 8
    codes = _codebook("IQ1_S")[index].flatten(2) + (0.125 - 0.25 * (high >> 15))[..., None]
    return Fields(_half(b, 0), codes.flatten(1), 2 * (high >> 12 & 7) + 1)


def _mxfp4(b: Tensor) -> Fields:
    return Fields(power_of_two(b[:, :1] - 128), 2 * element_values("mxfp4")[_planes(b[:, 1:], 4, 16)])


# For each type: the bytes of a block, and how to read it.
LAYOUTS: dict[str, tuple[int, Callable[[Tensor], Fields]]] = {
    "Q4_0": (18, lambda b: Fields(_half(b, 0), _planes(b[:, 2:], 4, 16), zero=8)),
    "Q4_1": (20, lambda b: Fields(_half(b, 0), _planes(b[:, 4:], 4, 16), dmin=-_half(b, 2))),
    "Q5_0": (22, lambda b: Fields(_half(b, 0), _five_bits(b[:, 2:]), zero=16)),
    "Q5_1": (24, lambda b: Fields(_half(b, 0), _five_bits(b[:, 4:]), dmin=-_half(b, 2))),
    "Q8_0": (34, lambda b: Fields(_half(b, 0), _signed(b[:, 2:]))),
    "Q2_K": (
        84,
        lambda b: Fields(_half(b, 80), _planes(b[:, 16:80], 2, 32), b[:, :16] & 15, 0, _half(b, 82), b[:, :16] >> 4),
    ),
    "Q3_K": (110, _q3_k),
    "Q4_K": (144, lambda b: _k_quant(b, _planes(b[:, 16:], 4, 32))),
    "Q5_K": (176, lambda b: _k_quant(b, _planes(b[:, 48:], 4, 32) | _planes(b[:, 16:48], 1, 32) << 4)),
    "Q6_K": (210, _q6_k),
    "IQ1_S": (50, _iq1_s),
    "IQ2_XXS": (66, _iq2_xxs),
    "IQ3_XXS": (98, lambda b: _with_signs(_half(b, 0) / 2, _codebook("IQ3_XXS")[b[:, 2:66]], b[:, 66:])),
    "IQ4_NL": (18, lambda b: Fields(_half(b, 0), torch.tensor(_NON_LINEAR)[_planes(b[:, 2:], 4, 16)])),
    "IQ4_XS": (136, _iq4_xs),
    "TQ2_0": (66, lambda b: Fields(_half(b, 64), _planes(b[:, :64], 2, 32), zero=1)),
    "MXFP4": (17, _mxfp4),
}
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]


def read_blocks(blocks: Tensor, qtype: str, raw: Step = same) -> Fields:
    size, read = LAYOUTS[qtype]
    return read(raw(blocks.reshape(-1, size).int()))
