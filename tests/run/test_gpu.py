"""Needs an NVIDIA GPU and Triton, which comes with torch's CUDA builds."""

import pytest
import torch

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner
from conformance.gating.hardware import gpu_driver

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


ACCUMULATORS = """
from conformance import Numerics


class Promoted(Backend):
    device = "cuda"
    fast = False

    @implements("scaled_mm", numerics=Numerics(accumulator_bits=14, promote_every=128))
    def product(self, a, b, a_scale, b_scale, out_dtype):
        return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=out_dtype, use_fast_accum=self.fast)


class Fast(Promoted):
    fast = True
"""


@pytest.mark.skipif(gpu_driver() != "nvidia" or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
def test_fast_accumulation_fails_a_declaration_that_promotion_passes(pool, project):
    project.add_backends(ACCUMULATORS)
    backends = pool.inspect([f"{project.path}/backends.py:{name}" for name in ("Promoted", "Fast")])
    case = make_case("scaled_mm", "uniform", out_dtype="bfloat16", m=16, n=16, k=8192)
    promoted, fast = map(Runner(pool).run, tasks_of(case, backends))
    print(case.id, promoted.status, promoted.share, fast.status, fast.share, fast.message)
    assert (promoted.status, fast.status) == ("passed", "failed")
    assert "narrow accumulator" in fast.message and "Numerics(accumulator_bits=14)" in fast.message


SEQUENCES = """
class OnGpu(Good):
    device = "cuda"


class DefaultStream(OnGpu):
    def quantize(self, x, format, granularity):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return quantize(x, format, granularity)


class Waiting(OnGpu):
    def quantize(self, x, format, granularity):
        x.sum().item()
        return quantize(x, format, granularity)


class BakedIn(OnGpu):
    def quantize(self, x, format, granularity):
        if not torch.cuda.is_current_stream_capturing():
            self.kept = x.clone()
        return quantize(self.kept, format, granularity)
"""


@pytest.mark.skipif(gpu_driver() != "nvidia", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(
    ("name", "sequence", "status", "said"),
    [
        ("OnGpu", "side_stream", "passed", ""),
        ("OnGpu", "graph_replay", "passed", ""),
        ("DefaultStream", "side_stream", "failed", "wrong only on a stream that is not the default"),
        ("BakedIn", "graph_replay", "failed", "wrong only when a captured graph is replayed"),
        ("Waiting", "graph_replay", "unsupported", "cannot be captured"),
    ],
)
def test_streams_and_graphs(pool, project, name, sequence, status, said):
    project.add_backends(SEQUENCES)
    (task,) = tasks_of(
        make_case("fp8_quant", call_sequence=sequence), pool.inspect([f"{project.path}/backends.py:{name}"])
    )
    result = Runner(pool).run(task)
    assert (result.status, said in result.message) == (status, True), result.message


@pytest.mark.skipif(gpu_driver() != "nvidia", reason="needs an NVIDIA GPU")
def test_a_kernel_is_recorded_where_it_is_first_launched(pool, project):
    project.add_backends(SEQUENCES)
    (task,) = tasks_of(make_case("fp8_quant"), pool.inspect([f"{project.path}/backends.py:OnGpu"]))
    runner = Runner(pool)
    assert any("reduce_kernel" in name for name in runner.run(task).kernels)
    assert runner.run(task).kernels == []
