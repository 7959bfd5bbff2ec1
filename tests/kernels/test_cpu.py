"""Every instruction set passes the suites, and threads change no bit."""

import json

import conformance_kernels as kernels
import gguf
import numpy
import pytest
import torch
from conformance_kernels import library
from conformance_kernels.gguf import QTYPES

from .kernel_calls import bits, call, q8_0, valid_calls


@pytest.fixture
def reloaded(monkeypatch):
    """Sets environment variables that the libraries are then chosen by."""

    def forget():
        for cached in (library._cpu_library, library.cpu_instructions, library.load, library.kernel):
            cached.cache_clear()

    def reload(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        forget()

    yield reload
    forget()


# `pytest suites/` covers the best instruction set. AVX2 differs from AVX-512 only in two loops, which AWQ uses.
@pytest.mark.parametrize(("instructions", "ops"), [("portable", []), ("avx2", ["awq_matmul", "awq_expert_matmul"])])
def test_the_lesser_instruction_sets_pass_the_suites(project, reloaded, instructions, ops):
    reloaded(CONFORMANCE_CPU_ISA=instructions)
    if kernels.cpu_instructions() != instructions:
        pytest.skip(f"this CPU has no {instructions}")
    options = ["--backend=native", f"--shard=1/{3 if ops else 8}", *(f"--op={op}" for op in ops or valid_calls())]
    finished = project.run(*options, suite=None, backends=())
    assert finished.returncode == 0, finished.output
    assert {case["op"] for case in finished.cases() if case["status"] == "passed"} == set(ops or valid_calls())
    assert f'"instructions": "{instructions}"' in json.dumps(finished.results)


def test_a_misspelt_instruction_set_is_refused(reloaded):
    reloaded(CONFORMANCE_CPU_ISA="sse")
    with pytest.raises(ValueError, match="CONFORMANCE_CPU_ISA must be one of portable, avx2, avx512, not 'sse'"):
        kernels.fp8_quant(torch.ones(1, 1))


def test_a_missing_folder_of_libraries_is_named(reloaded, tmp_path):
    reloaded(CONFORMANCE_KERNELS_DIR=tmp_path / "absent")
    with pytest.raises(kernels.MissingLibrary, match="absent', which is not a folder"):
        kernels.fp8_quant(torch.ones(1, 1))


def _large_calls():
    """Calls that are split among threads."""
    calls = valid_calls()
    x = torch.randn(300, 1056).bfloat16()
    moe = {**calls["awq_moe"], "x": torch.randn(400, 24).half(), "topk_weights": torch.rand(400, 2)}
    attention = {name: torch.randn(300, 3, size).half() for name, size in (("q", 192), ("k", 192), ("v", 128))}
    offsets = torch.tensor([0, 300], dtype=torch.int32)
    return [
        ("fp8_quant", {"x": x}),
        ("fp8_quant", {"x": x, "granularity": "block", "group_size": 128}),
        ("int8_quant", {"x": x, "scheme": "asymmetric"}),
        ("mx_quant", {"x": x, "format": "mxfp6_e3m2"}),
        ("nvfp4_quant", {"x": x, "global_scale": torch.ones(1, 1)}),
        ("moe_topk", {"x": x, "topk": 8}),
        ("gguf_matvec", {"x": torch.randn(1, 512), "blocks": q8_0(200, 512), "qtype": "Q8_0"}),
        ("gguf_matmul", {"x": x, "blocks": q8_0(100, 1056), "qtype": "Q8_0"}),
        ("awq_moe", {**moe, "topk_ids": torch.randint(2, (400, 2), dtype=torch.int32)}),
        ("mla_prefill", {**calls["mla_prefill"], **attention, "cu_seqlens": offsets, "cu_seqlens_k": None}),
    ]


def test_threads_change_no_bit():
    before, results = torch.get_num_threads(), []
    calls = _large_calls()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append([bits(call(op, arguments)) for op, arguments in calls])
    finally:
        torch.set_num_threads(before)
    assert [op for (op, _), one, three in zip(calls, *results, strict=True) if one != three] == []


@pytest.mark.parametrize("format", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_fp8_keeps_nan_and_saturates_inf(format):
    x = torch.ones(1, 70)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    q, _ = kernels.fp8_quant(x, format, scale=torch.ones(1, 1))
    greatest = torch.finfo(q.dtype).max
    assert q.float()[0, 0].isnan()
    assert q.float()[0, 1:].tolist() == [greatest, -greatest, *[1] * 67]


# The suites put guard bands around tensors. The next two tests put nothing after them, so that ASan sees any overrun.


def _shifted(tensor):
    """The same values, one element into their buffer."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("op", valid_calls())
def test_alignment_changes_no_bit(op):
    arguments = valid_calls()[op]
    moved = {name: _shifted(value) for name, value in arguments.items() if torch.is_tensor(value)}
    assert bits(call(op, arguments, **moved)) == bits(call(op, arguments))


@pytest.mark.parametrize("qtype", QTYPES)
def test_any_bytes_decode_and_multiply_as_gguf_says(qtype):
    torch.manual_seed(0)
    kind = gguf.GGMLQuantizationType[qtype]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _shifted(torch.randint(256, (9, 256 // weights * size), dtype=torch.uint8))
    with numpy.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    torch.testing.assert_close(
        kernels.gguf_dequant(blocks, qtype, torch.float32), expected, atol=0, rtol=0, equal_nan=True
    )
    finite = expected.abs().sum(1).isfinite()
    error = kernels.gguf_matvec(torch.ones(1, 256), blocks, qtype)[0] - expected.sum(1)
    assert finite.any()
    assert (error.abs() <= 1e-4 * expected.abs().sum(1))[finite].all()
