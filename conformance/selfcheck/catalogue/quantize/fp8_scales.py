"""The FP8 quantizer: the faults of its scales, indices and memory."""

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.kit import Numerics, ix, put, s, says, w
from conformance.selfcheck.catalogue.quantize.fp8 import FLOORED, NO_OPTIONS, VLLM_FLOOR, shelf
from conformance.selfcheck.kernels.fp8 import Fp8Quant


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


def truncated_tail(t: Tensor) -> Tensor:
    return s.edited(slice(s.whole(t.shape[-1], 4), None), torch.trunc)(t).round()


def never_reset() -> Fp8Quant:
    """The tensor's amax is gathered by an atomic maximum into a buffer that is cleared only once."""
    greatest = torch.zeros(1, 1)
    return Fp8Quant(amax=lambda amax: greatest.copy_(greatest.fmax(amax)).clone())


faulty = shelf.of_kind("scale")
faulty("amax_without_abs", says.SIGNED_AMAX, Fp8Quant(magnitude=torch.relu), on="tensor")
faulty(
    "amax_without_tail",
    "leaves the last 3 columns out of amax",
    Fp8Quant(magnitude=lambda x: s.without_tail(8)(x.abs())),
    on="e4m3fn token",
)
faulty(
    "amax_of_first_1024", says.PARTIAL_AMAX, Fp8Quant(magnitude=s.abs_without(1024)), on="token", where="k % 128 == 0"
)
faulty(
    "amax_without_last_row",
    says.PARTIAL_AMAX,
    Fp8Quant(magnitude=lambda x: put(x.abs(), slice(max(len(x) - 1, 32), None), 0)),
    on="block",
)
faulty("epsilon_added", "adds an epsilon to amax", Fp8Quant(amax=lambda amax: amax + 1e-10))
faulty(
    "undeclared_floor",
    r"floors the scale at 4\.3",
    FLOORED,
    on="token float16",
    legal_under=Numerics(min_scale=VLLM_FLOOR),
)
faulty(
    "power_of_two_scale",
    "rounds the scale up to a power of two",
    Fp8Quant(scale_of=lambda amax, most: (amax / most).log2().ceil().exp2()),
    on="group",
    numerics=BFLOAT,
)
faulty(
    "lane_31",
    says.PARTIAL_AMAX,
    Fp8Quant(magnitude=s.abs_without(31, 32)),
    on="e4m3fnuz group bfloat16",
    group_size=[128],
    where="k % 128 == 0",
)
faulty(
    "static_scale_floored",
    "floors the static scale",
    Fp8Quant(applied=s.at_least(1e-4)),
    on="e4m3fn tensor bfloat16",
    numerics=Numerics(min_scale=1e-4),
)
faulty("maximum_of_447", r"scale is 1\.0022×", Fp8Quant(limit=lambda _: 447.0), on="e4m3fn tensor float32")
faulty(
    "floor_on_amax",
    "floors amax, not the scale",
    Fp8Quant(amax=s.at_least(1e-6)),
    on="e5m2 group",
    numerics=Numerics(min_scale=1e-6),
    legal_under=Numerics(min_scale=1.7438617e-11),
)
faulty(
    "bound_as_a_floor_too",
    "floors amax at scale_ub",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp(bound / 448, bound)),
    on="token",
)
faulty(
    "floor_before_the_division",
    "floors amax, not the scale",
    Fp8Quant(amax=s.at_least(VLLM_FLOOR)),
    on="token",
    numerics=Numerics(min_scale=VLLM_FLOOR),
)
faulty("outliers_clipped", says.PARTIAL_AMAX, Fp8Quant(magnitude=second_greatest), on="token")
faulty(
    "scale_capped_at_one",
    "caps the scale at 1$",
    Fp8Quant(scale_of=lambda amax, most: (amax / most).clamp_max(1)),
    on="block",
)
faulty(
    "epsilon_in_the_divisor",
    "adds an epsilon to the divisor",
    Fp8Quant(applied=lambda scale: scale + 1e-8),
    on="e4m3fnuz tensor",
)
faulty(
    "scale_shared_by_two_rows",
    f"{says.ODD_ROWS}|the scale of the row before",
    Fp8Quant(applied=ix.evens(0)),
    on="e5m2fnuz token",
)
faulty("margin_on_amax", r"scale is 1\.00001\d*×", Fp8Quant(amax=lambda amax: amax * (1 + 2.0**-16)), on="tensor")

