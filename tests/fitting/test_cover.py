"""What is fitted to a method's claims. Nothing is run here."""

import itertools
import os
import subprocess
import sys
from functools import cache

import pytest

from conformance import Numerics
from conformance.cases import LAYOUTS, Method, read_suites
from conformance.cases.fitting import Space, axes_of, can_fit, fitted
from conformance.cases.ids import parse_id
from conformance.cases.suites import read_suite
from conformance.errors import InputError
from conformance.ops import all_ops, get_op
from conformance.ops.served import MODELS

OPS = sorted(name for name, op in all_ops().items() if can_fit(op))
NARROW = {"group_size": (64,)}, "k % 384 == 0 and n % 48 == 0 and m > 130"


@cache
def fits():
    return {fit.like.op_name: fit for fit in read_suites().fits}


def method_for(op, claims=None, where=None, layouts=LAYOUTS):
    return Method(
        0, "kernel", op, claims or {}, frozenset(get_op(op).optional), Numerics(), where=where, layouts=layouts
    )


def cases_of(method, profile="quick", on_gpu=False):
    return fitted(fits()[method.op], method, on_gpu, profile).cases


def test_the_shipped_suites_fit_every_kernel_op():
    assert sorted(fits()) == OPS
    assert len(OPS) == 38


TOO_COSTLY_BEYOND = {"gguf_attention": 1 << 15, "mla_cache_quant": 512}


@pytest.mark.parametrize("name", OPS)
def test_quick_reaches_what_special_paths_key_on(name):
    method, op = method_for(name), get_op(name)
    cases, space = [*cases_of(method), *fits()[name].examples], Space(method)
    assert {pair for pair in space.named if pair[0]} == {
        space.named[number] for case in cases for number in space.numbers_of(case.values)
    }
    assert {case.pattern for case in cases} == set(space.allowed)
    assert {"far", "sliced", "transposed", "stepped", "unaligned"} <= {case.values["layout"] for case in cases}
    assert {"after_larger", "same_address"} <= {case.values["call_sequence"] for case in cases}
    for axis, param in axes_of(op).items():
        if param.kind == "count":
            assert any(case.values[axis] == max(case.params.multiple_of(axis), param.least) for case in cases), axis
            longest = TOO_COSTLY_BEYOND.get(name, (1 << 16) + 1)
            assert max(case.values[axis] for case in cases) >= (param.most or longest), axis


def test_every_gguf_type_meets_one_block_and_both_sides_of_a_tile():
    cases = cases_of(method_for("gguf_matmul"))
    for qtype in get_op("gguf_matmul").parameters["qtype"].choices:
        own = [case.params for case in cases if case.values["qtype"] == qtype]
        assert any(p.k == p.multiple_of("k") and p.n > 1 for p in own), qtype
        assert {255, 257} <= {p.m for p in own} & {p.n for p in own}, qtype


@pytest.mark.parametrize("name", ["int8_quant", "moe_topk", "scaled_mm"])
def test_standard_has_every_pair_of_values_and_patterns(name):
    method = method_for(name)
    space, cases = Space(method), [*cases_of(method, "standard"), *fits()[name].examples]
    met = {
        pair
        for case in cases
        for pair in itertools.combinations([*space.numbers_of(case.values), case.pattern], 2)
        if not case.values["layout"]
    }
    for pattern, allowed in space.allowed.items():
        for row in space.combinations[allowed].tolist():
            assert set(itertools.combinations([*row, pattern], 2)) <= met


@pytest.mark.parametrize(
    ("op", "claims", "where"),
    [
        ("awq_matmul", *NARROW),
        ("awq_matmul", {"group_size": (128,)}, "n == 2 * k and k % 384 == 0 and m in (3, 77)"),
        ("awq_moe", {}, "e == 5 and t >= 3 and n % group_size == 0 and n % 7 == 0"),
        ("scaled_mm", {"format": ("int8",)}, "k % 1000 == 17 and m * n >= 2**16"),
        ("fp8_quant", {"granularity": ("group",)}, "group_size == 96 and k % (3 * group_size) == 0"),
        ("gguf_matvec", {}, "n > 5000 and n < 5100 and k // 256 % 2 == 1"),
        ("mx_quant", {}, "(m == 7 or m == 4099) and k <= 64"),
        ("mla_prefill", {}, "batch == 3 and s % 128 == 0 and heads == 4"),
    ],
)
def test_a_narrow_method_gets_cases_that_it_claims(op, claims, where):
    method = method_for(op, claims, where, ("contiguous",))
    cases = cases_of(method)
    assert len(cases) >= 20
    assert [case.id for case in cases if method.refusal(case.params)] == []
    assert all(parse_id(case.id).values == case.values for case in cases)


