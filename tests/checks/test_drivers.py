"""The float32 sweep and the huge cases, on a part of their range."""

import functools

import numpy as np
import pytest
import torch

from conformance.api import Numerics
from conformance.cases.claims import Declined
from conformance.cases.inputs import build_problems
from conformance.cases.suites import make_case
from conformance.engine.foreground import Foreground
from conformance.ops.quantize.sweep import FINITE, examine_bits
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Product
from conformance.selfcheck.kernels.steps import ties_away
from conformance.selfcheck.kernels.wrappers import wrapping
from conformance.selfcheck.shelf import Kernel


@pytest.fixture
def start(monkeypatch):
    def started(op, run):
        monkeypatch.setattr("conformance.executors.host.find_backend", lambda _: Kernel("tried", op, run).backend())
        backend = Foreground("tried")
        backend.start()
        return backend

    return started


def bits_of(x):
    return int(np.float32(x).view(np.uint32))


def test_the_finite_ranges_hold_every_finite_float32():
    assert sum(map(len, FINITE)) == 2**32 - 2**24
    assert np.isfinite(
        np.array([end for bits in FINITE for end in (bits[0], bits[-1])], np.uint32).view(np.float32)
    ).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (Fp8Quant(), None),
        (Fp8Quant(rounding=ties_away), "1.0625 should give"),
        (Fp8Quant(load=lambda x: torch.where(x.abs() == 1.0600001, 2 * x, x)), "1.06000006 should give"),
    ],
)
def test_the_sweep_finds_a_single_wrong_input(start, sign, kernel, said):
    case = make_case("fp8_quant", "every_float32", static=True, dtype="float32", m=64, k=1000)
    caller = functools.partial(start("fp8_quant", kernel).host.call, 0)
    bits = range(bits_of(sign * 1.05), bits_of(sign * 1.07))
    measure = examine_bits(build_problems(case, 0)[0], caller, Numerics(), bits).measure
    assert measure.passed if said is None else said in measure.message


@pytest.mark.parametrize("limit", [1 << 31, 1 << 17])
@pytest.mark.parametrize(
    ("op", "kernel", "name", "axis", "values"),
    [
        ("fp8_quant", Fp8Quant(), "x", 0, {"granularity": "token", "m": 610}),
        ("gguf_matmul", Product(), "blocks", 1, {"n": 610}),
    ],
)
def test_tiles_show_an_index_that_wraps(start, limit, op, kernel, name, axis, values):
    case, backend = make_case(op, "huge", k=256, **values), start(op, wrapping(kernel, name, 256, axis, limit))
    result = backend.examine(case, backend.info.methods[0], build_problems(case, 0))
    assert result.passed == (limit == 1 << 31)
    assert result.passed or ("32-bit index" in result.message and "= 488:" in result.message)


def test_a_kernel_that_runs_out_of_memory_is_gated(start):
    case = make_case("fp8_quant", "huge", granularity="token", m=61)
    backend = start("fp8_quant", lambda x: np.empty(1 << 42, np.uint8))
    with pytest.raises(Declined, match=r"gated.*more than"):
        backend.examine(case, backend.info.methods[0], build_problems(case, 0))
