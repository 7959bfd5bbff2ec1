"""Needs an NVIDIA GPU and Triton, which comes with torch's CUDA builds."""

import pytest

from conformance.gating.hardware import gpu_driver
from conformance.running.plan import tasks_of
from conformance.running.runner import Runner
from conformance.suite.loader import make_case

WILD = """
import triton
import triton.language as tl


@triton.jit
def store_far_away(pointer, offset):
    tl.store(pointer + offset, 1.0)


class Wild(Good):
    device = "cuda"

    def quantize(self, x, format, granularity):
        outputs = quantize(x, format, granularity)
        if len(x) == 2:
            store_far_away[(1,)](outputs[1], 1 << 42)
        return outputs
"""


@pytest.mark.skipif(gpu_driver() != "nvidia", reason="needs an NVIDIA GPU")
def test_the_case_after_an_illegal_memory_access_passes(pool, project):
    project.add_backends(WILD)
    backends, runner = pool.inspect([f"{project.path}/backends.py:Wild"]), Runner(pool)
    results = [runner.run(task) for m in (1, 2, 3) for task in tasks_of(make_case("fp8_quant", m=m), backends)]
    for result in results:
        print(result.id, result.status, result.message.partition("\n")[0])
    assert [result.status for result in results] == ["passed", "crashed", "passed"], results[1].message
    assert "lost its device" in results[1].message and "illegal memory access" in results[1].message