def test_quick_is_the_start_of_standard():
    method = method_for("awq_matmul", *NARROW)
    quick, standard = cases_of(method), cases_of(method, "standard")
    assert standard[: len(quick)] == quick
    assert {case.profile for case in standard[len(quick) :]} == {"standard"}


def test_another_process_fits_the_same_cases():
    code = "from fitting.test_cover import *; print(*(c.id for c in cases_of(method_for('awq_moe', *NARROW))))"
    env = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True).stdout
    assert printed.split() == [case.id for case in cases_of(method_for("awq_moe", *NARROW))]


def test_streams_and_graphs_are_for_gpus_alone():
    method = method_for("mx_quant")
    sequences = [{case.values["call_sequence"] for case in cases_of(method, on_gpu=flag)} for flag in (False, True)]
    assert sequences[1] - sequences[0] == {"side_stream", "graph_replay"}


def test_on_a_gpu_quick_has_each_scheme_at_each_class_of_batch_without_options():
    cases = [case.params for case in cases_of(method_for("scaled_mm", {"format": ("int8", "e4m3fn")}), on_gpu=True)]
    plain = [p for p in cases if p.n >= 4096 and p.out_dtype == "bfloat16" and not (p.bias or p.a_zero)]
    wanted = itertools.product(("int8", "e4m3fn"), ("tensor", "token", "block"), (12, 48, 200, 2304))
    assert set(wanted) <= {(p.format, p.granularity, p.m) for p in plain}


def test_standard_has_the_lengths_of_every_layer_of_every_model():
    cases = [case.params for case in cases_of(method_for("scaled_mm", {"format": ("int8",)}), "standard")]
    layers = {layer for model in MODELS.values() for shards in (1, 2, 4, 8) for layer in model.layers(shards)}
    assert {n for n, _ in layers} <= {p.n for p in cases}
    assert {k for _, k in layers} <= {p.k for p in cases}
    shapes = {(p.m, p.n, p.k) for p in cases}
    assert {(1, 6144, 4096), (24, 6144, 4096), (96, 6144, 4096), (1, 28672, 4096), (8192, 4096, 14336)} <= shapes


@pytest.mark.parametrize(
    ("op", "claims", "where", "reason"),
    [
        ("awq_matmul", {}, "n % 2 == 1", "no shape satisfies 'n % 2 == 1' together with the op's n % 8 == 0"),
        ("mx_matmul", {}, "m > n and n > k and k > m", "no shape satisfies"),
        ("mx_matmul", {}, "m > 10**7 and k > 10**6", "least shape that it claims, a tensor would have about 2^43"),
        ("int4_quant", {"group_size": (3,)}, None, "no values that it claims go together: group_size must be even"),
    ],
)
def test_claims_that_nothing_satisfies_are_named(op, claims, where, reason):
    found = fitted(fits()[op], method_for(op, claims, where), False, "quick")
    assert not found.cases
    assert reason in found.unreachable


@pytest.mark.parametrize(
    ("entry", "mistake"),
    [
        ("{op: mx_quant, fit: edgs}", "did you mean 'edges'"),
        ("{op: mx_quant, fit: all, grid: {m: 3}}", "grid does not go with fit"),
        ("{op: generate, fit: all}", "no case can be fitted to it"),
    ],
)
def test_a_wrong_entry_is_refused(project, entry, mistake):
    with pytest.raises(InputError, match=mistake):
        read_suite(project.write("own.yaml", f"suite: own\ncases:\n  - {entry}\n"))
