"""A large problem as shuffled copies of a small one, which the float64 judge can afford.

Tokens, rows of weights, heads and experts do not affect each other, so a problem that repeats them has results that
repeat too. The kernel runs at full size, and reduced axes such as K are never shortened.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from conformance.cases.case import Case
from conformance.cases.inputs import build_problems
from conformance.formats import Array
from conformance.op.base import Problem
from conformance.op.params import Params

_ELEMENTS, _TOKENS, _EXPERTS, _HEADS = 1 << 20, 128, 8, 2
_SCALE_BLOCK, _AWQ_WORD = 128, 8
_ROW_BY_ROW = (
    *("fp8_quant", "fp8_dequant", "fp8_to_fnuz", "int8_quant", "int4_quant", "int4_dequant"),
    *("mx_quant", "mx_dequant", "mx_qdq", "nvfp4_quant", "nvfp4_dequant"),
)
_PER_TOKEN = ("x", "a", "a_scale", "a_zero", "topk_weights", "topk_ids")
_PER_WEIGHT_ROW = ("b", "b_scale", "weight", "scale", "bias", "blocks")
_PER_EXPERT = ("weight", "scales", "zeros", "w13", "w13_scales", "w13_zeros", "w2", "w2_scales", "w2_zeros")


@dataclass(frozen=True)
class Axis:
    """A parameter along which a problem may be repeated. A tensor whose length there is 1 is shared by all copies.

    Attributes:
        enough: About how long the sample is.
        arguments: Where the axis lies in the arguments that have it.
        output: Where it lies in the outputs, if they have it.
        unit: How many entries stay together, as they do under one block scale.
        ids: The argument whose values name entries of this axis.
    """

    parameter: str
    enough: int
    arguments: Mapping[str, int]
    output: int | None
    unit: int = 1
    ids: str | None = None


@dataclass(frozen=True)
class Repetition:
    """Unit i of the full axis is unit `order[i] % units` of the sample, in copy `order[i] // units`."""

    axis: Axis
    units: int
    order: Array

    @property
    def copies(self) -> int:
        return len(self.order) // self.units


@dataclass(frozen=True)
class Sample:
    problem: Problem
    repetitions: tuple[Repetition, ...]


def _axes(op: str, p: Params) -> Iterator[Axis]:
    in_blocks = getattr(p, "granularity", None) == "block"
    if op in _ROW_BY_ROW and not getattr(p, "pad_rows_to", None):
        names = dict.fromkeys(("x", "q", "packed", "scale", "zero_point"), 0)
        yield Axis("m", _ELEMENTS // p.k, names, 0, p.group_size if in_blocks else 1)
    if op in ("gguf_dequant", "gguf_matvec", "gguf_matmul", "scaled_mm", "fp8_weight_matmul", "mx_matmul"):
        output = 0 if op == "gguf_dequant" else 1
        yield Axis("n", _ELEMENTS // p.k, dict.fromkeys(_PER_WEIGHT_ROW, 0), output, _SCALE_BLOCK if in_blocks else 1)
    if op in ("awq_dequant", "awq_matmul"):
        yield Axis("n", _ELEMENTS // p.k, dict.fromkeys(("weight", "scales", "zeros"), 1), 1, _AWQ_WORD)
    if op.endswith(("_matmul", "_mm", "_moe")):
        yield Axis("m", _TOKENS, dict.fromkeys(_PER_TOKEN, 0), 0)
    if op in ("awq_expert_matmul", "awq_moe") and not getattr(p, "expert_map", None):
        yield Axis("experts", max(_EXPERTS, p.topk), dict.fromkeys(_PER_EXPERT, 0), None, ids="topk_ids")
    if op in ("mla_prefill", "attention_merge"):
        yield Axis("heads", _HEADS, dict.fromkeys(("q", "k", "v", "out_a", "lse_a", "out_b", "lse_b"), 1), 1)


def _units(axis: Axis, length: int) -> int | None:
    """The sample's length in units: the least that is enough and divides the axis. None if that is all of it."""
    whole, ragged = divmod(length, axis.unit)
    least = max(-(-axis.enough // axis.unit), 2)
    return None if ragged else next((units for units in range(least, whole // 2 + 1) if whole % units == 0), None)


def shortened(case: Case) -> tuple[Case, list[tuple[Axis, int]]]:
    """The case that is judged, and its length in units along each axis on which it is shorter."""
    if case.source is not None or case.values.get("layout"):
        return case, []
    lengths = [(axis, _units(axis, case.values[axis.parameter])) for axis in _axes(case.op_name, case.params)]
    short = [(axis, units) for axis, units in lengths if units is not None]
    return replace(case, values={**case.values, **{axis.parameter: units * axis.unit for axis, units in short}}), short


def build_sample(case: Case, seed: int) -> Sample:
    """Of a case with several calls, the first is taken."""
    small, short = shortened(case)
    rng = case.rng(seed)
    repetitions = (
        Repetition(axis, units, rng.permutation(case.values[axis.parameter] // axis.unit)) for axis, units in short
    )
    return Sample(build_problems(small, seed)[0], tuple(repetitions))
