"""The FP8 quantizer: the faults of its scales, indices and memory."""

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.quantize.fp8 import FLOORED, NO_OPTIONS, VLLM_FLOOR, shelf
from conformance.selfcheck.kernels import indexing as ix
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.steps import put
from conformance.selfcheck.shelf import Run


def second_greatest(x: Tensor) -> Tensor:
    """Takes a value that stands eight times over all the others in its row for an outlier."""
    size = x.abs()
    return size if x.shape[-1] < 2 else size.minimum(8 * size.topk(2).values[..., 1:])


def last_scale_from_neighbour(scale: Tensor) -> Tensor:
    return put(scale, (-1, -1), scale[-1, -2]) if len(scale) and scale.shape[1] > 2 else scale


def first_elements(count: int) -> s.Step:
    """A reduction with a capped grid and no loop."""
    return lambda x: put(x.abs().flatten(), slice(count, None), 0).view(x.shape)


def half_a_wave(x: Tensor) -> Tensor:
    """A reduction written for 32 lanes, on a wave of 64 that each hold eight elements."""
    return x.abs() * (torch.arange(x.shape[-1]) % 512 < 256)


def amax_of_rows_and_slack(x: Tensor) -> Tensor:
    """A last vector load that runs past the tensor, reduced by `fmax`."""
    excess = w.beyond(x, -x.numel() % 8).abs().nan_to_num(0.0)
    return excess.max() if len(excess) else torch.tensor(0.0)


def reads_past_the_end(x: Tensor, format: str, granularity: str) -> tuple[Tensor, Tensor]:
    kernel = Fp8Quant(amax=lambda amax: torch.fmax(amax, amax_of_rows_and_slack(x)))
    return kernel(x, format, granularity, None, None, None, None)


def never_reset() -> Run:
    """The tensor's amax is gathered by an atomic maximum into a buffer that is cleared only once."""
    greatest = torch.zeros(1, 1)
    return Fp8Quant(amax=lambda amax: greatest.copy_(greatest.fmax(amax)).clone())


faulty = shelf.of_kind("scale")
faulty("amax_without_abs", "amax", Fp8Quant(magnitude=torch.relu), granularity=["tensor"])
faulty(
    "amax_without_tail",
    "amax",
    Fp8Quant(magnitude=lambda x: s.without_tail(8)(x.abs())),
    granularity=["token"],
    format=["e4m3fn"],
)
faulty(
    "amax_of_first_1024", "amax", Fp8Quant(magnitude=s.abs_without(1024)), granularity=["token"], where="k % 128 == 0"
)
faulty(
    "amax_without_last_row",
    "amax",
    Fp8Quant(magnitude=lambda x: put(x.abs(), slice(max(len(x) - 1, 32), None), 0)),
    granularity=["block"],
)
faulty("epsilon_added", "floor on|small|amax", Fp8Quant(amax=lambda amax: amax + 1e-10))
faulty("undeclared_floor", "floor on", FLOORED, granularity=["token"], dtype=["float16"])
faulty(
    "power_of_two_scale",
    "power of two",
    Fp8Quant(scale_of=lambda amax, most: (amax / most).log2().ceil().exp2()),
    granularity=["group"],
    numerics=BFLOAT,
)
faulty(
    "lane_31",
    "amax",
    Fp8Quant(magnitude=s.abs_without(31, 32)),
    granularity=["group"],
    group_size=[128],
    format=["e4m3fnuz"],
    dtype=["bfloat16"],
    where="k % 128 == 0",
)
faulty(
    "static_scale_floored",
    "only where|row",
    Fp8Quant(applied=lambda scale: scale.clamp_min(1e-4)),
    granularity=["tensor"],
    dtype=["bfloat16"],
    format=["e4m3fn"],
    numerics=Numerics(min_scale=1e-4),
)
faulty(
    "maximum_of_447",
    "scale is",
    Fp8Quant(limit=lambda _: 447.0),
    format=["e4m3fn"],
    granularity=["tensor"],
    dtype=["float32"],
)
faulty(
    "floor_on_amax",
    "only where amax|scale is",
    Fp8Quant(amax=lambda amax: amax.clamp_min(1e-6)),
    numerics=Numerics(min_scale=1e-6),
    granularity=["group"],
    format=["e5m2"],
)
faulty(
    "bound_as_a_floor_too",
    "scale",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp(bound / 448, bound)),
    granularity=["token"],
)
faulty(
    "floor_before_the_division",
    "floor",
    Fp8Quant(amax=lambda amax: amax.clamp_min(VLLM_FLOOR)),
    numerics=Numerics(min_scale=VLLM_FLOOR),
    granularity=["token"],
)
faulty("outliers_clipped", "out of amax", Fp8Quant(magnitude=second_greatest), granularity=["token"])
faulty(
    "scale_capped_at_one",
    "scale",
    Fp8Quant(scale_of=lambda amax, most: (amax / most).clamp_max(1)),
    granularity=["block"],
)
faulty(
    "epsilon_in_the_divisor",
    "amax|magnitude",
    Fp8Quant(applied=lambda scale: scale + 1e-8),
    format=["e4m3fnuz"],
    granularity=["tensor"],
)
faulty(
    "scale_shared_by_two_rows",
    "rows 1 mod 2|scale",
    Fp8Quant(applied=ix.evens(0)),
    granularity=["token"],
    format=["e5m2fnuz"],
)
faulty("margin_on_amax", "scale is", Fp8Quant(amax=lambda amax: amax * (1 + 2.0**-16)), granularity=["tensor"])

