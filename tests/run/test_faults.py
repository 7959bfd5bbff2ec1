"""Whatever a backend does costs the one case, and the next case passes."""

import os
import signal

import numpy as np
import psutil
import pytest

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner
from conformance.errors import InputError
from conformance.executors.pool import Pool, TimedPool
from conformance.executors.process import WorkerLost
from conformance.op.calls import Call

# What the backend does on a case of two rows, the status that follows, and words of the message.
FAULTS = {
    "segfault": ("print('last words', file=sys.stderr); ctypes.string_at(0)", "crashed", "SIGSEGV", "last words"),
    "abort": ("print('on stdout'); os.abort()", "crashed", "SIGABRT", "on stdout", "in quantize"),
    "abort_with_a_backtrace": (
        "print('no room', *['libacme.so(gemm+0x1f)[0x7f3a]', '#7  0x7f3a in gemm ()'] * 99, sep='\\n'); os.abort()",
        "crashed",
        "no room\nlibacme.so(gemm",
        "in quantize",
    ),
    "exit": ("os._exit(0)", "crashed", "exited with status 0"),
    "killed": ("os.kill(os.getpid(), 9)", "crashed", "SIGKILL", "out of memory"),
    "real_time_signal": ("os.kill(os.getpid(), 40)", "crashed", "signal 40"),
    "sticky": (
        "self.quantize = None; raise RuntimeError('CUDA error: an illegal memory access was encountered')",
        "crashed",
        "lost its device: an illegal memory access",
    ),
    "refused_launch": (
        "raise RuntimeError('CUDA error: invalid argument\\nCompile to enable device-side assertions.')",
        "failed",
        "invalid argument",
    ),
    "hang": ("time.sleep(1e6)", "timeout", "no answer within 1 s"),
    "stopped": ("os.kill(os.getpid(), signal.SIGSTOP)", "timeout", "no answer"),
    "skip": ("import pytest; pytest.skip('not today')", "failed", "Skipped"),
    "system_exit": ("sys.exit(0)", "failed", "SystemExit"),
    "interrupt": ("raise KeyboardInterrupt", "failed", "KeyboardInterrupt"),
    "late_unavailable": ("raise Unavailable('gone')", "failed", "Unavailable"),
    "none": ("return None", "failed", "no tensor"),
    "objects": ("return numpy.array([object()]), scale", "failed", "no tensor"),
    "count": ("return q", "failed", "wrong number"),
    "shape": ("return q[:1], scale", "failed", "wrong shape"),
    "dtype": ("return q, scale.double()", "failed", "wrong dtype"),
    "device": ("return q, scale.to('meta')", "failed", "wrong device"),
    "changed_input": ("x[-1, -1] += 1", "failed", "changed its input x"),
    "before_a_buffer": ("ctypes.memset(torch.empty(4).data_ptr() - 1, 0, 1)", "failed", "wrote before"),
    "past_a_buffer": ("ctypes.memset(torch.empty(4).data_ptr() + 16, 0, 1)", "failed", "wrote past"),
}
FAULTY = """
class {name}(Good):
    def quantize(self, x, format, granularity):
        q, scale = quantize(x, format, granularity)
        if len(x) == 2:
            {fault}
        return q, scale
"""
OTHERS = """
import ctypes, os, signal, subprocess, sys, time
import numpy

SEEN_AT_IMPORT = os.environ.get("ACME_MODE")

class Meddler(Good):
    def setup(self):
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(3)
        torch.manual_seed(1234)
        os.environ["MEDDLED"] = "yes"

class Witness(Good):
    def describe(self):
        state = torch.get_default_dtype(), torch.get_num_threads(), torch.initial_seed() == 1234, os.getenv("MEDDLED")
        return {"state": state}

class Early(Good):
    env = {"ACME_MODE": "fast", "OMP_NUM_THREADS": 2, "MKL_NUM_THREADS": 2}

    def describe(self):
        return {"mode": SEEN_AT_IMPORT, "threads": torch.get_num_threads()}

class Parent(Good):
    def describe(self):
        return {"child": subprocess.Popen(["sleep", "1000"]).pid}

class Missing(Good):
    def setup(self):
        raise Unavailable("libacme is not installed")

class BadSetup(Good):
    def setup(self):
        os.abort()

class SlowSetup(Good):
    def setup(self):
        time.sleep(1e6)

class Hooked(Good):
    calls = 0

    def before_case(self):
        self.calls += 1

    def after_case(self):
        assert self.calls < 2, "second case"

class Hopeless(Good):
    def quantize(self, x, format, granularity):
        os._exit(1)

class HalfHopeless(Good):
    def quantize(self, x, format, granularity):
        return os._exit(1) if format == "e4m3fn" else quantize(x, format, granularity)
"""


