"""A large problem is judged through a sample. That must pass right kernels, and see a fault in any copy."""

from pathlib import Path

import numpy as np
import pytest
import torch

from conformance.cases import Task, build_problems, load_cases, make_case, sample
from conformance.engine import runner
from conformance.engine.foreground import Foreground
from conformance.executors.copies import repeat
from conformance.executors.tensors import to_torch
from conformance.files.known_failures.files import read_known_failures
from conformance.files.known_failures.matching import KnownFailures

CASES = [
    make_case("fp8_quant", granularity="tensor", m=24, k=64),
    make_case("fp8_quant", granularity="token", static=True, m=24, k=64),
    make_case("fp8_quant", granularity="block", group_size=16, m=96, k=64),
    make_case("int8_quant", scheme="asymmetric", granularity="token", m=24, k=64),
    make_case("int4_dequant", "every_code", format="uint4", group_size=32, m=24, k=64),
    make_case("mx_quant", format="mxfp6_e2m3", m=24, k=64),
    make_case("nvfp4_dequant", "every_code", m=24, k=64),
    make_case("gguf_dequant", n=24, k=64),
    make_case("gguf_matmul", m=12, n=24, k=64),
    make_case("scaled_mm", granularity="block", bias=True, m=12, n=512, k=128),
    make_case("scaled_mm", format="int8", granularity="token", a_zero=True, m=12, n=24, k=64),
    make_case("fp8_weight_matmul", granularity="channel", m=12, n=24, k=64),
    make_case("mx_matmul", m=12, n=24, k=64),
    make_case("awq_dequant", group_size=32, n=48, k=64),
    make_case("awq_expert_matmul", group_size=32, m=12, n=32, k=64, experts=16, topk=2),
    make_case("awq_moe", group_size=32, m=12, n=32, k=64, experts=16, topk=2),
    make_case("mla_prefill", heads=6, lengths=[5, 9], return_lse=True),
    make_case("attention_merge", heads=6, return_lse=True),
    make_case("gguf_dequant", n=23, k=64),
    make_case("scaled_mm", granularity="block", m=13, n=3 * 256 + 5, k=130),
    make_case("moe_topk", m=67, experts=16),
]


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(sample, "_LONGEST", 4)
    sample._lengths.cache_clear()
    yield
    sample._lengths.cache_clear()


@pytest.fixture(scope="module")
def host():
    return Foreground("torch")


def examine(backend, case, monkeypatch=None, spoil=None, explain=False):
    method, case = backend.info.claiming(case.op_name, case.params)[0][0], case.changed(sampled=True)
    if spoil:
        prepared = backend.host.prepared
        monkeypatch.setattr(backend.host, "prepared", lambda *arguments: lambda: spoil(prepared(*arguments)()))
    (problem,) = build_problems(case, 0)
    assert problem.driver.repetitions
    return backend.runner.examine(Task(case, backend.info, method), [problem], explain=explain)


def passes(*arguments):
    outcome = examine(*arguments)
    assert outcome.status in ("passed", "failed"), outcome.message
    return outcome.passed


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_right_kernel_passes(host, case):
    assert passes(host, case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
@pytest.mark.parametrize("place", [0.0, 0.37, 1.0])
def test_one_wrong_element_anywhere_fails(host, monkeypatch, case, place):
    def spoil(result):
        first, *rest = result if isinstance(result, tuple) else (result,)
        first = first.contiguous()
        flat = first.view(-1) if first.element_size() > 1 else first.view(torch.uint8).view(-1)
        index = round(place * (len(flat) - 1))
        flat[index] = flat[index] + 8 * flat.abs().max() if flat.is_floating_point() else flat[index] ^ 0x14
        return first, *rest

    assert not passes(host, case, monkeypatch, spoil)


def test_an_index_that_wraps_at_the_length_of_the_sample_fails(host, monkeypatch):
    assert not passes(host, make_case("gguf_dequant", n=24, k=64), monkeypatch, lambda w: w[:4].repeat(6, 1))


def test_a_small_error_is_not_hidden_by_a_larger_one_that_is_legal(host, monkeypatch):
    """Every element is held to its own limit, and not only the copy that lies farthest from the first."""
    case = make_case("fp8_weight_matmul", "exact", dtype="float32", m=12, n=24, k=64)

    def spoil(y):
        y.view(-1)[y.abs().argmin()] += 0.01
        return y

    assert not passes(host, case, monkeypatch, spoil)


def test_a_wrong_shape_is_named_at_full_size(host, monkeypatch):
    outcome = examine(host, make_case("gguf_dequant", n=24, k=64), monkeypatch, lambda w: w[:4])
    assert "got [4, 64], expected [24, 64]" in outcome.message


def test_a_fault_that_the_sample_lacks_is_placed_at_full_size(host, monkeypatch):
    def spoil(w):
        w[20:] = 0
        return w

    outcome = examine(host, make_case("gguf_dequant", n=24, k=64), monkeypatch, spoil, explain=True)
    assert "only the last 4 rows" in outcome.message


def test_what_is_raised_only_at_full_size_can_be_listed(host, monkeypatch, tmp_path):
    def spoil(w):
        if len(w) > 4:
            raise RuntimeError("the grid is too large")
        return w

    monkeypatch.setattr(runner, "_MOST_COST_TO_DIAGNOSE", 0)
    result = examine(host, make_case("gguf_dequant", n=24, k=64), monkeypatch, spoil, explain=True).result(0)
    assert "only at full size" in result.cause and "\nRuntimeError: the grid is too large" in result.message
    for cause, status in (("raises RuntimeError", "known_failure"), ("raises ValueError", "failed")):
        (path := tmp_path / "known.yaml").write_text(f"known_failures: [{{cases: '*', reason: r, cause: {cause}}}]")
        assert KnownFailures(read_known_failures(path)).apply(result, bool).status == status


def test_tokens_reach_every_copy_of_an_expert():
    case = make_case("awq_moe", group_size=32, m=256, n=32, k=32, experts=15, topk=2, sampled=True)
    (problem,) = build_problems(case, 0)
    arrays = {name: to_torch(value) for name, value in problem.arguments.items() if isinstance(value, np.ndarray)}
    full = repeat(arrays, problem.driver.repetitions)
    assert len(full["w2"]) == len(full["topk_ids"].unique()) == 15
    assert torch.all(full["topk_ids"][:, 0] != full["topk_ids"][:, 1])


def test_flops_of_attention_count_visible_keys_only():
    p = make_case("mla_prefill", heads=1, lengths=[2], key_lengths=[5]).params
    assert p.flops() == 2 * (4 + 5) * (192 + 128)


def test_the_shipped_shapes_are_cheap_to_judge(monkeypatch):
    monkeypatch.undo()
    cases = load_cases([Path(__file__).parents[2] / "benchmarks"])
    assert len(cases) > 50
    costly = [case for case in cases if case.op.elements(case.changed(sampled=True).judged) >= 1 << 23]
    # A fused mixture sums along both of its sides, so a sample keeps two of Mixtral's experts whole.
    assert {(case.op_name, case.params.n) for case in costly} == {("awq_moe", 14336)}
