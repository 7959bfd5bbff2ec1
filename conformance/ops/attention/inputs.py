"""Input patterns for attention. A 16-bit value stays within 224, so that every FP8 format holds it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from conformance.formats import Array, store
from conformance.op import Rng
from conformance.ops import data


@dataclass(frozen=True)
class Batch:
    """The shapes of a case, and where each query stands among the keys. No value is to exceed `greatest`."""

    lengths: Sequence[int]
    key_lengths: Sequence[int]
    heads: int
    kv_heads: int
    qk_size: int
    v_size: int
    greatest: float
    window: int | None = None
    causal: bool = True

    @cached_property
    def cu_q(self) -> Array:
        return np.cumsum([0, *self.lengths], dtype=np.int32)

    @cached_property
    def cu_k(self) -> Array:
        return np.cumsum([0, *self.key_lengths], dtype=np.int32)

    @property
    def q(self) -> tuple[int, int, int]:
        return int(self.cu_q[-1]), self.heads, self.qk_size

    @property
    def k(self) -> tuple[int, int, int]:
        return int(self.cu_k[-1]), self.kv_heads, self.qk_size

    @property
    def v(self) -> tuple[int, int, int]:
        return int(self.cu_k[-1]), self.kv_heads, self.v_size

    @property
    def first_key(self) -> Array:
        first = np.minimum(np.repeat(self.cu_k[:-1], self.lengths), self.last_key)
        return np.maximum(first, self.last_key + 1 - self.window) if self.window else first

    @property
    def last_key(self) -> Array:
        """A query without keys has another's."""
        if not self.causal:
            return np.repeat(self.cu_k[1:] - 1, self.lengths)
        return np.arange(self.cu_q[-1]) + np.repeat(self.cu_k[1:] - self.cu_q[1:], self.lengths)


# q, k and v, and the factor of `q @ k.T` in the logits if the pattern needs its own.
_Operands = tuple[Array, Array, Array, float | None]
Operands = Callable[[Batch, Rng], _Operands]


def _normal(batch: Batch, rng: Rng) -> _Operands:
    return rng.standard_normal(batch.q), rng.standard_normal(batch.k), rng.standard_normal(batch.v), None


def _outliers(batch: Batch, rng: Rng) -> _Operands:
    """Peaked attention, over values with heavy tails and loud channels."""
    q = rng.standard_normal(batch.q) * rng.uniform(1, 4, (*batch.q[:2], 1))
    return q, rng.standard_normal(batch.k), data.heavy_tailed(rng, batch.v) / 4, None


def _indicator(batch: Batch, rng: Rng) -> _Operands:
    """Equal weights, and values that mark their key: each output counts the keys that its query sees."""
    keys, heads, size = np.arange(batch.v[0])[:, None, None], np.arange(batch.v[1])[:, None], batch.v_size
    v = (np.arange(size) == (keys + 7 * heads) % size) * (1.0 + (keys // size + heads) % 3)
    return np.zeros(batch.q), rng.standard_normal(batch.k), v, None


def _positive(batch: Batch, rng: Rng) -> _Operands:
    """Equal weights on large values of one sign, whose sum a narrow accumulator loses or overflows."""
    return np.zeros(batch.q), rng.standard_normal(batch.k), batch.greatest * rng.uniform(0.4, 1, batch.v), None


def _needle(batch: Batch, rng: Rng) -> _Operands:
    """Each query matches one key that it sees, by a logit over 100, and better still the two just out of its sight."""
    k, heads = data.signs(rng, batch.k), np.arange(batch.heads)
    own = heads // (batch.heads // batch.kv_heads)
    first, last = batch.first_key[:, None], batch.last_key[:, None]
    anywhere = first + (rng.random(batch.q[:2]) * (last - first + 1)).astype(int)
    target = np.choose(rng.integers(0, 4, batch.q[:2]), [last, first, anywhere, anywhere])
    before, after = (k.take(beside[:, 0], axis=0, mode="wrap")[:, own] for beside in (first - 1, last + 1))
    q = 8 * (k[target, own] + 2 * np.where(heads[:, None] % 2, before, after))
    return q, k, rng.standard_normal(batch.v), batch.qk_size**-0.5


def _ladder(batch: Batch, rng: Rng) -> _Operands:
    """Logits in multiples of ln 2, from one channel of q after another, so that all weights are powers of two.

    In every other channel a factor of 64 is moved from q to k, which leaves q no room to be scaled in FP8.
    """
    rows = batch.q[0] * batch.q[1]
    moved = np.resize([1.0, 64.0 if batch.greatest >= 192 else 32.0], batch.qk_size)
    q = data.one_hot((rows, batch.qk_size), data.signs(rng, rows)).reshape(batch.q)
    return q / moved, rng.integers(-3, 4, batch.k) * moved, data.small_integers(rng, batch.v, 8), math.log(2)


def _ramp(batch: Batch, rng: Rng) -> _Operands:
    """Weights that double every 64 keys, or in odd heads halve, so that a running maximum moves in every tile."""
    q, k, v, _ = _indicator(batch, rng)
    q[..., 0] = np.resize([1, -1], batch.q[1])
    k[..., 0] = (np.arange(len(k)) // 64 % 16)[:, None]
    return q, k, v, math.log(2)


def _sink(batch: Batch, rng: Rng) -> _Operands:
    """One logit stands 7 above all the others, which together still outweigh it."""
    q, k = np.zeros(batch.q), np.zeros(batch.k)
    q[..., 0] = 1
    k[np.unique(batch.first_key), :, 0] = 7
    v = rng.uniform(0.5, 1.5, batch.v)
    v[np.unique(batch.first_key)] *= -1
    return q, k, v, 1.0


def _shifted(batch: Batch, rng: Rng) -> _Operands:
    """Ladders around ±220 and ±1770: the exponential needs the peak taken off, and 16 bits lose the rungs."""
    q, k, v, scale = _ladder(batch, rng)
    q[..., 0], k[..., 0] = rng.choice([-160, -20, 20, 160], batch.q[:2]), 16
    return q, k, v, scale


def _steep(batch: Batch, rng: Rng, channels: int = 1) -> _Operands:
    """Equal logits of -16384, but for +16384 at each sequence's last key.

    A mask of -10,000 lets that key through, whether it is added to a logit or takes its place. The distance between
    the two still fits float16 in base 2. More `channels` multiply the logits.
    """
    q, k = np.zeros(batch.q), np.zeros(batch.k)
    v = np.broadcast_to(data.small_integers(rng, batch.v[1:], 8), batch.v).copy()
    last = np.unique(batch.last_key[batch.cu_q[1:][np.diff(batch.cu_q) > 0] - 1])
    q[..., -channels:], k[..., -channels:] = 128, -128
    k[last] *= -1
    v[last] *= -1
    return q, k, v, 1.0


def sink_logits(rng: Rng, heads: int) -> Array:
    """Numbers that bfloat16 holds. They outweigh a few keys, or hundreds; one is too great to exponentiate."""
    return store(np.resize([4.5, 1.5, 6.0, -1.0, 3.0, 96.0], heads) + rng.integers(0, 3, heads) / 2, "float32")


OPERANDS: Mapping[str, Operands] = {
    "normal": _normal,
    "outliers": _outliers,
    "indicator": _indicator,
    "positive": _positive,
    "needle": _needle,
    "ladder": _ladder,
    "ramp": _ramp,
    "sink": _sink,
    "shifted": _shifted,
    "steep": _steep,
    "steeper": partial(_steep, channels=8),
}
DENSE = ("normal", "outliers")
