"""A large problem is judged through a sample. That must pass right kernels, and see a fault in any copy."""

from pathlib import Path

import pytest
import torch
from conformance.bench.copies import repeat

from conformance.bench import driver, sample
from conformance.cases.shipped import load_cases
from conformance.cases.suites import make_case
from conformance.executors.host import Host
from conformance.executors.tensors import to_torch
from conformance.judging.standard import Standard, checked_outputs
from conformance.op.calls import Call, Refuted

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
]


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    for module in ("quantize.family", "dequantize.family", "matmul.family"):
        monkeypatch.setattr(f"conformance.ops.{module}.SAMPLE_ELEMENTS", 256)
    for module in ("matmul.family", "moe.signature"):
        monkeypatch.setattr(f"conformance.ops.{module}.SAMPLE_TOKENS", 4)


@pytest.fixture(scope="module")
def host():
    started = Host()
    started.start("torch")
    return started


def passes(host, case, monkeypatch=None, spoil=None):
    method = host.inspect("torch").claiming(case.op_name, case.params)[0][-1]
    if spoil:
        prepared = host.prepared
        monkeypatch.setattr(host, "prepared", lambda *arguments: lambda: spoil(prepared(*arguments)()))
    built = sample.build_sample(case, 0)
    problem = built.problem
    assert built.repetitions
    replies, _ = driver.run_once(
        host, method.key, Call(problem.arguments), built.repetitions, problem.op.outputs(problem)
    )
    return all(Standard(method.numerics).judge(problem, checked_outputs(problem, reply)).passed for reply in replies)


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


def test_a_wrong_shape_is_named_at_full_size(host, monkeypatch):
    with pytest.raises(Refuted, match=r"got \[4, 64\], expected \[24, 64\]"):
        passes(host, make_case("gguf_dequant", n=24, k=64), monkeypatch, lambda w: w[:4])


def test_tokens_reach_every_copy_of_an_expert():
    built = sample.build_sample(make_case("awq_moe", group_size=32, m=256, n=32, k=32, experts=16, topk=2), 0)
    arguments = {name: to_torch(built.problem.arguments[name]) for name in ("topk_ids", "w2")}
    full = repeat(arguments, built.repetitions)
    assert len(full["w2"]) == 16
    assert len(full["topk_ids"].unique()) == 2 * len(arguments["topk_ids"].unique())


def test_a_length_without_divisors_is_judged_whole():
    assert sample.build_sample(make_case("gguf_dequant", n=23, k=64), 0).repetitions == ()


def test_flops_of_attention_count_visible_keys_only():
    p = make_case("mla_prefill", heads=1, lengths=[2], key_lengths=[5]).params
    assert p.flops() == 2 * (4 + 5) * (192 + 128)


def test_the_shipped_shapes_are_cheap_to_judge(monkeypatch):
    monkeypatch.undo()
    cases = load_cases([Path(__file__).parents[2] / "benchmarks"])
    assert len(cases) > 50
    assert max(case.op.elements(sample.shortened(case)[0].params) for case in cases) < 1 << 23
