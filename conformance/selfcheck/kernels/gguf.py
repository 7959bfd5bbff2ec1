"""`gguf_dequant`, `gguf_matvec` and `gguf_matmul`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.api import Numerics
from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.gguf_blocks import Fields, read_blocks
from conformance.selfcheck.kernels.steps import F32, TINY, Stage, Step, Store, cast, edited, same, staged, to_f16
from conformance.selfcheck.kernels.sums import Dot, plain


@dataclass(frozen=True)
class Decoder(Block):
    """`raw` gets the bytes as integers, one row for each block."""

    raw: Step = same
    fields: Callable[[Fields], Fields] = lambda fields: fields
    stage: Stage = F32
    store: Store = cast

    def split(self, blocks: Tensor, qtype: str, own: torch.dtype, fold_zero: bool = False) -> tuple[Tensor, Tensor]:
        """Two matrices whose difference is the weights. With `fold_zero`, the zero point is in the second."""
        f, keep = self.fields(read_blocks(blocks, qtype, self.raw)), staged(self.stage, own)
        codes = f.codes.float().unflatten(1, (f.sub.shape[1], -1))
        scale, offset = keep(f.d * f.sub)[..., None], keep(f.dmin * f.low)[..., None]
        if fold_zero:
            scaled, offset = scale * codes, offset + scale * f.zero
        else:
            scaled = keep(scale * (codes - f.zero))
        return scaled.reshape(len(blocks), -1), offset.expand_as(scaled).reshape(len(blocks), -1)

    def weights(self, blocks: Tensor, qtype: str, own: torch.dtype) -> Tensor:
        return staged(self.stage, own)(torch.sub(*self.split(blocks, qtype, own)))

    def __call__(self, blocks: Tensor, qtype: str, out_dtype: torch.dtype) -> Tensor:
        return self.store(self.weights(blocks, qtype, out_dtype), out_dtype)


def reading(**changes: Callable[[Any], Any]) -> Decoder:
    """A decoder with some of a block's fields changed."""
    return Decoder(fields=lambda f: replace(f, **{name: change(getattr(f, name)) for name, change in changes.items()}))


def bytes_changed(where: slice, change: Step) -> Decoder:
    return Decoder(raw=edited(where, change))


@dataclass(frozen=True)
class Int8Blocks:
    """Quantizes activations to int8 in blocks, and gives their values again."""

    length: int = 32
    magnitude: Step = torch.abs
    levels: float = 127.0
    rounding: Step = torch.round
    codes: Step = same
    stored_scale: Step = same
    guard: Step = lambda scale: torch.where(scale == 0, 1.0, scale)

    def __call__(self, x: Tensor) -> Tensor:
        k = x.shape[1]
        blocks = pad(x, (0, -k % self.length)).unflatten(1, (-(-k // self.length), self.length))
        scale = self.magnitude(blocks).amax(-1, keepdim=True) / self.levels
        codes = self.codes(self.rounding(blocks / self.guard(scale))).clamp(-128, 127)
        return (codes * self.stored_scale(scale)).flatten(1)[:, :k]


Q8_1 = Numerics(activation_block=32, intermediates="float16")
Q8_K = Numerics(activation_block=256)
INT8 = Int8Blocks(stored_scale=to_f16)


def int8_runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each run of 32 activations, its codes and its scale, for a kernel that sums the integers."""
    runs = x.float().unflatten(1, (x.shape[1] // 32, 32))
    scale = runs.abs().amax(-1) / 127
    return runs, (runs / scale.clamp_min(TINY)[..., None]).round(), scale


@dataclass(frozen=True)
class Product(Block):
    """With `block_sums`, offsets meet the sums of 32 unquantized activations, stored through that step."""

    decoder: Decoder = field(default_factory=Decoder)
    activations: Step = same
    weights: Step = same
    block_sums: Step | None = None
    dot: Dot = plain
    store: Store = cast

    def __call__(self, x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
        values = x.float()
        if self.block_sums is None:
            weights = self.weights(self.decoder.weights(blocks, qtype, x.dtype))
            return self.store(self.dot(self.activations(values), weights), x.dtype)
        scaled, offset = self.decoder.split(blocks, qtype, x.dtype, fold_zero=True)
        sums = self.block_sums(values.unflatten(1, (x.shape[1] // 32, 32)).sum(-1))
        return self.store(self.dot(self.activations(values), scaled) - plain(sums, offset[:, ::32]), x.dtype)

    def quantizing(self, **steps: Any) -> "Product":
        """With other steps in its quantizer of activations."""
        assert isinstance(self.activations, Int8Blocks)
        return self.but(activations=replace(self.activations, **steps))


def int8(decoder: Decoder | None = None, **steps: Any) -> Product:
    return Product(decoder or Decoder(), **{"activations": INT8, **steps}).declaring(numerics=Q8_1)


def q8_k(decoder: Decoder | None = None, **steps: Any) -> Product:
    return int8(decoder, activations=Int8Blocks(256), **steps).declaring(numerics=Q8_K)