@pytest.fixture(scope="module")
def spec(module_project):
    module_project.add_backends(OTHERS)
    for name, (fault, *_) in FAULTS.items():
        module_project.add_backends(FAULTY.format(name=f"{name}_", fault=fault))
    return lambda name: f"{module_project.path}/backends.py:{name}"


def run(runner, spec, *values):
    backends = runner.pool.inspect([spec])
    return [runner.run(task) for each in values for task in tasks_of(make_case("fp8_quant", **each), backends)]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_costs_one_case(pool, spec, name):
    _, status, *words = FAULTS[name]
    (faulty,) = run(Runner(pool, case_timeout=1 if status == "timeout" else 120), spec(f"{name}_"), {"m": 2})
    (after,) = run(Runner(pool), spec(f"{name}_"), {"m": 3})
    assert (faulty.status, after.status) == (status, "passed"), faulty.message
    assert [word for word in words if word not in faulty.message] == [], faulty.message
    assert "conformance/worker" not in faulty.message and faulty.replay.startswith("conformance replay")


def test_a_worker_that_stops_reading_is_a_timeout(pool, spec):
    worker = pool.start(spec("Good")).worker
    os.kill(worker.pid, signal.SIGSTOP)
    with pytest.raises(WorkerLost, match="timeout"):
        worker.request("call", 0, Call({"x": np.zeros(1 << 25, np.uint8)}), timeout=0.2)
    assert run(Runner(pool), spec("Good"), {"m": 512, "k": 1024})[0].status == "passed"


def test_a_fork_server_that_was_killed_is_replaced(pool, spec):
    worker = psutil.Process(pool.start(spec("Good")).worker.pid)
    worker.parent().kill()
    assert [result.status for result in run(Runner(pool), spec("Witness"), {})] == ["passed"]


def test_global_settings_stay_in_their_worker(pool, spec):
    pool.stop(spec("Witness"))
    pool.start(spec("Meddler"))
    assert pool.start(spec("Witness")).description == {"state": "(torch.float32, 1, False, None)"}


def test_env_is_set_before_torch_and_the_backend_are_imported(pool, spec):
    assert pool.start(spec("Early")).description == {"mode": "fast", "threads": str(min(2, psutil.cpu_count(False)))}


def test_what_a_backend_started_ends_with_it(pool, spec):
    child = psutil.Process(int(pool.start(spec("Parent")).description["child"]))
    pool.stop(spec("Parent"))
    _, alive = psutil.wait_procs([child], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_setup_and_hooks(pool, spec):
    (missing,) = run(Runner(pool), spec("Missing"), {})
    assert (missing.status, missing.message) == ("unavailable", "libacme is not installed")
    (dying,) = run(Runner(pool), spec("BadSetup"), {})
    assert dying.status == "crashed" and "SIGABRT while the backend was set up" in dying.message
    first, second = run(Runner(pool), spec("Hooked"), {"m": 1}, {"m": 2})
    assert (first.status, second.status, second.cause) == ("passed", "failed", "after_case raises AssertionError")


def test_a_setup_that_hangs_is_waited_for_once(pool, spec, monkeypatch):
    backends = pool.inspect([spec("SlowSetup")])
    (task,) = tasks_of(make_case("fp8_quant"), backends)
    monkeypatch.setattr(pool, "start_seconds", 0.5)
    first = Runner(pool).run(task)
    assert first.status == "timeout" and "0.5 s while the backend was set up" in first.message
    monkeypatch.undo()
    assert Runner(pool).run(task).message == first.message


def test_a_backend_that_always_crashes_is_given_up_on(pool, spec):
    results = run(Runner(pool), spec("Hopeless"), *({"m": m} for m in range(1, 41)))
    assert [result.status for result in results] == ["crashed"] * 10 + ["not_run"] * 30
    assert "gave up on Hopeless.quantize" in results[-1].message


def test_a_format_that_works_is_still_reached(pool, spec):
    values = [{"format": format, "m": m} for format in ("e4m3fn", "e5m2") for m in range(1, 13)]
    assert [result.status for result in run(Runner(pool), spec("HalfHopeless"), *values)][12:] == ["passed"] * 12


def test_a_fork_server_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is damaged')")
    monkeypatch.syspath_prepend(tmp_path)
    with Pool() as pool, pytest.raises(InputError, match="libtorch is damaged"):
        pool.inspect(["torch"])


@pytest.mark.parametrize(("kind", "tunables"), [(Pool, "glibc.malloc.hugetlb=1"), (TimedPool, "")])
def test_only_a_worker_that_is_not_timed_gets_huge_pages(project, monkeypatch, kind, tunables):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    project.add_backends("""
import os
from conformance.backends.torch import TorchOps
class Told(TorchOps):
    def describe(self): return {"tunables": os.environ["GLIBC_TUNABLES"]}
""")
    with kind() as pool:
        assert pool.start(f"{project.path / 'backends.py'}:Told").description["tunables"] == tunables
