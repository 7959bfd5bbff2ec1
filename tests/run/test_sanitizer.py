"""What `--sanitize` does without a GPU."""

from types import SimpleNamespace

import pytest

from conformance.engine.sanitizing import check_sanitizable
from conformance.errors import InputError
from conformance.executors.sanitizer import Report

STRAY = """Invalid __global__ read of size 4 bytes
    at float qc::load<float>(const float *, int)+0x70 in /src/loads.cuh:12
    by thread (31,0,0) in block (2,0,0)
        Device Frame: void qc::(anonymous namespace)::decode<(int)4>(float *, int)+0x40 in /src/decode.cu:80
"""
NEAREST = """Invalid __global__ read of size 1 bytes
    at peek+0x80 in peek.cu:2
    and is 1 bytes after the nearest allocation at 0x7f1962801200 of size 192 bytes"""
RACE = """Error: Race reported between Write access at qc::reduce(float *)+0x90 in /src/reduce.cu:7
    and Read access at qc::reduce(float *)+0xb0 in /src/reduce.cu:9 [128 hazards]
"""
IN_LAMBDA = "*) const::[lambda(T1 &&) (instance 1)]::operator ()<int>(T1 &&) const"


@pytest.mark.parametrize(
    ("text", "what", "where"),
    [
        (STRAY, "invalid __global__ read", "decode, at loads.cuh:12"),
        (NEAREST, "invalid __global__ read", "peek, at peek.cu:2"),
        (RACE.replace("*)", IN_LAMBDA), "a race in shared memory", "reduce, at reduce.cu:7 and reduce.cu:9"),
        (RACE, "a race in shared memory", "reduce, at reduce.cu:7 and reduce.cu:9"),
    ],
)
def test_a_report_gives_its_kernel_and_line(text, what, where):
    report = Report.parse(text)
    assert (report.what, report.where) == (what, where)


def test_the_tools_own_lines_are_no_report():
    assert Report.parse("ERROR SUMMARY: 0 errors") is None


def test_it_is_refused_without_the_tool_or_without_a_cuda_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="needs compute-sanitizer, which is not on PATH"):
        check_sanitizable([SimpleNamespace(device="cuda")])
    (tmp_path / "compute-sanitizer").touch(0o755)
    with pytest.raises(InputError, match="none of these backends has the device cuda"):
        check_sanitizable([SimpleNamespace(device="cpu")])
