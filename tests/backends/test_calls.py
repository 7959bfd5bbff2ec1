"""How a backend is called in its worker: arguments, hooks, `prepare`, numpy, DLPack and staging."""

import pytest

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner

BACKENDS = """
import os
from pathlib import Path

import ml_dtypes
import numpy as np


def log(word):
    with Path(__file__).with_name("log").open("a") as file:
        print(word, file=file)


class Hooked(Backend):
    env = {"ACME_MODE": "fast"}

    def setup(self): log(f"setup:{os.environ['ACME_MODE']}")
    def teardown(self): log("teardown")
    def before_case(self): log("before")
    def after_case(self): log("after")
    def synchronize(self): log("synchronize")
    def facts(self): return {"acme.gen": 3}
    def describe(self): return {"device": "Acme NPU", "driver": 7}

    # Public names that the harness does not reserve are the vendor's.
    run = prepare = methods = call = device_count = None

    @implements("fp8_quant", requires="acme.gen>=3")
    def current(self, granularity, format, x, scale):
        log("call")
        assert scale is None
        return quantize(x, format, granularity)

    @implements("fp8_quant", requires="acme.gen>=4")
    def future(self, x): ...

    @implements("fp8_quant", requires='has("no_such_module:symbol")')
    def optional(self, x): ...


def widen(x):
    return {"wide": x.float()}


class Prepared(Backend):
    def repack(self, x):
        return {"x": x.float()}

    @implements("fp8_quant", prepare=widen)
    def by_function(self, wide, format, granularity):
        return quantize(wide, format, granularity)

    @implements("fp8_quant", prepare=repack)
    def by_method(self, x, format, granularity):
        assert x.dtype == torch.float32
        return quantize(x, format, granularity)

    @implements("fp8_quant", prepare="repack")
    def by_name(self, x, format, granularity):
        return self.by_method(x, format, granularity)


class Numpy(Backend):
    arrays = "numpy"

    @implements("fp8_quant")
    def quantize(self, x):
        assert isinstance(x, np.ndarray) and x.dtype == ml_dtypes.bfloat16
        x, scale = x.astype(np.float32), self.empty((1, 1), np.float32)
        scale[...] = np.abs(x).max() / 448
        return (x / scale).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn), scale


class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class Returning(Backend):
    @implements("fp8_quant")
    def dlpack(self, x, format, granularity):
        return [Foreign(output) for output in quantize(x, format, granularity)]

    @implements("fp8_quant")
    def numpy(self, x, format, granularity):
        q, scale = quantize(x, format, granularity)
        return q.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn), scale.numpy()


class Staged(Good):
    staged = True


class Careless(Backend):
    @implements("fp8_quant")
    def raises(self, x):
        raise NotImplementedError("not yet")

    @implements("fp8_quant")
    def gives_up(self, x):
        raise Unavailable("too late")

    @implements("fp8_quant")
    def overruns(self, x, format, granularity):
        self.empty((4,), torch.float32).as_strided((5,), (1,)).zero_()
        return quantize(x, format, granularity)


class Missing(Good):
    def setup(self):
        raise Unavailable("there is no driver")
"""


@pytest.fixture(scope="module")
def runner(module_project, pool):
    module_project.add_backends(BACKENDS)
    return Runner(pool)


@pytest.fixture
def run(runner, module_project):
    """The results of one case by method, with the backend's worker stopped afterwards."""

    def run(name, **values):
        spec = f"{module_project.path / 'backends.py'}:{name}"
        tasks = tasks_of(make_case("fp8_quant", m=3, k=32, **values), runner.pool.inspect([spec]))
        results = {result.method: result for result in map(runner.run, tasks)}
        runner.pool.stop(spec)
        return results

    return run


def statuses(results):
    return {method: result.status for method, result in results.items()}


def test_hooks_run_in_order_and_facts_gate_methods(run, runner, module_project):
    assert statuses(run("Hooked")) == {"current": "passed", "future": "gated", "optional": "unavailable"}
    setup, before, *calls, after, teardown = (module_project.path / "log").read_text().split()
    assert (setup, before, after, teardown) == ("setup:fast", "before", "after", "teardown")
    assert calls and calls == ["call", "synchronize"] * (len(calls) // 2)
    assert runner.descriptions["Hooked"]["hardware"] == "Acme NPU"
    assert runner.descriptions["Hooked"]["description"]["driver"] == "7"


def test_prepare_replaces_and_adds_arguments(run):
    assert statuses(run("Prepared")) == dict.fromkeys(["by_function", "by_method", "by_name"], "passed")


@pytest.mark.parametrize("layout", [None, "transposed", "unaligned"])
def test_a_numpy_backend_gets_host_arrays(run, layout):
    assert statuses(run("Numpy", dtype="bfloat16", layout=layout)) == {"quantize": "passed"}


def test_any_backend_may_return_numpy_or_dlpack(run):
    assert statuses(run("Returning")) == {"dlpack": "passed", "numpy": "passed"}


def test_a_staged_backends_memory_and_strides_are_not_observed(run):
    result = run("Staged", layout="sliced")["quantize"]
    assert (result.status, result.not_observed) == ("passed", ["memory", "strides"])
    assert run("Good")["quantize"].not_observed == []


def test_an_exception_in_a_claimed_case_is_a_failure_and_empty_is_guarded(run):
    results = run("Careless")
    assert set(statuses(results).values()) == {"failed"}
    assert "NotImplementedError: not yet" in results["raises"].message
    assert results["overruns"].check == "memory"


def test_setup_may_declare_the_backend_unavailable(run):
    result = run("Missing")["quantize"]
    assert (result.status, result.message) == ("unavailable", "there is no driver")
