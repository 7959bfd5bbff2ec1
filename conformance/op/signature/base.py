"""An op's signature: its parameters, its tensors over named axes, its rules and its work."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self, TypeAlias

from conformance.errors import InputError
from conformance.op.calls import Arguments
from conformance.op.signature.params import Param
from conformance.op.signature.tensor import Extent, Tensor

# By name: a tensor, the type of a plain value that the input pattern makes, or None for one that is left out.
Tensors: TypeAlias = Mapping[str, Tensor | type | None]
# The parameter to blame, and what is wrong.
Objections: TypeAlias = Iterator[tuple[str, str]]

# A sample of about this many elements shows what a larger tensor would.
SAMPLE_ELEMENTS = 1 << 18


class Signature:
    """The class declares the parameters, as typed fields. An instance holds one case's values.

    In an id, a class's new fields stand before those of its last base, its family; or after them under `append=True`.
    A value that is left to a case's own tensors is None until those are read.

    Attributes:
        first: Fields that stand before all others.
        switches: For each optional argument, the parameter that sets it, unless the two share a name.
        in_place: The arguments that the kernel writes. They are judged as outputs, after those that it returns.
        aliases: Further names for `where`, each with the attribute that it stands for.
    """

    fields: ClassVar[Mapping[str, Param]] = {}
    first: ClassVar[tuple[str, ...]] = ()
    switches: ClassVar[Mapping[str, str]] = {}
    in_place: ClassVar[tuple[str, ...]] = ()
    aliases: ClassVar[Mapping[str, str]] = {}
    _shaping: ClassVar[tuple[str, ...]] = ()

    layout: str | None = None
    repeat: int | None = None
    call_sequence: str | None = None
    sampled: bool | None = None

    def __init_subclass__(cls, append: bool = False) -> None:
        *mixed_in, family = (getattr(base, "fields", {}) for base in cls.__bases__)
        own = {name: value.named(name) for name, value in vars(cls).items() if isinstance(value, Param)}
        for name in own.keys() & vars(Signature).keys():
            raise InputError(f"{cls.__name__}: a parameter cannot be named {name}")
        fields = ChainMap(own, *mixed_in, family)
        new = [name for name in own if name not in family]
        order = [*itertools.chain(*mixed_in), *((*family, *new) if append else (*new, *family))]
        cls.fields = {name: fields[name] for name in (*cls.first, *order)}
        # Ours name their axes and never read their lengths, so cases that differ in those alone share their tensors.
        is_ours = cls.__module__.startswith("conformance.ops.")
        cls._shaping = tuple(
            name for name, param in cls.fields.items() if is_ours and not (param.from_source and param.kind == "count")
        )

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def changed(self, **values: Any) -> Self:
        return type(self)(**vars(self) | values)

    def stated(self) -> dict[str, Any]:
        """The parameters' values, without what a case's own tensors have added to them."""
        return {name: value for name, value in vars(self).items() if name in self.fields or hasattr(Signature, name)}

    def fill_in(self) -> None:
        """Give the defaults to the values that a case's own tensors have left open."""
        vars(self).update({name: param.default for name, param in self.fields.items() if getattr(self, name) is None})

    def inputs(self) -> Tensors:
        """The arguments that are no parameters. Every name is listed, whatever the values."""
        return {}

    def outputs(self) -> Tensors:
        """What the kernel returns, in order."""
        return {}

    def rules(self) -> Objections:
        """Values that do not go together. What must divide an axis follows from the tensors."""
        return iter(())

    def flops(self) -> int:
        """Two for each multiply-add of a matrix product, and none for an op without one."""
        return 0

    def independent(self) -> Mapping[str, int]:
        """The axes whose entries do not affect each other, each with a length that is enough for a sample."""
        return {}

    def costed(self) -> Self:
        """Sizes that stand for its work, if parts of its tensors are only copied."""
        return self

    def is_exclusive(self, name: str) -> bool:
        """Whether a claim on a parameter must list None to cover this case, which leaves it unset."""
        return self.fields[name].exclusive

    # The rest follows from those.

    @property
    def output_dtype(self) -> str:
        """`out_dtype` for an op that has it, and otherwise `dtype`."""
        return str(vars(self).get("out_dtype") or vars(self)["dtype"])

    @property
    def has_padding(self) -> bool:
        """Whether parts of the outputs are free, which `Op.judged` leaves out."""
        return False

    @property
    def _declared(self) -> _Declared:
        values, kind = vars(self), type(self)
        names = self._shaping or tuple(values)
        return _declare(kind, names, *map(values.get, names)) if self.fields else _Declared({}, {}, {})  # type: ignore[arg-type]

    @property
    def input_tensors(self) -> Mapping[str, Tensor]:
        return self._declared.given

    @property
    def output_tensors(self) -> Mapping[str, Tensor]:
        return self._declared.returned

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self._declared.tensors

    def arguments(self) -> dict[str, Any]:
        """All of a call's arguments: those of `inputs`, and the values of the plain ones."""
        plain = {name: getattr(self, name) for name, param in self.fields.items() if param.argument}
        return {**self._declared.inputs, **plain}

    def size_of(self, axis: str) -> int | None:
        return getattr(self, axis, None)

    def is_set(self, name: str) -> bool:
        """For a flag that only some ops of a family have."""
        return vars(self).get(name) is not None

    def extents_of(self, axis: str) -> list[Extent]:
        return self._declared.extents.get(axis, [])

    def units(self) -> dict[str, int]:
        """The coarsest part of each axis."""
        return {axis: extents[-1].per for axis, extents in self._declared.extents.items()}

    def multiple_of(self, axis: str) -> int:
        """What must divide an axis."""
        return math.lcm(*(extent.per for extent in self.extents_of(axis) if not extent.ragged))

    def unit_of(self, axis: str) -> int:
        """How many neighbours along an axis share a scale or a word."""
        return math.lcm(*(extent.per for extent in self.extents_of(axis)))

    def indivisible(self) -> Objections:
        whole = (each for own in self._declared.extents.values() for each in own if each.per > 1 and not each.ragged)
        broken = {each.axis: each for each in whole if (self.size_of(each.axis) or 0) % each.per}
        for axis, extent in sorted(broken.items(), key=lambda pair: pair[1].per):
            size, multiple = getattr(self, axis), self.multiple_of(axis)
            nearest = max(round(size / multiple), 1) * multiple
            yield axis, f"{axis} = {size} is no multiple of {extent.unit or extent.per}; the nearest is {nearest}"

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        """Each axis's length, from the largest argument that has it. Raises `KeyError` if there is none."""
        found: dict[str, list[tuple[int, int]]] = {}
        for name, tensor in self.input_tensors.items():
            shape = getattr(arguments.get(name), "shape", ())
            for place, extent in tensor.extents if len(shape) == len(tensor.lengths) else ():
                if not (extent.padded_to or extent.plus) and (extent.per == 1 or not extent.ragged):
                    length = shape[place] // extent.times * extent.per
                    found.setdefault(extent.axis, []).append((math.prod(shape), length))
        axes = (name for name, param in self.fields.items() if param.kind == "count" and param.from_source)
        return {axis: max(found[axis], key=lambda pair: pair[0])[1] for axis in axes}


