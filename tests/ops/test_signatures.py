"""What follows from a signature agrees with the tensors that the op's patterns make."""

import numpy as np
import pytest

from conformance.cases.inputs import build_problems
from conformance.cases.shipped import load_cases
from conformance.cases.suites import make_case
from conformance.errors import InputError
from conformance.formats.blocks import NVFP4, BlockFormat, Quantized, awq, int4, scaled
from conformance.formats.numbers import E4M3FN, INT4, UINT4, Codebook, IntFormat
from conformance.formats.packing import BYTES, Packing
from conformance.op.signature.operand import stored_parts
from conformance.ops import all_ops
from conformance.references.numpy.blocks import decode, quantize


def sample():
    """A small case for each op and each value of a parameter that is no axis."""
    chosen = {}
    for case in load_cases():
        if case.in_profile("quick") and case.op.elements(case.params) < 1 << 17:
            for name, value in case.values.items():
                if case.op.parameters[name].kind != "count" or not case.op.parameters[name].from_source:
                    chosen.setdefault((case.op_name, name, value), case)
    return {case.id: case for case in chosen.values()}.values()


def test_inputs_have_the_declared_types_and_give_their_axes_back():
    cases = sample()
    assert {case.op_name for case in cases} == {name for name, op in all_ops().items() if op.common}
    for case in cases:
        problem, declared = build_problems(case, 0)[0], case.params.input_tensors
        arrays = {name: value for name, value in problem.arguments.items() if isinstance(value, np.ndarray)}
        made = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        assert made == {name: (each.dtype, each.shape(problem.size_of)) for name, each in declared.items()}, case.id
        read = case.params.changed(**case.op.read_dimensions(problem.arguments))
        assert made == {name: (each.dtype, each.shape(read.size_of)) for name, each in read.input_tensors.items()}
        stated = {name: getattr(read, name) for name in case.values if name != "spare"}  # no tensor shows those
        assert stated.items() <= case.values.items(), case.id


@pytest.mark.parametrize(
    ("op", "values", "says"),
    [
        (
            "gguf_matmul",
            {"qtype": "Q4_K", "k": 300},
            "k = 300 is no multiple of Q4_K's block of 256; the nearest is 256",
        ),
        ("mx_qdq", {"k": 50}, "k = 50 is no multiple of mxfp4's block of 32; the nearest is 64"),
        ("awq_matmul", {"n": 20}, "n = 20 is no multiple of 8"),
        ("awq_moe", {"group_size": 12, "n": 36, "k": 24}, "n = 36 is no multiple of 8.*the nearest is 48"),
        ("awq_moe", {"experts": 2, "topk": 3}, "topk = 3 is more than the 2 experts"),
        ("fp8_quant", {"granularity": "group"}, "group_size goes with"),
    ],
)
def test_values_that_make_no_case_are_refused(op, values, says):
    with pytest.raises(InputError, match=says):
        make_case(op, **values)


def test_flops():
    assert make_case("awq_moe", m=2, n=128, k=256, topk=3).params.flops() == 2 * 2 * 3 * (256 * 256 + 128 * 256)
    assert make_case("awq_expert_matmul", m=2, n=8, k=128, topk=3).params.flops() == 2 * 2 * 3 * 8 * 128
    assert make_case("mx_quant").params.flops() == 0


GPTQ = BlockFormat("gptq", UINT4, (1, 8), "float16", Packing("int32"), Packing("int32", axis=0), transposed=True)
FORMATS = [
    scaled(E4M3FN, "block", 24),
    int4(INT4, 16),
    int4(UINT4, 16),
    awq(32, "bfloat16"),
    NVFP4,
    GPTQ,
    BlockFormat("int5", IntFormat("int5", -16, 15), (1, 32), packing=BYTES),
    BlockFormat("affine", UINT4, (1, 32), "float16", BYTES, offset=True),
    BlockFormat("table", Codebook("table", tuple(np.sinh(np.linspace(-1, 1, 16)))), (1, 64), packing=BYTES),
]


@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: fmt.name)
def test_any_format_quantizes_into_its_declared_parts_and_back(fmt):
    x = np.random.default_rng(0).standard_normal((40, 64))
    parts = quantize(fmt, x)
    stored = {name: (part.dtype.name, part.shape) for name, part in parts._asdict().items() if part is not None}
    assert stored == {name: (each.dtype, each.shape()) for name, each in stored_parts(fmt, 40, 64).items()}
    assert np.linalg.norm(decode(fmt, parts)[0] - x) < 0.13 * np.linalg.norm(x)


def test_gptq_packs_weights_along_k_and_zero_points_along_n():
    weight, zeros = np.full((1, 8), 0x76543210, np.int32), np.array([[0x00000021]], np.int32)
    value, _ = decode(GPTQ, Quantized(weight, np.full((1, 8), 2, np.float16), zeros))
    assert value[:3, :3].tolist() == [[-2, 0, 2], [-4, -2, 0], [0, 2, 4]]
