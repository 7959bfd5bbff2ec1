"""Real tensors: from files, whole and damaged, and as a user's own arguments."""

import json
import struct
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
from conformance.files.tensors.reading import read_tensor, tensor_headers, tensor_names
from conformance.op.calls import TooLarge
from conformance.references.checkpoint.reader import open_checkpoint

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
    for kind in (
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float32",
        "float64",
        "bool",
    ):
        getattr(writer, f"add_{kind}")(kind[0] + kind[-2:], 100 if kind[0] in "ub" else -100)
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


def safetensors_file(data_bytes, **entries):
    fields = ("dtype", "shape", "data_offsets")
    header = json.dumps({name: dict(zip(fields, entry, strict=False)) for name, entry in entries.items()}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(data_bytes)


def gguf_file(*pairs, tensors=(), version=3):
    """A pair is a key with its type and value as bytes; a tensor is its name, its length and its type."""
    parts = [struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(pairs))]
    parts += [struct.pack("<Q", len(key)) + key + value for key, value in pairs]
    parts += [struct.pack("<Q1sIQIQ", 1, name, 1, length, kind, 0) for name, length, kind in tensors]
    return b"".join(parts) + bytes(128)


HOSTILE = [
    ("safetensors", b"version https://git-lfs", "Git LFS pointer"),
    ("safetensors", struct.pack("<Q", 1 << 62) + b"{}", "truncated inside its header"),
    ("safetensors", struct.pack("<Q", 100_000) + b"[" * 100_000, "its header is damaged"),
    ("safetensors", safetensors_file(4, a=("F32", [1])), "a has a damaged header entry"),
    ("safetensors", safetensors_file(4, a=("F32", [2], [0, 4])), "a has 4 bytes, which is no F32 tensor"),
    ("safetensors", safetensors_file(4, a=("F32", [-1, -1], [0, 4])), "a has 4 bytes"),
    ("safetensors", safetensors_file(4, a=("F32", [1 << 40], [0, 1 << 42])), "a is truncated"),
    ("safetensors", safetensors_file(4, a=("F3", [1], [0, 4])), "a has the unknown dtype 'F3'"),
    ("safetensors", safetensors_file(6, a=("F32", [1], [0, 4]), b=("F32", [1], [2, 6])), "offset.*`b`"),
    ("gguf", b"<html>", "does not start with GGUF"),
    ("gguf", gguf_file(version=3 << 24), "little-endian"),
    ("gguf", gguf_file((b"k", struct.pack("<IIQ", 9, 8, 1 << 60))), "more than the file can hold"),
    ("gguf", gguf_file((b"k", struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000)), "nested too deep"),
    ("gguf", gguf_file(*[(b"k", struct.pack("<II", 4, 1))] * 2), "the key 'k' twice"),
    ("gguf", gguf_file((b"general.alignment", struct.pack("<II", 4, 0))), "no power of two"),
    ("gguf", gguf_file(tensors=[(b"a", 1, 0)] * 2), "the same name"),
    ("gguf", gguf_file(tensors=[(b"a", 33, 8)]), "rows of a are no whole number of Q8_0 blocks"),
    ("gguf", gguf_file(tensors=[(b"a", 1 << 60, 0)]), "a is truncated"),
]


@pytest.mark.parametrize("read", [tensor_names, open_checkpoint])
@pytest.mark.parametrize(("kind", "content", "said"), HOSTILE, ids=[said for *_, said in HOSTILE])
def test_a_source_and_a_checkpoint_refuse_the_same_headers(tmp_path, read, kind, content, said):
    (path := tmp_path / f"model.{kind}").write_bytes(content)
    with pytest.raises(InputError, match=rf"model\.{kind}: .*{said}"):
        read(path)


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("safetensors", safetensors_file(12, a=("F32", [1], [0, 4]), b=("C64", [1], [4, 12]))),
        ("gguf", gguf_file(tensors=[(b"a", 1, 0), (b"b", 1, 999)])),
    ],
    ids=["safetensors", "gguf"],
)
def test_an_unknown_type_spoils_a_checkpoint_but_only_one_tensor_of_a_source(tmp_path, kind, content):
    (path := tmp_path / f"model.{kind}").write_bytes(content)
    assert read_tensor(path, "a").array.tolist() == [0]
    with pytest.raises(InputError, match="b is not of a type of numbers"):
        read_tensor(path, "b")
    with pytest.raises(InputError, match="b has the unknown dtype"):
        open_checkpoint(path)


def test_a_gguf_header_is_read_as_the_gguf_library_reads_it(folder):
    library = gguf.GGUFReader(folder / "t.gguf")
    plain = {name: field.contents() for name, field in library.fields.items() if len(field.types) == 1}
    assert open_checkpoint(folder / "t.gguf").settings == plain
    ours = {name: (tensor.offset, tensor.elements) for name, tensor in tensor_headers(folder / "t.gguf").items()}
    assert ours == {tensor.name: (tensor.data_offset, tensor.n_elements) for tensor in library.tensors}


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


def test_every_shipped_case_on_real_tensors_has_a_cost():
    from conformance.cases.fitting.costs import cost
    from conformance.cases.shipped import load_cases

    real = [case for case in load_cases() if case.source]
    assert len({case.op_name for case in real}) > 10
    assert all(cost(case) > 0 for case in real)


def test_a_product_runs_on_a_tensor_that_decides_its_axes(folder):
    from conformance.cases.tasks import tasks_of
    from conformance.engine.runner import Runner
    from conformance.executors.in_process import InProcess

    (case,) = cases(folder, "{op: gguf_matmul, source: {file: t.gguf, tensors: blocks}, grid: {m: 3}}")
    with InProcess() as here:
        assert [Runner(here).run(task).status for task in tasks_of(case, here.inspect(["torch"]))] == ["passed"]
