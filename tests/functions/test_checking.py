import subprocess
import sys

import numpy as np
import pytest
import torch

import conformance
from conformance import Numerics
from conformance.backends.torch import Torch
from conformance.cases import Case, build_problems
from conformance.executors.in_process import InProcess
from conformance.executors.inspection import named_arguments
from conformance.executors.tensors import as_integers, to_torch
from conformance.ops import all_ops, get_op
from conformance.ops.models import ModelOp

KERNEL_OPS = [name for name, op in all_ops().items() if not isinstance(op, ModelOp) and op.bind().outputs()]


@pytest.fixture(scope="module")
def torch_backend():
    with InProcess() as here:
        return here.inspect(["torch"])[0]


def call_of(name, backend):
    """The torch backend's function for the op's default case, its declaration and its arguments."""
    op = get_op(name)
    case = Case(name, vars(op.bind()), next(iter(op.patterns)))
    method = next(
        each for each in backend.claiming(name, case.params)[0] if each.name not in ("int4pack_mm", "tinygemm")
    )
    arguments = {
        key: to_torch(value)
        if isinstance(value, np.ndarray)
        else getattr(torch, value)
        if key == "out_dtype"
        else value
        for key, value in build_problems(case, 0)[0].arguments.items()
    }
    return getattr(Torch(), method.name), method.numerics, arguments


def mirrored(output):
    first, *rest = output if isinstance(output, tuple) else (output,)
    return (as_integers(first).flip(0, -1).view(first.dtype), *rest)


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_every_kernel_op_passes_a_right_kernel_and_fails_a_wrong_one(name, torch_backend):
    kernel, numerics, arguments = call_of(name, torch_backend)
    named, takes_all = named_arguments(kernel)
    taken = [*get_op(name).arguments, *get_op(name).optional] if takes_all else named

    def called(**given):
        return kernel(**{key: given.get(key) for key in taken})

    output = called(**arguments)
    conformance.check(name, called if takes_all else kernel, numerics=numerics, **arguments)
    conformance.assert_output(name, output, numerics=numerics, **arguments)
    with pytest.raises(AssertionError, match=f"^{name}: "):
        conformance.assert_output(name, mirrored(output), numerics=numerics, **arguments)
    with pytest.raises(AssertionError, match=r"elements of .* are wrong"):
        conformance.check(name, lambda **given: mirrored(called(**given)), **arguments)


@pytest.fixture
def operands():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, 256, generator=generator).to(torch.float8_e4m3fn) for rows in (16, 64))
    a_scale, b_scale = (torch.rand(rows, 1, generator=generator) + 0.5 for rows in (16, 64))
    return {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale}


def product(a, b, a_scale, b_scale):
    return (a.float() * a_scale) @ (b.float() * b_scale).T


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda o: {"b_scale": o["b_scale"].roll(1, 0)}, "takes b_scale from the wrong index along n: the one before"),
        (lambda o: {"a_scale": o["a_scale"] ** 2}, "applies a_scale twice"),
        (lambda o: {"a_scale": 1, "b_scale": 1}, "ignores a_scale and b_scale"),
        (lambda o: {"a": o["a"][:, 16:], "b": o["b"][:, 16:]}, "leaves the first 16 of K out"),
        (lambda o: {"a_scale": o["a_scale"].bfloat16()}, "rounds a_scale to bfloat16"),
    ],
)
def test_the_error_names_the_cause(operands, change, said):
    with pytest.raises(AssertionError, match=said):
        conformance.assert_output("scaled_mm", product(**operands | change(operands)), **operands)


def test_a_declaration_admits_its_arithmetic(operands):
    output = (operands["a"].float() * operands["a_scale"]).bfloat16().float() @ (
        operands["b"].float() * operands["b_scale"]
    ).T
    with pytest.raises(AssertionError):
        conformance.assert_output("scaled_mm", output, **operands)
    conformance.assert_output("scaled_mm", output, numerics=Numerics(intermediates="bfloat16"), **operands)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda o: {"scale_a": 1.0}, "no argument 'scale_a'"),
        (lambda o: {"b_scale": None}, "also needs b_scale"),
        (lambda o: {"b_scale": o["b_scale"].T}, r"b_scale must be float32\[64, 1\]"),
        (lambda o: {"a_scale": o["a_scale"][:, 0]}, "a_scale must have 2 axes"),
        (lambda o: {"a_scale": o["a_scale"].double()}, "a_scale cannot be float64"),
        (lambda o: {"a": "text"}, "a must be a torch tensor"),
    ],
)
def test_a_wrong_name_shape_or_dtype_is_no_assertion_error(operands, change, named):
    with pytest.raises(ValueError, match=named):
        conformance.assert_output("scaled_mm", product(**operands), **operands | change(operands))
    with pytest.raises(ValueError, match=named):
        conformance.check("scaled_mm", product, **operands | change(operands))


def test_check_sees_what_an_output_cannot_show_and_leaves_the_tensors_alone(operands):
    def kernel(a, b, a_scale, b_scale):
        output = product(a, b, a_scale, b_scale).half()
        a_scale.zero_()
        return output

    with pytest.raises(AssertionError, match="changed its input a_scale"):
        conformance.check("scaled_mm", kernel, **operands)
    assert operands["a_scale"].all()


def test_numpy_arguments_and_what_only_the_results_show():
    def per_token(x):
        assert isinstance(x, np.ndarray)
        scale = np.abs(x).max(1, keepdims=True) / 127
        return np.rint(x / scale).astype(np.int8), scale

    x = np.random.default_rng(0).normal(size=(8, 100)).astype(np.float32)
    conformance.check("int8_quant", per_token, x=x)
    with pytest.raises(AssertionError, match="scale has the wrong shape"):
        conformance.check("int8_quant", per_token, x=x, granularity="tensor")


def test_the_import_is_light():
    code = "import sys, conformance; conformance.check; print(*{'torch', 'numpy', 'pytest'} & {*sys.modules})"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip()
