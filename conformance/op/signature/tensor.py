"""A tensor of a signature: a dtype over named axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

Sizes: TypeAlias = Callable[[str], int | None]


@dataclass(frozen=True)
class Extent:
    """A length of `times` entries for each `per` of an axis, `plus` a few.

    Attributes:
        ragged: The last part may be short. Otherwise `per` must divide the axis.
        unit: What `per` counts, for messages.
        padded_to: The length is at least this, and what is added is not checked.
    """

    axis: str
    times: int = 1
    per: int = 1
    ragged: bool = False
    unit: str = ""
    padded_to: int = 0
    plus: int = 0

    def unpadded(self, size: int) -> int:
        return -(-size // self.per) * self.times + self.plus

    def __str__(self) -> str:
        common = math.gcd(self.times, self.per)
        times, per = self.times // common, self.per // common
        text = f"{times}·" * (times > 1) + self.axis + f"/{per}" * (per > 1)
        return (f"⌈{text}⌉" if self.ragged and per > 1 else text) + f"+{self.plus}" * bool(self.plus)


Length: TypeAlias = Extent | str | int


def split(length: Length, per: int, *, times: int = 1, ragged: bool = False, unit: str = "") -> Length:
    """`times` entries for each `per` of `length`."""
    if isinstance(length, int):
        return -(-length // per) * times
    extent = Extent(length) if isinstance(length, str) else length
    padded_to = extent.padded_to if per == 1 else 0  # blocks of several rows are not padded
    return Extent(extent.axis, extent.times * times, extent.per * per, ragged, unit, padded_to)


class Tensor:
    """Each of its `lengths` is an axis's name, an `Extent` of one, or a constant.

    Args:
        indexes: The axis whose entries its values name, as expert ids do; -1 names none.
        is_scale: Zeros in it would make another problem, not a simpler one.
        is_added: It holds zero points, offsets or a bias.
        is_packed: Each of its words holds several numbers.
        splits: The axis that its values cut into parts, as offsets do.
        layout: The `scale_layout` that it is stored in.
    """

    def __init__(
        self,
        dtype: str,
        *lengths: Length,
        indexes: str | None = None,
        is_scale: bool = False,
        is_added: bool = False,
        is_packed: bool = False,
        splits: str | None = None,
        layout: str | None = None,
    ) -> None:
        self.dtype, self.indexes, self.splits, self.layout = dtype, indexes, splits, layout
        self.is_scale, self.is_added, self.is_packed = is_scale, is_added, is_packed
        self.lengths = tuple(Extent(length) if isinstance(length, str) else length for length in lengths)
        # Those of its lengths that hang on an axis, with their places.
        self.extents = tuple((place, each) for place, each in enumerate(self.lengths) if isinstance(each, Extent))
        self._constant = math.prod(each for each in self.lengths if isinstance(each, int))

    def place_of(self, axis: str) -> int | None:
        return next((place for place, extent in self.extents if extent.axis == axis), None)

    def shape(self, sizes: Sizes = lambda axis: None, *, padded: bool = True) -> tuple[int, ...]:
        return tuple(
            each if isinstance(each, int) else max(each.unpadded(sizes(each.axis) or 0), each.padded_to * padded)
            for each in self.lengths
        )

    def elements(self, sizes: Sizes) -> int:
        """How many numbers it stands for, however they are packed. An axis that is empty or unknown counts as 1."""
        count = self._constant
        for _, extent in self.extents:
            count *= sizes(extent.axis) or 1
        return count
