"""No declaration makes a pass of an answer that is plainly wrong."""

from dataclasses import replace

import pytest

from conformance.api import Numerics
from conformance.cases.precision import precision_class
from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner
from conformance.executors.in_process import InProcess
from conformance.files.results import objections

BACKENDS = """
from conformance.backends.torch.gguf_blocks import decode

def product(name, gain, **numerics):
    def matmul(self, x, blocks, qtype):
        return (gain * x.float() @ decode(blocks, qtype).T).to(x.dtype)

    declared = implements("gguf_matmul", numerics=Numerics(**numerics))
    globals()[name] = type(name, (Backend,), {"matmul": declared(matmul)})

product("Zeros", 0, accumulator_bits=2, intermediates="float16")
product("TooLarge", 1.2, accumulator_bits=8)
product("RightButLoose", 1, accumulator_bits=8)
product("RightInClassD", 1, accumulator_bits=14)
product("TooSmallInClassD", 0.8, accumulator_bits=14, flush_subnormals=True)

class Floored(Backend):
    @implements("int8_quant", numerics=Numerics(min_scale=1e30))
    def quantize(self, x):
        codes = torch.full(x.shape, -128, dtype=torch.int8)
        return codes, torch.full((1, 1), 1e30), codes[:1, :1].int()

def clipped(name, limit, **numerics):
    def quantize(self, x):
        scale = x.float().abs().amax().reshape(1, 1) / limit
        return (x.float() / scale).to(torch.float8_e4m3fnuz), scale

    declared = implements("fp8_quant", format=["e4m3fnuz"], granularity=["tensor"], numerics=Numerics(**numerics))
    globals()[name] = type(name, (Backend,), {"quantize": declared(quantize)})

clipped("Declares224", 224, fp8_max=224)
clipped("Hides224", 224)
clipped("Declares224Uses200", 200, fp8_max=224)
"""
LONG_SUM = make_case("gguf_matmul", qtype="Q8_0", m=4, n=8, k=8192)


@pytest.fixture(scope="module")
def run(module_project):
    module_project.add_backends(BACKENDS)

    def run(name, case=LONG_SUM):
        with InProcess() as here:
            (task,) = tasks_of(case, here.inspect([f"{module_project.path / 'backends.py'}:{name}"]))
            return Runner(here).run(task)

    return run


@pytest.mark.parametrize(("name", "bits"), [("Zeros", 2), ("TooLarge", 8), ("RightButLoose", 8)])
def test_without_a_class_such_limits_fail_and_name_their_field(run, name, bits):
    result = run(name)
    assert result.status == "failed" and f"under accumulator_bits={bits}, the limits admit" in result.message


def test_a_floor_that_loses_every_value_fails(run):
    result = run("Floored", make_case("int8_quant", scheme="asymmetric"))
    assert result.status == "failed" and "under min_scale=1e+30," in result.message


def test_within_a_class_only_the_wrong_answer_is_no_pass(run):
    right, wrong = run("RightInClassD"), run("TooSmallInClassD")
    assert (right.status, wrong.status) == ("passed", "unsupported") and "under accumulator_bits=14," in wrong.message
    assert "1 cases inconclusive, 0 passed" in "".join(objections([right, wrong], [], []))


def test_a_floor_is_measured_in_its_ops_own_scales():
    floored = Numerics(min_scale=2.0**-6)
    assert [precision_class(floored, op) for op in ("nvfp4_quant", "fp8_quant")] == ["A", None]


def test_a_result_gives_the_error_relative_to_the_exact_answer(run):
    assert run("TooLarge").relative_error == pytest.approx(0.2, abs=0.005)
    assert run("Zeros").relative_error == 1
    assert 0 < run("RightInClassD", make_case("gguf_matmul", qtype="Q8_0", m=4, n=8, k=64)).relative_error < 2**-8


def test_probes_and_codes_have_no_relative_error(run):
    probe = run("RightInClassD", make_case("gguf_matmul", qtype="Q8_0", m=4, n=8, k=64, pattern="one_hot"))
    assert (probe.status, probe.relative_error) == ("passed", None)
    codes = run("Floored", make_case("int8_quant", scheme="asymmetric", granularity="tensor", m=4, k=64))
    assert (codes.status, codes.relative_error) == ("failed", None)


@pytest.mark.parametrize(
    ("name", "status"), [("Declares224", "unsupported"), ("Hides224", "failed"), ("Declares224Uses200", "failed")]
)
def test_a_declared_departure_from_a_library_is_no_failure(run, name, status):
    result = run(name, replace(make_case("fp8_quant", format="e4m3fnuz", granularity="tensor"), reference="torch"))
    assert result.status == status, result.message
    assert ("fp8_max=224), the right answer is not the library's" in result.message) == (status == "unsupported")
