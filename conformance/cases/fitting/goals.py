"""What is worth trying on any op, as shapes to aim at. Each kind of goal belongs to a profile."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from conformance.cases.case import Case
from conformance.cases.fitting.costs import LARGE, LARGEST, SMALL, cost
from conformance.cases.fitting.shapes import Aim
from conformance.cases.fitting.space import Space
from conformance.op.signature import LAYOUT_CLAIMS

_TILES = (8, 16, 32, 64, 128)
_EDGES = (2, 4, *(tile + step for tile in _TILES for step in (-1, 0, 1)))
_SOME_EDGES = (2, 7, 8, 9, 15, 17, 31, 33, 63, 65, 127, 129)
# Tokens, beside an odd number of vectors or tiles: aligned enough for a fast path, and no multiple of its next tile.
_ODD_MULTIPLES = ((130, 48), (1, 160), (24, 192), (6, 384))
_LONG_TILES = (512, 1024, 2048, 4096, 8192)
# The first is past 2^16, and also negative as a 16-bit number.
_LONG = ((3 << 15) + 3, (1 << 15) + 3, (1 << 16) + 3)
_SEQUENCES = (("after_larger", 2), ("after_larger", 35), ("same_address", 4))
_GPU_SEQUENCES = (("side_stream", 2), ("side_stream", 35), ("graph_replay", 4))
_FULL_BATCH, _MANY = 8195, 12288
_DISPATCH_TOKENS, _DISPATCH_WIDTH = (12, 48, 200, 2304), 7168
_SERVED_TOKENS = (1, 8, 16, 24, 48, 64, 96, 256, 1000, 8192)
# A race that shows in one call of 50 gets past this many with a chance of 1 in 400.
RACE_CALLS = 300


@dataclass(frozen=True)
class Goal:
    """One shape to aim at.

    Attributes:
        values: Parameters that are set whatever the others, such as a layout.
        like: Values that are kept where they are claimed.
        pattern: Else one of the op's `shape_patterns`.
        meets: How many cases it gives: one, or as many as it takes to meet each variant or value; or each
            combination, if those are few; or each scheme, which is a combination of all but dtypes and options.
        budget: The most that one of its cases may cost.
        thrifty: It takes the cheapest values, and not those that add most pairs.
        otherwise: What to aim at if this costs too much.
    """

    aim: Aim
    values: Mapping[str, Any] = field(default_factory=dict)
    like: Mapping[str, Any] = field(default_factory=dict)
    pattern: str | None = None
    meets: Literal["one", "variant", "value", "combination", "scheme"] = "one"
    budget: float = SMALL
    thrifty: bool = False
    optional: bool = False
    brief: bool = True
    otherwise: "Goal | None" = None


@dataclass(frozen=True)
class Goals:
    """`examples` are the suite's own quick cases of the op. An axis is wide unless it states a `most`."""

    space: Space
    examples: Sequence[Case]
    on_gpu: bool

    @property
    def wide(self) -> list[str]:
        return [name for name, param in self.space.axes.items() if param.most is None]

    @property
    def without_options(self) -> dict[str, None]:
        return {name: None for name, values in self.space.domains.items() if values[0] is None}

    def aim(self, sizes: Mapping[str, Any], tokens: int = 3, others: int = 33, *, down: bool = False) -> Aim:
        """`sizes`, and for the rest `tokens` and `others`. A narrow axis has a few, or a default of over 16."""
        whole = dict(sizes)
        for name, param in self.space.axes.items():
            rest = others if not param.most else min(param.default, 3, others) if param.default <= 16 else param.default
            size = whole.setdefault(name, tokens if name == self.space.op.tokens else rest if others > 2 else 2)
            if param.kind == "lengths" and not isinstance(size, tuple):
                whole[name] = (size, 2, size // 2) if size % 2 and 1 < size < _LONG_TILES[0] else (size,)
            elif param.most:
                whole[name] = min(size, param.most)
        return Aim(whole, down)

    def least(self) -> Aim:
        return self.aim(dict.fromkeys(self.space.axes, 1))

    def usual(self, pattern: str) -> Aim:
        """The shape at which the suite most often has this pattern, since a pattern may need one to show a fault."""
        own = (case for case in self.examples if case.pattern == pattern and is_plain(case))
        found = Counter(tuple(self._sizes(case).items()) for case in own).most_common(1)
        return Aim(dict(found[0][0])) if found else self.aim({}, 35, 256)

    def _sizes(self, case: Case) -> dict[str, Any]:
        sizes = {name: case.values[name] for name in self.space.axes}
        longest = max((max(size) for size in sizes.values() if isinstance(size, tuple)), default=0)
        followers = {name: value for name, value in case.values.items() if isinstance(value, tuple)}
        # Fewer keys than queries, or none, cannot be told by how many more the longest has.
        lengths = next((size for size in sizes.values() if isinstance(size, tuple)), ())
        return {
            name: value if any(map(operator.lt, value, lengths)) else max(value) - longest
            for name, value in followers.items()
        } | sizes

    def unclaimed_examples(self) -> Iterator[Goal]:
        """Each shape and pattern of the suite's that the method never meets, moved to the nearest that it claims."""
        groups: dict[object, list[Case]] = {}
        for case in self.examples:
            key = (case.pattern, *self._sizes(case).items(), case.values["layout"], case.values["repeat"])
            groups.setdefault(key, []).append(case)
        for first, *others in groups.values():
            if all(self.space.method.refusal(case.params) for case in (first, *others)) and not first.values["layout"]:
                values = {name: first.values[name] for name in ("repeat", "sampled")}
                yield Goal(
                    Aim(self._sizes(first)),
                    values,
                    first.values,
                    first.pattern,
                    budget=max(2 * cost(first), SMALL),
                    brief=False,
                )

    def least_sizes(self) -> Iterator[Goal]:
        for name, param in self.space.axes.items():
            if param.most != 1:
                yield Goal(self.aim({name: 1}), meets="value")

    def tile_edges(self) -> Iterator[Goal]:
        """256 fills every likely tile, as a path without guards needs; 257 is one past it, and 255 one short."""
        yield Goal(self.aim(dict.fromkeys(self.wide, 256)), meets="variant")
        yield Goal(self.aim(dict.fromkeys(self.wide, 257)), meets="variant")
        yield Goal(self.aim(dict.fromkeys(self.wide, 255), down=True), meets="variant")
        yield from self._ladders(_SOME_EDGES)
        for size, name in itertools.product((513, 2880, 4097), self.wide):
            yield Goal(self.aim({name: size}, 2, 8))
        for tokens, size in _ODD_MULTIPLES:
            yield Goal(self.aim({}, tokens, size))

    def _ladders(self, sizes: Sequence[int]) -> Iterator[Goal]:
        """Tokens beside whole tiles, as fast paths need; the other wide axes beside few tokens; and the narrow ones."""
        tokens = self.space.op.tokens
        others = [name for name in self.wide if name != tokens]
        for turn, size in enumerate(sizes):
            down = size + 1 in _TILES
            if tokens in self.wide:
                yield Goal(self.aim({tokens: size}, others=64 if size > 16 else 128, down=down))
            if others and (turn % 2 or tokens not in self.wide or sizes is _EDGES):
                spread = {name: sizes[(turn + 5 * place) % len(sizes)] for place, name in enumerate(others)}
                yield Goal(self.aim(spread, (1, 5, 16)[turn % 3], down=down))
        for name, size in itertools.product(self.space.axes, (7, 33, 64)):
            if name not in self.wide:
                yield Goal(self.aim({name: size}, 5, 32))

    def long_axes(self, sizes: Sequence[int] = _LONG[:1]) -> Iterator[Goal]:
        """Each axis alone, and a full batch with as many experts or heads as any model has. Without options."""
        plain = self.without_options
        for name, param in self.space.axes.items():
            if param.kind == "lengths":
                yield Goal(self.aim({name: (2,) * 300}), like=plain, budget=LARGE)
            if (param.most or 0) > 1 << 16:  # ids past 16 bits, into as small a tensor as there can be
                yield Goal(
                    self.aim({name: param.most, **self.least().sizes} | {name: param.most}),
                    like=plain,
                    budget=LARGE,
                    thrifty=True,
                )
                continue
            for size in sizes if param.kind == "count" and param.most != 1 else ():
                shorter = Goal(self.aim({name: _LONG[1]}, 11, 2), like=plain, budget=4 * LARGE, thrifty=True)
                yield replace(shorter, aim=self.aim({name: size}, 11, 2), budget=LARGE, otherwise=shorter)
        narrow = [name for name, param in self.space.axes.items() if (param.most or 0) > 1]
        if narrow and self.space.op.tokens in self.wide and (served := self.space.op.served()):
            most = {name: max(layer.get(name, 1) for layer in served) for name in narrow}
            yield Goal(self.aim(most, _FULL_BATCH, 3), like=plain, budget=LARGE, thrifty=True)
        for name, values in self.space.domains.items():
            if isinstance(values[-1], tuple):
                aim = self.aim({name: _LONG[1], **dict.fromkeys(self.space.axes, 1)})
                yield Goal(aim, like={name: values[-1]}, budget=2 * LARGE)

    def layouts(self) -> Iterator[Goal]:
        """Three rows that lie far apart have a stride of 2^31. Nineteen have a stride that fits 32 bits."""
        first = self.space.op.bind().input_tensors.get(self.space.op.laid_out[0])
        outer = [extent for place, extent in (first.extents if first else ()) if not place]
        paged = dict(zip(["page_size"], filter(None, self.space.domains.get("page_size", ())), strict=False))
        counts = {"far": (3, 19), "mixed": (19,) * (len(self.space.op.laid_out) > 1), "apart": (19,) * len(paged)}
        for layout in (name for name, claim in LAYOUT_CLAIMS.items() if claim in self.space.method.layouts):
            for rows in counts.get(layout, (19,)):
                aim = self.aim({each.axis: rows * each.per for each in outer if each.axis in self.space.axes}, rows, 64)
                yield Goal(
                    aim, {"layout": layout}, paged if layout == "apart" else {}, optional=layout == "far", brief=False
                )

    def sequences(self) -> Iterator[Goal]:
        """Streams and graphs are optional, since a method need not be one that they can hold."""
        for name, tokens in _SEQUENCES + _GPU_SEQUENCES * self.on_gpu:
            yield Goal(self.aim({}, tokens, 64), {"call_sequence": name}, optional=(name, tokens) in _GPU_SEQUENCES)

    def paths(self) -> Iterator[Goal]:
        """Products take other paths at one token and at many, and each path must stand every pattern."""
        op, method = self.space.op, self.space.method
        met = {(case.pattern, _token_class(case)) for case in self.examples if not method.refusal(case.params)}
        for pattern, tokens in itertools.product(self.space.allowed, (1, 130)):
            if op.tokens in self.wide and op.bind().flops() and (pattern, tokens) not in met:
                usual = self.usual(pattern).sizes
                size = (tokens,) if isinstance(usual[op.tokens], tuple) else tokens
                yield Goal(Aim({op.tokens: size, **usual} | {op.tokens: size}), pattern=pattern, budget=2 * SMALL)

    def occupancy(self) -> Iterator[Goal]:
        """Several waves of blocks on any GPU, with loops that go round their pipelines, so that races can strike."""
        op, p, many = self.space.op, self.space.op.bind(), self._many(_MANY)
        is_product = p.flops() > 0 and op.tokens in self.wide
        for tokens in ((1, 24, 1024) if is_product else (2048,)) if self.on_gpu and p.independent() else ():
            values = {"sampled": True, "repeat": 3}
            shorter = Goal(self.aim(many, tokens, 512), values, budget=2 * LARGE, optional=True, brief=False)
            meets: Any = "one" if tokens == 24 else "variant"
            yield replace(shorter, aim=self.aim(many, tokens, 2048), budget=LARGE, meets=meets, otherwise=shorter)

    def _many(self, width: int) -> dict[str, int]:
        """Lengths for the axes that blocks share out, but for the tokens."""
        op = self.space.op
        return {name: width if name in self.wide else 32 for name in op.bind().independent() if name != op.tokens}

    def dispatch(self) -> Iterator[Goal]:
        """A GPU library has a kernel for each scheme and class of batch. Its fastest take 16 bits, and no options."""
        op, many = self.space.op, self._many(_DISPATCH_WIDTH)
        like = {**self.without_options, **dict.fromkeys(self.space.dtypes, "bfloat16")}
        is_product = op.bind().flops() and op.tokens in self.wide and self.space.axes[op.tokens].kind == "count"
        for tokens in _DISPATCH_TOKENS if self.on_gpu and many and is_product else ():
            aim = self.aim(many, tokens, 1280)
            yield Goal(aim, {"sampled": True}, like, meets="scheme", budget=LARGE, optional=True)

    def multiples(self, least: Case) -> Iterator[Goal]:
        """Each axis in turn at a multiple of its least length, for claims so narrow that other goals fall together."""
        sizes = {name: size for name, size in self._sizes(least).items() if isinstance(size, int)}
        for factor, name in itertools.product(range(2, 24), sizes):
            yield Goal(self.aim({name: 0, **sizes} | {name: sizes[name] * factor}))

    def every_variant(self) -> Iterator[Goal]:
        """What quick tries once, for each variant."""
        for goal in itertools.chain(self._ladders(_SOME_EDGES), self.layouts(), self.sequences(), self.paths()):
            yield replace(goal, meets="variant")
        yield from self._ladders(_EDGES)
        for tokens in _SOME_EDGES if self.on_gpu and self.space.op.bind().flops() else ():  # for the widest tiles
            yield Goal(self.aim({}, tokens, 256), meets="variant", budget=2 * SMALL)
        for tile, step, name in itertools.product(_LONG_TILES, (-1, 0, 1), self.wide):
            yield Goal(self.aim({name: tile + step}, 5, 64, down=step < 0), budget=LARGE)
        yield from (
            replace(goal, budget=2 * LARGE, meets="variant", thrifty=False, otherwise=None)
            for goal in self.long_axes(_LONG[1:])
        )

    def races(self) -> Iterator[Goal]:
        for tokens in (1, 3):
            yield Goal(self.aim({}, tokens, 256), {"repeat": RACE_CALLS}, brief=False)

    def models(self) -> Iterator[Goal]:
        """A layer is taken if it adds a class of length to a number of tokens, or else a length that none has had."""
        op, met = self.space.op, set[object]()
        layers = [
            layer for layer in {tuple(each.items()): each for each in op.served()}.values() if self._is_cheap(layer)
        ]
        is_product = op.bind().flops() > 0
        counts = (
            _SERVED_TOKENS[:: 1 if is_product else 3]
            if layers and op.tokens in self.wide and op.tokens not in layers[0]
            else (1,)
        )

        def adding(layer: Mapping[str, int], tokens: int, features: set[object]) -> Iterator[Goal]:
            if not features <= met:
                met.update(features, layer.items())
                yield Goal(self.aim(layer, tokens), {"sampled": True}, layer, budget=LARGEST, optional=True)

        for count, layer in itertools.product(counts, layers):
            for goal in adding(layer, count, {(count, each) for each in _classes(layer, self.on_gpu and is_product)}):
                yield replace(goal, meets="combination") if self.on_gpu and is_product else goal
        for layer, count in zip(layers, itertools.cycle(counts)):
            yield from adding(layer, count, set(layer.items()))

    def _is_cheap(self, layer: Mapping[str, int]) -> bool:
        op = self.space.op
        p = op.bind({**self.aim(layer).sizes, "sampled": True})
        return cost(Case(op.name, vars(p), next(iter(op.patterns)), optional=True)) <= LARGEST


def _classes(layer: Mapping[str, int], with_tiles: bool) -> Iterator[object]:
    """What a library's choice of kernel hangs on: each length's size, and the tiles that it fills."""
    for name, size in layer.items():
        yield name, sum(size >= edge for edge in (16, 1536, 8192))
        if with_tiles:
            yield name, "by", min(max(math.gcd(size, 256), 64), 256)


def _token_class(case: Case) -> int:
    """1 for one token, 130 for a tile of them or more, and 0 otherwise."""
    size = case.values.get(case.op.tokens) or 0
    most = max(size) if isinstance(size, tuple) else size
    return 130 if most >= 64 else int(most == 1)


def is_plain(case: Case) -> bool:
    """It has elements, and none of the parameters that every op has is set."""
    return all(case.values[param.name] is None for param in case.op.common) and 0 not in case.values.values()


# Each kind's profile and goals. Pairs have none, as their cases follow from what the others leave out.
KINDS: Mapping[str, tuple[str, Callable[[Goals], Iterable[Goal]]]] = {
    "examples": ("quick", Goals.unclaimed_examples),
    "least": ("quick", Goals.least_sizes),
    "edges": ("quick", Goals.tile_edges),
    "long": ("quick", Goals.long_axes),
    "layouts": ("quick", Goals.layouts),
    "sequences": ("quick", Goals.sequences),
    "paths": ("quick", Goals.paths),
    "pairs": ("quick", lambda goals: ()),
    "occupancy": ("quick", Goals.occupancy),
    "dispatch": ("quick", Goals.dispatch),
    "variants": ("standard", Goals.every_variant),
    "all_pairs": ("standard", lambda goals: ()),
    "races": ("standard", Goals.races),
    "models": ("standard", Goals.models),
}
