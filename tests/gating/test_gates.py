"""The gates, on the facts that each kind of machine reports. Devices are given as torch describes them."""

from dataclasses import replace

import pytest

from conformance.api import Numerics
from conformance.cases.claims import BackendInfo, Method
from conformance.cases.suites import make_case
from conformance.cases.tasks import Task
from conformance.executors.gate import Gate
from conformance.gating import hardware
from conformance.gating.hardware import GIB

X86 = "model name\t: Xeon\nflags\t\t: fpu sse4_2 avx avx2 fma f16c avx512f avx512bw avx512_vnni\n"
GRAVITON = "processor\t: 0\nFeatures\t: fp asimd asimddp sve i8mm bf16\nCPU implementer\t: 0x41\n"


def nvidia(name, major, minor, gib):
    return {"hip": None, "name": name, "major": major, "minor": minor, "total_memory": gib * GIB, "gcnArchName": name}


def amd(name, major, minor, gib, architecture):
    return nvidia(name, major, minor, gib) | {"hip": "7.0", "gcnArchName": f"{architecture}:sramecc+:xnack-"}


DEVICES = {
    "sm75": [nvidia("Tesla T4", 7, 5, 15)],
    "sm80": [nvidia("NVIDIA A100-SXM4-40GB", 8, 0, 39)],
    "sm89": [nvidia("NVIDIA L4", 8, 9, 22)],
    "sm90": [nvidia("NVIDIA H100 80GB HBM3", 9, 0, 79)] * 2,
    "sm100": [nvidia("NVIDIA B200", 10, 0, 178)],
    "gfx942": [amd("AMD Instinct MI300X", 9, 4, 191, "gfx942")] * 8,
    "gfx950": [amd("AMD Instinct MI355X", 9, 5, 287, "gfx950")],
    "x86": [],
    "arm": [],
}
NVIDIA = {"sm75", "sm80", "sm89", "sm90", "sm100"}


class RecordedPool:
    def __init__(self, name):
        cpu = (GRAVITON, "aarch64") if name == "arm" else (X86, "x86_64")
        gpus = tuple(map(hardware.gpu_from_torch, DEVICES[name]))
        self.machine = hardware.host_from_cpuinfo(*cpu, 16, 512 * GIB, gpus)

    def ask_once(self, request, symbol):
        return None if symbol == "aiter:present" else "No module named 'aiter'"


def task(requires=None, device="cpu", has_facts=False, **values):
    method = Method(0, "quantize", "fp8_quant", {}, frozenset(), Numerics(), requires)
    return Task(make_case("fp8_quant", **values), BackendInfo("b", "b", (method,), device, has_facts=has_facts), method)


def verdicts(task):
    return {name: Gate(RecordedPool(name)).before_start(task) for name in DEVICES}


@pytest.mark.parametrize(
    ("requires", "allowed"),
    [
        ("sm>=89", {"sm89", "sm90", "sm100"}),
        ("sm>=80", NVIDIA - {"sm75"}),
        ("sm>=90 and sm<100", {"sm90"}),
        ("sm<80", {"sm75"}),
        ("sm!=90", NVIDIA - {"sm90"}),
        ("sm90", {"sm90"}),
        ("not sm>=89", set(DEVICES) - {"sm89", "sm90", "sm100"}),
        ("gfx950", {"gfx950"}),
        ("gfx==gfx942", {"gfx942"}),
        ("sm>=89 or gfx942 or gfx950", {"sm89", "sm90", "sm100", "gfx942", "gfx950"}),
        ("rocm", {"gfx942", "gfx950"}),
        ("nvidia", NVIDIA),
        ("gpus>=2", {"sm90", "gfx942"}),
        ("not gpu", {"x86", "arm"}),
        ("gpu_memory>=70GiB", {"sm90", "sm100", "gfx942", "gfx950"}),
        ("gpu_memory >= 180 GiB", {"gfx942", "gfx950"}),
        ("avx2", set(DEVICES) - {"arm"}),
        ("neon and dotprod and arm64", {"arm"}),
        ("sve2 or amx_int8", set()),
        ("avx2 and not gpu or sve", {"x86", "arm"}),
        ("acme.gen>=2", set()),
    ],
)
def test_hardware_gates(requires, allowed):
    found = verdicts(task(requires))
    assert {name for name, unmet in found.items() if unmet is None} == allowed
    assert all(unmet.status == "gated" and requires in unmet.reason for unmet in found.values() if unmet)


def test_the_reason_says_what_is_here():
    found = verdicts(task("sm>=89"))
    assert found["sm80"].reason == "requires sm>=89; here sm is 80"
    assert found["gfx950"].reason == "requires sm>=89; here there is no sm"


def test_hardware_is_blamed_before_software():
    found = verdicts(task('has("aiter:absent") and gfx950'))
    assert (found["gfx950"].status, found["gfx942"].status) == ("unavailable", "gated")
    assert "No module named 'aiter'" in found["gfx950"].reason
    assert verdicts(task('has("aiter:present") and gfx950'))["gfx950"] is None


@pytest.mark.parametrize(
    ("requires", "reason"),
    [("torch>=2.11", None), ("torch<2.0", "torch is 2."), ("no-such-package>=1", "no-such-package is not installed")],
)
def test_versions(requires, reason):
    unmet = verdicts(task(requires))["x86"]
    assert unmet is None if reason is None else unmet.status == "unavailable" and reason in unmet.reason


def test_a_gpu_backend_is_gated_without_one():
    assert {name for name, unmet in verdicts(task(device="cuda")).items() if unmet} == {"x86", "arm"}


def test_a_case_that_is_too_large_is_gated():
    assert all("GiB of memory" in unmet.reason for unmet in verdicts(task(m=1 << 18, k=1 << 17)).values())
    found = verdicts(task(device="cuda", m=1 << 16, k=1 << 16))
    assert "on the GPU" in found["sm75"].reason and found["sm90"] is None


@pytest.mark.parametrize("op", ["mla_decode", "mla_cache_quant"])
def test_a_caches_spare_pages_count_as_copies_and_not_as_work(op):
    case, pool = make_case(op, page_size=64, spare=66000), RecordedPool("x86")
    large = replace(task(), case=case)
    assert case.op.elements(case.params) > 1 << 31
    for gib, is_gated in ((20, False), (16, True)):
        pool.machine = hardware.host_from_cpuinfo(X86, "x86_64", 16, gib * GIB, ())
        assert bool(Gate(pool).before_start(large)) == is_gated


def test_a_vendors_facts_are_judged_once_its_backend_has_started():
    gate, own = Gate(RecordedPool("x86")), task("acme.gen>=2 and avx2", has_facts=True)
    assert gate.before_start(own) is None
    assert gate.after_start(own, {"acme.gen": 3}) is None
    assert gate.after_start(own, {"acme.gen": 1}).status == "gated"


@pytest.mark.parametrize(
    ("environ", "count", "rank", "expected"),
    [
        ({}, 4, 1, {"CUDA_VISIBLE_DEVICES": "1,2,3,0"}),
        ({}, 2, 3, {"CUDA_VISIBLE_DEVICES": "1,0"}),
        ({}, 1, 5, {}),
        ({"CUDA_VISIBLE_DEVICES": "4,GPU-ab,7"}, 3, 2, {"CUDA_VISIBLE_DEVICES": "7,4,GPU-ab"}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, 2, 1, {"HIP_VISIBLE_DEVICES": "3,2"}),
    ],
)
def test_each_rank_has_its_own_gpu_first(environ, count, rank, expected):
    assert hardware.own_gpu_first(environ, count, rank) == expected