faulty = shelf.of_kind("factor")
faulty("bound_ignored", "ignores scale_ub", Fp8Quant(bounded=lambda amax, _: amax))
faulty(
    "bound_on_scale",
    "bounds the scale by scale_ub, not amax",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp_max(bound * 448)),
    on="e4m3fn token",
)
faulty("static_scale_ignored", "ignores the static scale", Fp8Quant().given(scale=lambda _: None), on="block")
faulty("bound_in_groups", "ignores scale_ub", Fp8Quant().given(scale_ub=lambda _: None), on="e4m3fnuz group bfloat16")
faulty(
    "scale_of_even_group",
    "only columns 64 to 127( mod 128)?$|the first group's scale",
    Fp8Quant(applied=ix.evens(1)),
    on="group",
    group_size=[64],
)
faulty(
    "scale_of_row_0",
    "divides by the first row's scale",
    Fp8Quant(applied=lambda scale: scale[:1].expand_as(scale)),
    on="token float32",
    where="m > 8",
)
faulty(
    "bound_in_16_bits",
    "rounds scale_ub to bfloat16",
    Fp8Quant(bounded=lambda amax, bound: amax.clamp_max(s.scalar_in_bfloat16(bound))),
    legal_under=BFLOAT,
)
faulty(
    "bound_ignored_in_blocks",
    "ignores scale_ub",
    Fp8Quant().unless(lambda a: a["granularity"] == "block", Fp8Quant().given(scale_ub=lambda _: None)),
)
faulty(
    "static_scale_returned_inverted",
    "returns the reciprocal of the scale",
    Fp8Quant().unless(lambda a: a["scale"] is not None, Fp8Quant().then(torch.reciprocal, 1)),
    on="group",
)

faulty = shelf.of_kind("packing")
faulty(
    "scales_column_major",
    "scale is stored transposed",
    Fp8Quant().then(ix.transposed_in_place, output=1),
    on="e4m3fnuz block float16",
)

faulty = shelf.of_kind("tails")
faulty(
    "last_group_scale",
    f"only the last (row|32 columns)$|{says.SCALE_INDEX}",
    Fp8Quant(applied=last_scale_from_neighbour),
    on="group",
)
faulty("tail_unwritten", says.UNWRITTEN, Fp8Quant().then(w.unwritten_tail(1, 16)), on="group float32")
faulty("row_128", "only row 128$", Fp8Quant().given(x=ix.repeated(0, 128)), on="e5m2 token")
faulty("tail_rounds_down", "only the last 3 columns", Fp8Quant(rounding=truncated_tail), on="e5m2fnuz token")
faulty("amax_of_a_capped_grid", says.PARTIAL_AMAX, Fp8Quant(magnitude=first_elements(1 << 16)), on="tensor")
faulty(
    "padding_counts_as_ones",
    "floors amax at 1$",
    Fp8Quant().unless(lambda a: (a["pad_rows_to"] or 0) > len(a["x"]), Fp8Quant(amax=s.at_least(1))),
)
faulty(
    "amax_of_half_a_wave",
    "leaves (some elements|the last 11 columns) out of amax",
    Fp8Quant(magnitude=half_a_wave),
    on="token",
)
faulty(
    "last_group_takes_the_one_before",
    "only the last 128 columns|the first group's scale",
    Fp8Quant(applied=ix.repeated(1, -1)),
    on="e5m2 group float32",
)
faulty(
    "padding_before_the_rows",
    "shifts the rows by 1$",
    Fp8Quant().then(lambda q: q.view(torch.uint8).roll(int(len(q) == 17), 0).view(q.dtype)),
    on="token",
    where="m < 17",
)
faulty("last_column_stale", says.UNWRITTEN, Fp8Quant().then(w.unwritten_tail(1, 2)), on="e4m3fnuz block bfloat16")
faulty("amax_of_every_other", says.PARTIAL_AMAX, Fp8Quant(magnitude=s.abs_without(1, 2)), on="group float32")

faulty = shelf.of_kind("index")
faulty("rows_stop_at_1023", "only the last (6|3076) scale rows", Fp8Quant().given(x=ix.clamped(0, 1023)), on="token")
faulty(
    "32_bit_index",
    says.INDEX_32,
    w.wrapping(Fp8Quant(), "x", 7168),
    on="e4m3fn token",
    profile="full",
    where="k == 7168",
    without=["scale", "pad_rows_to"],
)

faulty = shelf.of_kind("strides")
faulty("inner_stride", says.INNER_STRIDE, Fp8Quant().given(x=w.as_if_unit_stride), on="block")
faulty("unaligned", says.UNALIGNED, Fp8Quant().given(x=w.aligned_down), on="bfloat16", without=NO_OPTIONS)
faulty("square_scales_transposed", "scale is stored transposed", Fp8Quant().then(ix.square_transposed, 1), on="block")

faulty = shelf.of_kind("memory")
faulty("reads_past_the_end", says.STALE, reads_past_the_end, on="tensor")
faulty("overrun", says.OVERRUN, Fp8Quant().then(w.overrunning(16)), on="e4m3fn")
faulty("amax_never_reset", says.EARLIER_CALL, never_reset(), on="tensor")

shelf.record(
    undiagnosed="""epsilon_added static_scale_floored maximum_of_447 bound_as_a_floor_too floor_before_the_division
        outliers_clipped scale_capped_at_one epsilon_in_the_divisor bound_ignored bound_on_scale bound_in_groups
        bound_in_16_bits bound_ignored_in_blocks row_128 padding_counts_as_ones padding_before_the_rows
        amax_of_every_other amax_never_reset""",
    misdiagnosed="maximum_of_447",
)
