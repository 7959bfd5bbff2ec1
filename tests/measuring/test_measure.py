import json

import pytest

from conformance import Numerics
from conformance.cases import Case, Task
from conformance.engine import Runner
from conformance.engine.measurement import measurement
from conformance.executors.in_process import InProcess
from conformance.files.known_failures.matching import KnownFailures
from conformance.ops import get_op

CATALOGUE = "conformance.selfcheck.catalogue"


def measured(name):
    with InProcess() as here:
        (backend,) = here.inspect([f"{CATALOGUE}:{name}"])
        op = get_op(backend.methods[0].op)
        like = Case(op.name, dict.fromkeys(op.parameters), next(iter(op.patterns)))
        return measurement(Runner(here, keep=1), Task(like, backend, backend.methods[0]), KnownFailures([]))


@pytest.mark.parametrize(
    ("name", "numerics"),
    [
        ("scaled_mm_undeclared_truncation", Numerics(accumulator_bits=14, promote_every=128)),
        ("scaled_mm_late_bias", Numerics(bias_after_rounding=True)),
        ("gguf_matvec_undeclared_int8", Numerics(activation_block=32)),
        ("awq_matmul_stored_offsets", Numerics(intermediates="bfloat16", offsets="bfloat16")),
        ("int8_quant_ties_away", Numerics(ties="away")),
        ("nvfp4_quant_eighth_for_zero", Numerics(zero_scale=0.125)),
    ],
)
def test_an_arithmetic_is_recovered(name, numerics):
    assert measured(name).numerics == numerics


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("fp8_quant_margin_on_amax", "scale is 1.000015× the reference"),
        ("gguf_matmul_one_activation_of_4096", "they stay as they are when its inputs move"),
        ("fp8_quant_least_code", "it makes some subnormal results zero, and keeps others"),
        ("gguf_dequant_truncates", "they all go one way"),
    ],
)
def test_a_fault_that_fits_under_looser_limits_is_no_arithmetic(name, reason):
    found = measured(name)
    assert found.numerics is None
    assert reason in str(found)


def test_the_command_writes_its_findings_and_fails_on_a_fault(project):
    project.add_backends("""
        class Cautious(Backend):
            @implements("fp8_quant", granularity=["token"], where="m > 0", numerics=Numerics(intermediates="bfloat16"))
            def quantize(self, x, format, granularity):
                return quantize(x, format, granularity)
    """)
    backends = ["--backend=backends.py:Cautious", "--backend=backends.py:Doubled"]
    finished = project.cli("measure", *backends, "--results=found.json")
    methods = json.loads((project.path / "found.json").read_text())["methods"]
    assert [(each["backend"], each["method"], each["op"], each["numerics"]) for each in methods] == [
        ("Cautious", "quantize", "fp8_quant", {}),
        ("doubled", "quantize", "fp8_quant", None),
    ]
    assert finished.returncode == 1
    assert "its declaration is looser than it needs, in intermediates='bfloat16'" in finished.output
