"""Needs an NVIDIA GPU and Triton, which comes with torch's CUDA builds."""

import re
import shlex
import shutil

import pytest
import torch

import conformance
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

    @implements(
        "scaled_mm",
        format=["e4m3fn"],
        granularity=["tensor"],
        layouts=["contiguous"],
        where="m > 0 and n % 16 == 0 and k % 16 == 0",
        numerics=Numerics(accumulator_bits=14, promote_every=128),
    )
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


KERNELS = '''
import functools

SOURCE = """
extern "C" __global__ void peek(const volatile char* x, int offset) { (void)x[offset]; }

extern "C" __global__ void rotate(float* out, int waits) {
  __shared__ float values[64];
  values[threadIdx.x] = threadIdx.x;
  if (waits) __syncthreads();
  out[threadIdx.x] = values[63 - threadIdx.x];
}
"""


@functools.cache
def kernel(name):
    return torch.cuda._compile_kernel(SOURCE, name, nvcc_options=["-lineinfo"])


class Extra(Good):
    device = "cuda"

    def quantize(self, x, format, granularity):
        self.extra(x)
        return quantize(x, format, granularity)


class Sound(Extra):
    def extra(self, x):
        kernel("peek")(args=[x, x.nbytes - 1])
        kernel("rotate")(block=(64, 1, 1), args=[torch.empty(64, device="cuda"), 1])


class PastX(Extra):
    def extra(self, x):
        kernel("peek")(args=[x, x.nbytes])


class BeforeX(Extra):
    def extra(self, x):
        kernel("peek")(args=[x, -1])


class PastBuffer(Extra):
    def extra(self, x):
        kernel("peek")(args=[torch.empty(64, device="cuda"), 256])


class PastCopy(Extra):
    def extra(self, x):
        kernel("peek")(args=[x.clone(), x.nbytes])


class Racing(Extra):
    def extra(self, x):
        kernel("rotate")(block=(64, 1, 1), args=[torch.empty(64, device="cuda"), 0])
'''


@pytest.mark.skipif(gpu_driver() != "nvidia", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Sound", ""),
        ("PastX", "reads past the end of x"),
        ("BeforeX", "reads before the start of x"),
        ("PastBuffer", "reads past the end of a buffer that it allocates"),
    ],
)
def test_a_discarded_read_fails_with_its_tensor_and_side(pool, project, name, cause):
    project.add_backends(KERNELS)
    (task,) = tasks_of(make_case("fp8_quant", m=3, k=32), pool.inspect([f"{project.path}/backends.py:{name}"]))
    result = Runner(pool).run(task)
    assert (result.status, result.cause) == ("failed" if cause else "passed", cause), result.message


@pytest.mark.skipif(gpu_driver() != "nvidia" or not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_what_the_sanitizer_finds_fails_with_kernel_and_line(project):
    project.add_backends(KERNELS)
    tools = ["--sanitize=memcheck", "--sanitize=racecheck", "-k", "e5m2 and token"]
    finished = project.run(*tools, backends=("Sound", "PastCopy", "Racing"))
    print(finished.output)
    sound, past, racing = (finished.cases(name)[0] for name in ("Sound", "PastCopy", "Racing"))
    assert (sound["status"], sound["sanitized"]) == ("passed", ["memcheck", "racecheck"])
    assert re.fullmatch(r"memcheck: invalid __global__ read in peek, at \S+:\d+", past["cause"])
    assert re.fullmatch(r"racecheck: a race in shared memory in rotate, at \S+:\d+ and \S+:\d+", racing["cause"])
    assert racing["replay"].endswith("--sanitize racecheck")
    again = project.cli(*shlex.split(racing["replay"])[1:])
    assert again.returncode == 1 and racing["cause"] in again.output


@pytest.mark.skipif(gpu_driver() != "nvidia", reason="needs an NVIDIA GPU")
def test_the_functions_take_tensors_on_a_gpu():
    def product(a, b, a_scale, b_scale, out_dtype):
        return (a.float() @ b.float().T * a_scale * b_scale).to(out_dtype)

    a, b = (torch.randn(rows, 256, device="cuda").to(torch.float8_e4m3fn) for rows in (33, 64))
    scale = torch.full((1, 1), 0.37, device="cuda")
    given = {"a": a, "b": b, "a_scale": scale, "b_scale": scale, "out_dtype": torch.bfloat16}
    conformance.check("scaled_mm", product, **given)
    conformance.assert_output("scaled_mm", product(**given), **given)
    with pytest.raises(AssertionError, match="2× the reference"):
        conformance.assert_output("scaled_mm", 2 * product(**given), **given)
    with pytest.raises(AssertionError, match="changed its input a"):
        conformance.check("scaled_mm", lambda **named: (product(**given), named["a"].zero_())[0], **given)
