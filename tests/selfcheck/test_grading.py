"""A pattern accepts its own kernel's cause or place, and nothing else."""

import functools
import itertools
import re
from dataclasses import replace

import pytest

from conformance.api import Numerics
from conformance.diagnosis import declarations
from conformance.op.verdict import Finding
from conformance.selfcheck.catalogue import all_kernels
from conformance.selfcheck.grading import grade
from conformance.selfcheck.kernels.mx import MxDequant
from conformance.selfcheck.shelf import Kernel, Shelf

AXES = ("row", "column", "token", "head", "block", "scale row", "expert", "sequence", "slot", "channel")
OUTPUTS = ("output", "q", "scale", "lse", "zero_point", "the scale's exponent")
FEATURES = (
    "amax", "amax's mantissa", "the code", "the code, without its sign,", "the scale code", "code × sub-scale",
    "the reference's magnitude",
)  # fmt: skip
SPANS = ("71", "1281", "331", "0.37", "-1289", "from 0.37 to 911", "from 4 to 3103", "from 1.31 to 1.42")
PLACES = (
    "{} 77", "{} 1280", "{} 641", "the last 77 {}s", "the last 321 {}s", "the first 9 {}s", "{}s 4 to 3103",
    "{}s 5 mod 16", "{}s 1 mod 256", "{}s 3 to 9 mod 64", "{}s from 77 on",
)  # fmt: skip
MADE_UP = [
    *(f"only {place.format(axis)}" for place, axis in itertools.product(PLACES, AXES)),
    *(f"only where {feature} is {span}" for feature, span in itertools.product(FEATURES, SPANS)),
    *(
        f"{part}{name} is {factor}× the reference"
        for part, name, factor in itertools.product(
            ("", "on average ", "the wrong part of "), OUTPUTS, (3, 12, -7, 0.37, 0.9, 0.95, 1.3, 1.002, 2.5, 10.5)
        )
    ),
    *(f"{name} is {by} too {side}" for name, by, side in itertools.product(OUTPUTS, (7, 11), ("high", "low"))),
    *(f"saturates at {top}{rest}" for top in (77, -77, 2400, 160, 24.5) for rest in ("", ", not at 448")),
    *(f"leaves the last {count} of {axis} out of the sum" for count in (7, 77, 321) for axis in "KN"),
    *(f"alone in token 3's sum, the weight W[{at}] counts as 7.7, not 1.3" for at in ("3, 17", "64, 255", "128, 1280")),
    *(f"{name} is {how}" for name in OUTPUTS for how in ("wrong", "zero where it should not be")),
    *(f"{name} is NaN or Inf where the reference is finite" for name in OUTPUTS),
    *(f"wrong with the {what} permuted" for what in ("rows", "tokens", "experts")),
    "leaves the last 77 columns out of amax", "takes amax over only the first 7 of a block", "matches scale rule odd",
    "rounds twice, first to e5m2", "rounds ties to odd", "clamps the gate at ±100", "sums only the first 7 slots",
    "wrong only on reversed input", "takes an id of -1 for expert 7", "decodes as e3m4", "adds 7 to the zero points",
    "changed its input bias", "ignores global_scale", "the scale is taken from the mask", "amax is taken twice",
    "the zero point overflows", "subnormal weights are doubled", "a group of experts is skipped", "raises RuntimeError",
    "errors fit 16-bit intermediates", "errors fit flushed subnormals", "errors fit narrower probabilities",
    "errors fit activations quantized to int8", "results differ", "weights are wrong", "a weight scale is wrong",
    "a single product is wrong", "only some rows", "only one column", "output is NaN", "something is wrong", "x",
]  # fmt: skip
# What the harness says of some kernels, and all those that it is true of.
TRUE_OF = {
    "rounds ties away from zero": "ties_away|adding_half",
    "rounds ties up": "ties_up|toward_zero_if_negative",
    "truncates toward zero instead of rounding to nearest": "truncates|scale_as_bfloat16",
    "truncates when it quantizes activations to int8": "(activations|hidden)_truncated",
    "rounds twice, first to float16": "through_float16|bias_after_rounding|half_first",
    "flushes subnormals to zero": "flushe",
    "does not saturate": "saturation|wraps|clamp|at_448|to_480|scale_overflows|zero_block_is_nan|reflects",
    "saturates at 240, not at 448": "at_240",
    "nibbles swapped": "nibbles",
    "matches scale rule ceil": "ceil_for_rceil",
    "takes amax without the absolute value": "amax_without_abs|signed_amax",
    "ignores scale_ub": "bound_(ignored|in_groups)",
    "ignores v_scale": "v_scale_dropped|drops_scales|drop_cache_scales",
    "applies no causal mask": "see_each_other|no_mask",
    "swaps gate and up": "gate_and_up_swapped|swapped_halves|act_quant_swapped",
    "adds 1 to the zero points": "zeros_plus_one",
    "renormalizes the top-k weights": "renormalizes",
    "an intermediate overflows: with x / 256 it passes": "overflow|float16|int16|half_ac|two_to_eight|no_maximum",
    "errors fit a narrow accumulator": "accumulator|promote|undeclared_truncation|two_to_eight",
    "wrong only on unaligned input": "unaligned",
    "wrong only on sliced input": "stride|dense",
    "wrote past its buffer": "overrun",
    "results differ from call to call": "race|atomics|first_call",
    "output is 2× the reference": "doubled|fnuz(_read)?_as_fn",
    "only row 128": "row_128",
    "only row 256": "(row|token)_256",
    "only expert 5": "expert_5",
    "only rows 1 mod 2": "even_(row|token)|two_rows",
    "only columns 31 mod 32": "last_high_bit|sign_restored",
    "only the last 64 heads": "late_head|heads_stop",
    "only where the code is 33": "dequant_one_code",
    "only where the scale code is 255": "nan_scale",
}
AWAY = Kernel("k", "mx_dequant", MxDequant(), "rounding", "rounds ties away")
TRUE, FALSE = (Finding(text, cause=True) for text in ("rounds ties away from zero", "nibbles swapped"))


