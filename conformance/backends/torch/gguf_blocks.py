"""The fields of each GGUF block type, from uint8 `[blocks, bytes]`. Only the codebooks are `gguf`'s."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from conformance.backends.torch.layout import fields, joined

_ONE, _ZERO = torch.tensor(1.0), torch.tensor(0.0)


@dataclass(frozen=True)
class Fields:
    """One row for each block. A weight is `d * sub * (code - zero) - dmin * low`, with `sub` and `low` for each run."""

    d: Tensor
    codes: Tensor
    sub: Tensor = _ONE
    zero: float = 0.0
    dmin: Tensor = _ZERO
    low: Tensor = _ONE


@cache
def _codebook(qtype: str, device: torch.device) -> Tensor:
    from gguf import quants

    kind = getattr(quants, qtype)
    if hasattr(kind, "kvalues"):
        return torch.tensor(kind.kvalues, dtype=torch.float32, device=device)
    kind.init_grid()
    return torch.tensor(kind.grid, device=device).reshape(kind.grid_shape)


def _rows_of(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten().int()).view(index.shape[0], -1)


def _lookup(qtype: str, index: Tensor) -> Tensor:
    return _rows_of(_codebook(qtype, index.device), index)


@cache
def _sign_table(device: torch.device) -> Tensor:
    return 1.0 - 2.0 * fields(torch.arange(256, device=device).byte()[:, None], 1)


@cache
def _parity_table(device: torch.device) -> Tensor:
    return _sign_table(device)[[code | code.bit_count() % 2 << 7 for code in range(128)]]


def _signs(bytes_: Tensor) -> Tensor:
    return _rows_of(_sign_table(bytes_.device), bytes_)


def _even_signs(sevens: Tensor) -> Tensor:
    """Eight signs from seven bits: the last makes the number of negative ones even."""
    return _rows_of(_parity_table(sevens.device), sevens)


def _read(b: Tensor, start: int, stop: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return b[:, start:stop].clone(memory_format=torch.contiguous_format).view(dtype)


def _words(b: Tensor, start: int, stop: int) -> Tensor:
    return _read(b, start, stop, torch.uint16).int()


def _half(b: Tensor, start: int = 0) -> Tensor:
    return _read(b, start, start + 2, torch.float16).float()


def _nibbles(b: Tensor, run: int = 16) -> Tensor:
    return fields(b, 4, run=run)


def _five_bits(b: Tensor) -> Tensor:
    return _nibbles(b[:, 4:]) | fields(b[:, :4], 1) << 4


def _q2_k(b: Tensor) -> Fields:
    return Fields(_half(b, 80), fields(b[:, 16:80], 2, run=32), b[:, :16] & 15, dmin=_half(b, 82), low=b[:, :16] >> 4)


def _q3_k(b: Tensor) -> Fields:
    codes = fields(b[:, 32:96], 2, run=32) | fields(b[:, :32], 1, run=32) << 2
    scales = _nibbles(b[:, 96:104], 8) | fields(b[:, 104:108], 2, run=4) << 4
    return Fields(_half(b, 108), codes, scales.int() - 32, zero=4)


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> Fields:
    """Q4_K and Q5_K: eight bytes hold the first four scales and minima, and the top bits of the other four."""
    first = b[:, 4:12].view(-1, 2, 4)
    both = torch.cat([first & 63, _nibbles(b[:, 12:16], 4).view(-1, 2, 4) | (first >> 6) << 4], dim=2)
    return Fields(_half(b), codes, both[:, 0], dmin=_half(b, 2), low=both[:, 1])


def _q6_k(b: Tensor) -> Fields:
    codes = _nibbles(b[:, :128], 64) | fields(b[:, 128:192], 2, run=32) << 4
    return Fields(_half(b, 208), codes, b[:, 192:208].view(torch.int8), zero=32)


def _iq1_s(b: Tensor) -> Fields:
    words = _words(b, 34, 50)
    points = _lookup("IQ1_S", b[:, 2:34] | fields(words, 3, 4) << 8).view(-1, 8, 32)
    shifted = points + (0.125 - 0.25 * (words >> 15))[..., None]
    return Fields(_half(b), shifted.flatten(1), 2 * (words >> 12 & 7) + 1)


def _iq1_m(b: Tensor) -> Fields:
    high, words = fields(b[:, 32:48], 4).int(), _words(b, 48, 56)
    scale = joined(words >> 12, 4, 4).short().view(torch.float16).float()
    points = _lookup("IQ1_S", b[:, :32] | (high & 7) << 8).view(-1, 32, 8)
    shifted = points + (0.125 - 0.25 * (high >> 3))[..., None]
    return Fields(scale, shifted.flatten(1), 2 * fields(words, 3, 4) + 1)


def _with_packed_signs(d: Tensor, points: Tensor, words: Tensor) -> Fields:
    """IQ2_XXS and IQ3_XXS: a word holds the signs and the scale of 32 weights."""
    return Fields(d, points * _even_signs(fields(words, 7, 4)), (words >> 28 & 15) + 0.5)


def _iq2_xxs(b: Tensor) -> Fields:
    words = _read(b, 2, 66)
    return _with_packed_signs(_half(b) / 4, _lookup("IQ2_XXS", fields(words[:, ::2], 8)), words[:, 1::2])


def _iq2_xs(b: Tensor) -> Fields:
    words = _words(b, 2, 66)
    return Fields(_half(b) / 4, _lookup("IQ2_XS", words & 511) * _even_signs(words >> 9), fields(b[:, 66:], 4) + 0.5)


def _iq2_s(b: Tensor) -> Fields:
    points = _lookup("IQ2_S", b[:, 2:34] | fields(b[:, 66:74], 2).int() << 8) * _signs(b[:, 34:66])
    return Fields(_half(b) / 4, points, fields(b[:, 74:], 4) + 0.5)


def _iq3_s(b: Tensor) -> Fields:
    points = _lookup("IQ3_S", b[:, 2:66] | fields(b[:, 66:74], 1).int() << 8) * _signs(b[:, 74:106])
    return Fields(_half(b), points, 2 * fields(b[:, 106:], 4) + 1)


def _iq4_xs(b: Tensor) -> Fields:
    scales = fields(b[:, 4:8], 4) | fields(b[:, 2:4], 2) << 4
    return Fields(_half(b), _lookup("IQ4_NL", _nibbles(b[:, 8:])), scales.int() - 32)


def _tq1_0(b: Tensor) -> Fields:
    """A byte is a base-3 fraction of 256. Multiplying by three, with wrap-around, brings up its next digit."""
    powers = torch.tensor([[1], [3], [9], [27], [81]], dtype=torch.uint8, device=b.device)
    runs = (b[:, None, :32] * powers, b[:, None, 32:48] * powers, b[:, None, 48:52] * powers[:4])
    return Fields(_half(b, 52), torch.cat([run.flatten(1) for run in runs], dim=1).short() * 3 >> 8, zero=1)


def _mxfp4(b: Tensor) -> Fields:
    """The codebook is doubled. ggml reads the scale 255 as a number, 2^128."""
    halved = torch.where(b[:, :1] < 2, 0x200000 << b[:, :1].clamp(max=1).int(), (b[:, :1].int() - 1) << 23)
    return Fields(halved.view(torch.float32), _lookup("MXFP4", _nibbles(b[:, 1:])))


def _nvfp4(b: Tensor) -> Fields:
    """Scales are e4m3fn without a sign, and ggml reads NaN as zero."""
    scales = (b[:, :4] & 127).view(torch.float8_e4m3fn).float().nan_to_num(480).masked_fill(b[:, :4] == 127, 0)
    return Fields(scales / 2, _lookup("MXFP4", _nibbles(b[:, 4:], 8)))


# For each type: the bytes of a block, and how to read it.
LAYOUTS: dict[str, tuple[int, Callable[[Tensor], Fields]]] = {
    "Q4_0": (18, lambda b: Fields(_half(b), _nibbles(b[:, 2:]), zero=8)),
    "Q4_1": (20, lambda b: Fields(_half(b), _nibbles(b[:, 4:]), dmin=-_half(b, 2))),
    "Q5_0": (22, lambda b: Fields(_half(b), _five_bits(b[:, 2:]), zero=16)),
    "Q5_1": (24, lambda b: Fields(_half(b), _five_bits(b[:, 4:]), dmin=-_half(b, 2))),
    "Q8_0": (34, lambda b: Fields(_half(b), b[:, 2:].view(torch.int8))),
    "Q2_K": (84, _q2_k),
    "Q3_K": (110, _q3_k),
    "Q4_K": (144, lambda b: _with_six_bit_scales(b, _nibbles(b[:, 16:], 32))),
    "Q5_K": (176, lambda b: _with_six_bit_scales(b, _nibbles(b[:, 48:], 32) | fields(b[:, 16:48], 1, run=32) << 4)),
    "Q6_K": (210, _q6_k),
    "IQ1_S": (50, _iq1_s),
    "IQ1_M": (56, _iq1_m),
    "IQ2_XXS": (66, _iq2_xxs),
    "IQ2_XS": (74, _iq2_xs),
    "IQ2_S": (82, _iq2_s),
    "IQ3_XXS": (98, lambda b: _with_packed_signs(_half(b) / 2, _lookup("IQ3_XXS", b[:, 2:66]), _read(b, 66, 98))),
    "IQ3_S": (110, _iq3_s),
    "IQ4_NL": (18, lambda b: Fields(_half(b), _lookup("IQ4_NL", _nibbles(b[:, 2:])))),
    "IQ4_XS": (136, _iq4_xs),
    "TQ1_0": (54, _tq1_0),
    "TQ2_0": (66, lambda b: Fields(_half(b, 64), fields(b[:, :64], 2, run=32), zero=1)),
    "MXFP4": (17, _mxfp4),
    "NVFP4": (36, _nvfp4),
}


def decode(rows: Tensor, qtype: str) -> Tensor:
    """uint8 `[N, row bytes]` as float32 `[N,K]`."""
    n, row_bytes = rows.shape
    if not n:
        return decode(rows.new_zeros((1, row_bytes)), qtype)[:0]
    size, read = LAYOUTS[qtype]
    f = read(rows.reshape(-1, size))
    scales = (f.d if f.sub is _ONE else f.d * f.sub).unsqueeze(2)
    weights = f.codes.to(torch.float32, copy=True).view(*scales.shape[:2], -1)
    (weights.sub_(f.zero) if f.zero else weights).mul_(scales)
    if f.dmin is not _ZERO:
        weights.sub_((f.dmin if f.low is _ONE else f.dmin * f.low).unsqueeze(2))
    return weights.reshape(n, -1)