faulty = shelf.of_kind("factor")
faulty("bound_ignored", "scale_ub", Fp8Quant(bounded=lambda amax, _: amax))
faulty(
    "bound_on_scale",
    "scale_ub",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp_max(bound * 448)),
    format=["e4m3fn"],
    granularity=["token"],
)
faulty("static_scale_ignored", "static scale", w.given(Fp8Quant(), scale=lambda _: None), granularity=["block"])
faulty(
    "bound_in_groups",
    "scale_ub",
    w.given(Fp8Quant(), scale_ub=lambda _: None),
    granularity=["group"],
    format=["e4m3fnuz"],
    dtype=["bfloat16"],
)
faulty("scale_of_even_group", "amax|column", Fp8Quant(applied=ix.evens(1)), granularity=["group"], group_size=[64])
faulty(
    "scale_of_row_0",
    "row",
    Fp8Quant(applied=lambda scale: scale[:1].expand_as(scale)),
    granularity=["token"],
    dtype=["float32"],
    where="m > 8",
)
faulty(
    "bound_in_16_bits",
    "scale_ub|scale is",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp_max(s.scalar_in_bfloat16(bound))),
)
faulty(
    "bound_ignored_in_blocks",
    "scale_ub",
    w.only_if(lambda a: a["granularity"] == "block", w.given(Fp8Quant(), scale_ub=lambda _: None), Fp8Quant()),
)
faulty(
    "static_scale_returned_inverted",
    "reciprocal",
    w.only_if(lambda a: a["scale"] is not None, w.then(Fp8Quant(), torch.reciprocal, 1), Fp8Quant()),
    granularity=["group"],
)

faulty = shelf.of_kind("packing")
faulty(
    "scales_column_major",
    "transposed",
    w.then(Fp8Quant(), ix.transposed_in_place, output=1),
    granularity=["block"],
    dtype=["float16"],
    format=["e4m3fnuz"],
)

faulty = shelf.of_kind("tails")
faulty("last_group_scale", "last .*(columns|row)", Fp8Quant(applied=last_scale_from_neighbour), granularity=["group"])
faulty(
    "tail_unwritten",
    says.UNWRITTEN,
    w.then(Fp8Quant(), w.unwritten_tail(1, 16)),
    granularity=["group"],
    dtype=["float32"],
)
faulty("row_128", "row 128", w.given(Fp8Quant(), x=ix.repeated(0, 128)), granularity=["token"], format=["e5m2"])
faulty(
    "tail_rounds_down",
    "last \\d+ columns|truncates",
    Fp8Quant(
        rounding=lambda t: put(
            t.round(), (..., slice(s.whole(t.shape[-1], 4), None)), t[..., s.whole(t.shape[-1], 4) :].trunc()
        )
    ),
    format=["e5m2fnuz"],
    granularity=["token"],
)
faulty("amax_of_a_capped_grid", "out of amax", Fp8Quant(magnitude=first_elements(1 << 16)), granularity=["tensor"])
faulty(
    "padding_counts_as_ones",
    "floor",
    w.only_if(lambda a: (a["pad_rows_to"] or 0) > len(a["x"]), Fp8Quant(amax=lambda x: x.clamp_min(1)), Fp8Quant()),
)
faulty("amax_of_half_a_wave", "out of amax", Fp8Quant(magnitude=half_a_wave), granularity=["token"])
faulty(
    "last_group_takes_the_one_before",
    "last \\d+ columns",
    Fp8Quant(applied=ix.repeated(1, -1)),
    granularity=["group"],
    format=["e5m2"],
    dtype=["float32"],
)
faulty(
    "padding_before_the_rows",
    "row",
    w.then(Fp8Quant(), lambda q: q.view(torch.uint8).roll(int(len(q) == 17), 0).view(q.dtype)),
    granularity=["token"],
    where="m < 17",
)
faulty(
    "last_column_stale",
    says.UNWRITTEN,
    w.then(Fp8Quant(), w.unwritten_tail(1, 2)),
    format=["e4m3fnuz"],
    granularity=["block"],
    dtype=["bfloat16"],
)
faulty(
    "amax_of_every_other",
    "out of amax",
    Fp8Quant(magnitude=s.abs_without(1, 2)),
    granularity=["group"],
    dtype=["float32"],
)

faulty = shelf.of_kind("index")
faulty("rows_stop_at_1023", "last \\d+ scale rows", w.given(Fp8Quant(), x=ix.clamped(0, 1023)), granularity=["token"])
faulty(
    "32_bit_index",
    "32-bit index",
    w.wrapping(Fp8Quant(), "x", 7168),
    profile="full",
    granularity=["token"],
    where="k == 7168",
    without=["scale", "pad_rows_to"],
    format=["e4m3fn"],
)

faulty = shelf.of_kind("strides")
faulty("inner_stride", says.LAYOUT, w.given(Fp8Quant(), x=w.as_if_unit_stride), granularity=["block"])
faulty("unaligned", says.LAYOUT, w.given(Fp8Quant(), x=w.aligned_down), dtype=["bfloat16"], without=NO_OPTIONS)
faulty("square_scales_transposed", "transposed", w.then(Fp8Quant(), ix.square_transposed, 1), granularity=["block"])

faulty = shelf.of_kind("memory")
faulty("reads_past_the_end", says.STALE, reads_past_the_end, granularity=["tensor"])
faulty("overrun", says.OVERRUN, w.then(Fp8Quant(), w.overrunning(16)), format=["e4m3fn"])
faulty("amax_never_reset", "scale", never_reset(), granularity=["tensor"])