@dataclass(frozen=True)
class _Declared:
    """A signature's inputs, the tensors among them, and all output tensors."""

    inputs: Tensors
    given: Mapping[str, Tensor]
    returned: Mapping[str, Tensor]

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.given.values(), *self.returned.values()

    @cached_property
    def extents(self) -> Mapping[str, list[Extent]]:
        """The distinct ones of each axis, those with the finest parts first."""
        found: dict[str, list[Extent]] = {}
        for extent in sorted(dict.fromkeys(e for t in self.tensors for _, e in t.extents), key=lambda each: each.per):
            found.setdefault(extent.axis, []).append(extent)
        return found


@lru_cache(maxsize=1 << 13)
def _declare(kind: type[Signature], names: tuple[str, ...], *values: Any) -> _Declared:
    """Other parameters are unset. A format that is not yet known is the default."""
    p = kind(**dict.fromkeys(kind.fields) | dict(zip(names, values, strict=True)))
    for name, param in kind.fields.items():
        if param.kind == "choice" and getattr(p, name) is None:
            setattr(p, name, param.default)
    inputs = p.inputs()
    outputs = {**p.outputs(), **{name: inputs[name] for name in kind.in_place if inputs[name]}}
    given, returned = ({k: v for k, v in each.items() if isinstance(v, Tensor)} for each in (inputs, outputs))
    return _Declared(inputs, given, returned)
