"""Reads outside a tensor, declared padding, and results in a kernel's own workspace."""

import pytest

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner
from conformance.errors import InputError
from conformance.executors.in_process import InProcess

STEPS = {
    "PastX": "peek(x, x.nbytes)",
    "BeforeX": "peek(x, -1)",
    "PastScale": "peek(scale, scale.nbytes)",
    "PastBuffer": "buffer = torch.empty(64); peek(buffer, 256)",
    "PastOwnBuffer": "torch.ops.acme.scratch(x, 256)",
    "InsideOwnBuffer": "torch.ops.acme.scratch(x, 255)",
    "WholeVectors": "peek(x, -(-x.nbytes // 16) * 16 - 1)",
    "NeedsAlignment": "x.data_ptr() % 16 == 0 or os.abort()",
    "Resizing": "torch.add(x, x, out=torch.empty(1, dtype=x.dtype).resize_(0)); torch.empty(1).resize_(1 << 16)",
}
BACKEND = """
class {name}(Backend):
    @implements("fp8_quant", {declared})
    def quantize(self, x, scale):
        {step}
        return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale
"""
OTHERS = """
import ctypes, os

def peek(tensor, offset, count=1):
    return ctypes.string_at(tensor.data_ptr() + offset, count)

def scratch(x, offset):
    # Its allocation reaches the dispatcher as one from C++ does.
    assert not torch._C._is_torch_function_mode_enabled()
    peek(x.new_empty(256, dtype=torch.uint8), offset)

torch.library.define("acme::scratch", "(Tensor x, int offset) -> ()")
torch.library.impl("acme::scratch", "cpu", scratch)

class Reusing(Good):
    turns, kept = 0, {}

    def quantize(self, x, format, granularity):
        q, scale = quantize(x, format, granularity)
        self.turns += 1
        return self.kept.setdefault((q.shape, self.turns % 2), q.clone()).copy_(q), scale

class Declared(Reusing):
    @implements("fp8_quant", returns_workspace=True)
    def quantize(self, x, format, granularity):
        return super().quantize(x, format, granularity)

class Constant(Backend):
    kept = {}

    @implements("fp8_quant")
    def quantize(self, x, scale):
        q = (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return q, self.kept.setdefault(scale.item(), scale.clone())
"""


@pytest.fixture(scope="module")
def run(module_project, pool):
    module_project.add_backends(OTHERS)
    for name, step in STEPS.items():
        module_project.add_backends(BACKEND.format(name=name, step=step, declared=""))
    for name, size in (("Padded", 40), ("PaddedTooLittle", 38)):
        step = "assert peek(x, x.nbytes, 40)[:38] == bytes(38)"
        module_project.add_backends(BACKEND.format(name=name, step=step, declared=f"padding={{'x': {size}}}"))
    module_project.add_backends(BACKEND.format(name="Misspelt", step="", declared="padding={'scal': 4}"))

    def run(name, executor=pool, **grid):
        case = make_case("fp8_quant", **{"m": 3, "k": 33, "static": True} | grid)
        (task,) = tasks_of(case, executor.inspect([f"{module_project.path / 'backends.py'}:{name}"]))
        return Runner(executor).run(task)

    return run


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("PastX", "reads past the end of x"),
        ("BeforeX", "reads before the start of x"),
        ("PastScale", "reads past the end of scale"),
        ("PastBuffer", "reads past the end of a buffer that it allocates"),
        ("PastOwnBuffer", "reads past the end of a buffer that it allocates"),
        ("WholeVectors", "reads past the end of x"),
        ("PaddedTooLittle", "reads past the end of x"),
    ],
)
def test_a_discarded_read_fails_with_its_tensor_and_side(run, name, cause):
    result = run(name)
    assert (result.status, result.check, result.cause) == ("failed", "memory", cause)


@pytest.mark.parametrize("name", ["NeedsAlignment", "InsideOwnBuffer", "Resizing", "Padded", "Declared", "Constant"])
def test_what_is_legal_passes(run, name):
    result = run(name, static=name != "Declared")
    assert result.status == "passed", result.message


def test_in_this_process_a_stray_read_is_no_crash(run):
    with InProcess() as here:
        assert run("PastX", here, k=32).cause == "reads past the end of x"
        assert run("BeforeX", here).cause == "reads before the start of x"
        assert run("Padded", here).status == "passed"


def test_a_result_that_a_later_call_overwrites_fails(run):
    result = run("Reusing", static=False)
    assert result.cause == "overwrites the result of an earlier call" and "returns_workspace=True" in result.message


def test_padding_names_an_argument(run):
    with pytest.raises(InputError, match="no argument 'scal'; did you mean 'scale'"):
        run("Misspelt")