@functools.cache
def patterns():
    return [(re.compile(kernel.says), kernel) for kernel in all_kernels().values() if kernel.kind]


def accepting(text):
    return [kernel.name for says, kernel in patterns() if says.search(text) and grade(kernel, [Finding(text)]).named]


def advice(numerics):
    return declarations.advice(Numerics(), numerics)[1]


def test_no_pattern_accepts_a_made_up_finding():
    assert {text: names for text in MADE_UP if (names := accepting(text))} == {}


@pytest.mark.parametrize(("text", "owners"), TRUE_OF.items())
def test_no_pattern_accepts_the_finding_of_an_unrelated_kernel(text, owners):
    names = accepting(text)
    assert [name for name in names if not re.search(owners, name)] == []
    assert names or re.search(owners, "")


def test_only_a_stated_cause_can_be_a_wrong_one():
    assert grade(AWAY, [Finding("only row 3")])[:2] == (False, [])
    assert grade(AWAY, [FALSE, TRUE])[:2] == (True, ["nibbles swapped"])


def test_a_list_of_causes_is_no_diagnosis_and_is_wrong_without_the_true_one():
    with_it, without = (Finding("", f"fits each of: {one}; {FALSE}", ambiguous=True) for one in (TRUE, "rounds up"))
    assert grade(AWAY, [with_it])[:2] == (False, [])
    assert grade(AWAY, [without])[:2] == (False, [str(without)])


def test_advice_is_a_wrong_cause_unless_it_is_the_declaration_that_the_kernel_lacks():
    half = Numerics(intermediates="float16")
    assert grade(replace(AWAY, says="intermediates"), [advice(half)])[:2] == (False, [str(advice(half))])
    undeclared = replace(AWAY, legal_under=half)
    assert grade(undeclared, [advice(half)])[:2] == (True, [])
    for other in (Numerics(intermediates="bfloat16"), replace(half, split_k=64), Numerics(flush_subnormals=True)):
        assert grade(undeclared, [advice(other)])[:2] == (False, [str(advice(other))])


@pytest.mark.parametrize(
    ("record", "findings", "change"),
    [
        ({}, [TRUE], 0),
        ({}, [], -1),
        ({}, [TRUE, FALSE], -1),
        ({"undiagnosed": "k"}, [], 0),
        ({"undiagnosed": "k"}, [TRUE], 1),
        ({"undiagnosed": "k"}, [TRUE, FALSE], -1),
        ({"misdiagnosed": "k"}, [TRUE], 1),
        ({"misdiagnosed": "k"}, [FALSE], -1),
        ({"undiagnosed": "k", "misdiagnosed": "k"}, [FALSE], 0),
    ],
)
def test_a_grade_is_compared_with_the_record(record, findings, change):
    shelf = Shelf("mx_dequant")
    shelf.faulty("k", "rounding", AWAY.says, MxDequant())
    shelf.record(**record)
    assert grade(shelf.kernels["mx_dequant_k"], findings).against_record == change
