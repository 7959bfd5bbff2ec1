"""Real tensors: from files, whole and damaged, and as a user's own arguments."""

import zipfile

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from conformance.cases import inputs as problems
from conformance.cases.inputs import build_problems
from conformance.cases.suites import load_suite
from conformance.errors import InputError
from conformance.files.tensors.reading import read_tensor, tensor_names
from conformance.op.calls import TooLarge

X = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
BLOCKS = gguf.quantize(X, gguf.GGMLQuantizationType.Q8_0)


@pytest.fixture
def folder(tmp_path):
    np.savez(tmp_path / "t.npz", x=X, blocks=BLOCKS, short=X[:, :32], row=X[0], scale=np.float64(0.5))
    kinds = {"x": np.float32, "half": ml_dtypes.bfloat16, "fp8": ml_dtypes.float8_e4m3fn}
    safetensors.numpy.save_file({name: X.astype(kind) for name, kind in kinds.items()}, tmp_path / "t.safetensors")
    writer = gguf.GGUFWriter(tmp_path / "t.gguf", "llama")
    writer.add_array("tokens", ["a", "bc"])
    writer.add_array("scores", [1.0, 2.0])
    writer.add_custom_alignment(64)
    writer.add_tensor("blocks", BLOCKS, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("x", X)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path


def cases(folder, entries):
    (folder / "s.yaml").write_text(f"suite: s\ncases: {entries}\n")
    return load_suite(folder / "s.yaml")


def problem(folder, entry):
    (case,) = cases(folder, entry)
    (built,) = build_problems(case, 0)
    return built


@pytest.mark.parametrize("kind", ["npz", "safetensors", "gguf"])
def test_a_tensor_comes_back_as_it_was_saved(folder, kind):
    np.testing.assert_array_equal(read_tensor(folder / f"t.{kind}", "x").array, X, strict=True)


def test_narrow_types_and_blocks_keep_their_bits(folder):
    for name, kind in (("half", ml_dtypes.bfloat16), ("fp8", ml_dtypes.float8_e4m3fn)):
        array = read_tensor(folder / "t.safetensors", name).array
        assert (array.dtype, array.tobytes()) == (kind, X.astype(kind).tobytes())
    stored = read_tensor(folder / "t.gguf", "blocks")
    assert stored.qtype == "Q8_0"
    np.testing.assert_array_equal(stored.array, BLOCKS, strict=True)


def test_a_pattern_gives_a_case_for_each_tensor(folder):
    found = cases(folder, "{op: fp8_quant, source: {file: t.safetensors}}")
    assert [case.id for case in found] == [
        f"fp8_quant-e4m3fn-tensor-float16-t.safetensors:{name}" for name in ("fp8", "half", "x")
    ]
    (built,) = build_problems(found[0], 0)
    np.testing.assert_array_equal(built.values("x"), X.astype(ml_dtypes.float8_e4m3fn).astype(np.float64))


@pytest.mark.parametrize("kind", ["npz", "safetensors", "gguf"])
def test_a_truncated_file_is_refused_by_name(folder, kind):
    content = (folder / f"t.{kind}").read_bytes()
    for length in [*range(0, 300, 7), len(content) // 2, len(content) - 1]:
        (path := folder / f"cut{length}.{kind}").write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"cut{length}\.{kind}: damaged or truncated"):
            tensor_names(path)


@pytest.mark.parametrize("kind", ["npz", "safetensors", "gguf"])
def test_a_fuzzed_header_is_read_or_refused_by_name(folder, kind):
    content, rng, refused = (folder / f"t.{kind}").read_bytes(), np.random.default_rng(0), 0
    for trial in range(200):
        fuzzed = np.frombuffer(content, np.uint8).copy()
        fuzzed[rng.integers(0, 260, 2)] = rng.choice([0, 1, 9, 57, 127, 255], 2)
        (path := folder / f"{trial}.{kind}").write_bytes(fuzzed.tobytes())
        try:
            assert all(read_tensor(path, name).array.nbytes < len(content) for name in tensor_names(path))
        except InputError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused > 20


def test_an_npz_cannot_claim_more_than_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 20,) * 2})
    with pytest.raises(InputError, match="is not its shape"):
        tensor_names(tmp_path / "big.npz")


def test_pickled_objects_are_not_read(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{"a": 1}]))
    with pytest.raises(InputError, match="pickled objects"):
        read_tensor(tmp_path / "objects.npz", "x")


def test_a_tensor_too_large_for_the_machine_is_gated_unread(folder, monkeypatch):
    monkeypatch.setattr(problems, "usable_memory", lambda: 1000)
    monkeypatch.delattr(problems, "read_tensor")
    with pytest.raises(TooLarge, match="of memory"):
        problem(folder, "{op: fp8_quant, source: {file: t.npz, tensors: x}}")


def test_two_files_cannot_share_an_id(folder):
    (folder / "other").mkdir()
    np.savez(folder / "other/t.npz", x=2 * X)
    entries = ", ".join(f"{{op: fp8_quant, source: {{file: {file}, tensors: x}}}}" for file in ("t.npz", "other/t.npz"))
    with pytest.raises(InputError, match="also the id of other tensors"):
        cases(folder, f"[{entries}]")


def test_own_arguments_decide_the_parameters(folder):
    built = problem(folder, "{op: gguf_matmul, source: {file: t.gguf, arguments: {x: x, blocks: blocks}}}")
    p = built.params
    assert (p.qtype, p.dtype, p.m, p.n, p.k) == ("Q8_0", "float32", 4, 4, 64)
    np.testing.assert_array_equal(built.arguments["blocks"], BLOCKS)


def test_own_arguments_are_rounded_to_the_cases_dtype(folder):
    entry = "{op: fp8_quant, grid: {dtype: half}, source: {file: t.npz, arguments: {x: x, scale: scale}}}"
    built = problem(folder, entry)
    np.testing.assert_array_equal(built.arguments["x"], X.astype(np.float16), strict=True)
    np.testing.assert_array_equal(built.arguments["scale"], np.float32([[0.5]]), strict=True)
    assert built.params.static


@pytest.mark.parametrize(
    ("op", "grid", "arguments", "message"),
    [
        ("fp8_quant", "dtype: half", "x: row", r"do not fit fp8_quant: x \[64\]"),
        ("fp8_quant", "dtype: half", "x: blocks", "x must be float16, not uint8"),
        ("fp8_quant", "k: 8", "x: x", "the grid gives k 8, and the tensors 64"),
        ("fp8_quant", "static: true", "x: x", "scale is missing"),
        ("fp8_quant", "granularity: token", "x: x, scale: row", r"scale must have the shape \[4, 1\]"),
        ("gguf_matmul", "qtype: Q8_0", "x: short, blocks: blocks", r"x must have the shape \[4, 64\]"),
        ("gguf_matmul", "qtype: Q4_0", "x: x, blocks: blocks", "must have the shape"),
        ("gguf_matmul", "qtype: Q8_0", "x: x", "also needs blocks"),
        ("gguf_matmul", "qtype: Q8_0", "x: x, block: blocks", "did you mean 'blocks'"),
        ("gguf_matmul", "qtype: Q8_0", "x: x, blocks: blocs", "did you mean 'blocks'"),
    ],
)
def test_own_arguments_that_do_not_fit(folder, op, grid, arguments, message):
    with pytest.raises(InputError, match=rf"s\.yaml:2: .*{message}"):
        problem(folder, f"{{op: {op}, grid: {{{grid}}}, source: {{file: t.npz, arguments: {{{arguments}}}}}}}")
