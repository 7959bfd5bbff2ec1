"""Suite files as people write them: other spellings give the same cases, and mistakes are shown in place."""

import codecs
import re

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from conformance.cases.shipped import data_root, load_cases, shipped_files, suite_files
from conformance.cases.suites import load_suite, make_case
from conformance.errors import InputError
from conformance.files.tree import decode
from conformance.ops import all_ops

CLEAN = """\
suite: café
cases:
  - op: [gguf_matmul]
    inputs: [normal]
    atol: 0.001
    grid:
      qtype: [Q4_K]
      dtype: [float16]
      m: [10]
      k: [256, 1024]
"""
IDS = [f"gguf_matmul-Q4_K-float16-m10-n64-k{k}-normal-atol0.001" for k in (256, 1024)]
seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=200,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "mes suites é.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_suite(path)

    return load


def mistakes(load, content):
    with pytest.raises(InputError) as raised:
        load(content)
    return [line.partition("é.yaml:")[2] for line in str(raised.value).splitlines()]


VARIANTS = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows": CLEAN.encode("cp1252"),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "document marks": f"---\n{CLEAN}...\n---\n",
    "exponent": CLEAN.replace("0.001", "1e-3").replace("1024", "1.024e3"),
    "leading zero": CLEAN.replace("[10]", "[010]"),
    "quoted numbers": CLEAN.replace("[10]", "['10']").replace("0.001", '"0.001"'),
    "fp16": CLEAN.replace("float16", "fp16"),
    "half": CLEAN.replace("float16", "half, torch.float16"),
    "letter case": CLEAN.replace("Q4_K", "q4_k").replace("normal", "Normal").replace("gguf_matmul", "GGUF_matmul"),
    "scalars": re.sub(r"\[(\w+)\]", r"\1", CLEAN),
    "one entry, not a list": CLEAN.replace("  - op", "    op"),
    "anchors": CLEAN.replace("cases:", "define: [&a {m: 10, k: 32}, &q Q4_K]\ncases:")
    .replace("m: [10]", "<<: *a")
    .replace("[Q4_K]", "*q"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_spellings_give_the_same_cases(load, name):
    cases = load(VARIANTS[name])
    assert [(case.id, case.suite) for case in cases] == [(case_id, "café") for case_id in IDS]


def test_a_number_that_stands_for_text_keeps_its_spelling(load):
    (case,) = load("suite: 1.10\ncases: {op: fp8_quant, source: {hub: a/b, file: m.npz, revision: 0123e45}}")
    assert (case.suite, case.source.revision) == ("1.10", "0123e45")


def test_all_mistakes_come_at_once_with_their_lines(load):
    found = mistakes(
        load,
        """\
suite: s
cases:
  - op: fp8_qaunt
  - op: gguf_matmul
    profle: quick
    inputs: nromal
    requires: avx22
    grid:
      dtype: flaot16
      kk: 3
      m: 1
      m: 2
  - op: gguf_dequant
    each:
      - qtype: Q4_K
        k: 100
  - op: fp8_quant
    grid: {m: []}
  - op: fp8_quant
    grid:
  - op: fp8_quant
    source: {file: a.npz, tensor: x}
  - 7
""",
    )
    expected = [
        (3, "did you mean 'fp8_quant'"),
        (5, "did you mean 'profile'"),
        (6, "did you mean 'normal'"),
        (7, "did you mean 'avx2'"),
        (9, "did you mean 'float16'"),
        (10, "did you mean 'k'"),
        (12, "duplicate key 'm'; it is first given on line 11"),
        (16, "256"),
        (18, "the grid is empty"),
        (20, "grid is empty"),
        (22, "did you mean 'tensors'"),
        (23, "must be a mapping"),
    ]
    assert len(found) == len(expected), found
    for got, (line, text) in zip(found, expected, strict=True):
        assert got.startswith(f"{line}: ") and text in got


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252"])
def test_no_character_is_misread_in_the_shortest_file(encoding):
    marks = [""] if encoding == "cp1252" else ["", "\ufeff"]
    for character in bytes(range(0x80, 0x100)).decode("cp1252", "ignore").replace("\xa0", ""):
        for text in (f"a: {character}", f"# 4 {character} 8\n"):
            assert [decode((mark + text).encode(encoding)) for mark in marks] == [text] * len(marks)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
LONG = list(range(1, 200))
REFUSED = {
    "1: the file is empty": "# nothing\n",
    "1: 'cases' is missing": "suite: s\n",
    "2: cases is empty": "suite: s\ncases: []\n",
    "8: a tab": CLEAN.replace("      dtype", "\tdtype"),
    "1: this is the fence": f"```yaml\n{CLEAN}```\n",
    "2: a value that starts with * must be in quotes": "suite: s\ncases: *.x\n",
    "put text that holds ': ' in quotes": "suite: s: t\n",
    "could not find expected ':'": "suite: s\n[x]\ncases: []\n",
    "starts on line 9": CLEAN.replace("[10]", "[10"),
    "12: a second document": f"{CLEAN}---\n{CLEAN}",
    "no anchor &a": "suite: s\ncases: &a [*a]\n",
    "plain data only": "suite: !!python/object/apply:os.getcwd []\n",
    "control character": b"suite: s\n\x00\x01\x02",
    "damaged or truncated": CLEAN.encode("utf-16")[:-1],
    "limit of 1,000,000 values": BOMB,
    "limit of 32 levels": "a: " + "[" * 100_000,
    "limit of 16 MiB": b"#" * (17 << 20),
    "limit of 200,000": f"suite: s\ncases: {{op: fp8_quant, grid: {{m: {LONG}, k: {LONG}, pad_rows_to: {LONG}}}}}",
    "limit of 2^36": "suite: s\ncases: {op: fp8_quant, grid: {m: 1e9, k: 1e9}}",
    "limit of 10,000": "suite: s\ncases: {op: fp8_quant, grid: {repeat: 1e9}}",
    "atol should be a finite number": CLEAN.replace("0.001", "1e999"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(load, message):
    assert any(message in line for line in mistakes(load, REFUSED[message]))


def test_a_case_that_is_declared_twice_keeps_its_smallest_profile(load):
    (case,) = load("suite: s\ncases: [{op: fp8_quant, profile: full}, {op: fp8_quant, profile: standard}]")
    assert case.profile == "standard"


def test_the_index_lists_every_shipped_suite():
    assert sorted(shipped_files()) == sorted(suite_files([data_root() / "suites"]))


def test_ids_are_safe_in_a_shell_and_in_a_filter():
    cases = load_cases()
    assert len(cases) > 1000
    assert [case.id for case in cases if not re.fullmatch(r"[\w.:+/-]+", case.id)] == []


def test_an_id_and_its_seed_are_the_same_in_every_release():
    case = make_case("fp8_quant", format="fp8_e5m2", granularity="group", group_size=128, dtype="bf16", m=3, k=256)
    assert case.id == "fp8_quant-e5m2-group-g128-bfloat16-m3-k256-normal"
    assert case.rng(0).bit_generator.random_raw() == 12460161733309143499
    assert case.rng(1).bit_generator.random_raw() != case.rng(0).bit_generator.random_raw()


VALUES = st.fixed_dictionaries(
    {"m": st.integers(0, 12), "k": st.integers(1, 12), "format": st.sampled_from(["e4m3fn", "e4m3fnuz"])},
    optional={"pad_rows_to": st.integers(1, 12), "scale_ub": st.floats(1e-9, 1e9)},
)


@seeded
@given(VALUES, VALUES)
def test_ids_are_equal_only_for_equal_values(one, other):
    reordered = dict(reversed(one.items()))
    assert make_case("fp8_quant", **one).id == make_case("fp8_quant", **reordered).id
    assert (make_case("fp8_quant", **one).id == make_case("fp8_quant", **other).id) == (one == other)


@seeded
@given(st.sets(st.integers(0, 99), min_size=1, max_size=5), st.sets(st.integers(1, 99), min_size=1), st.booleans())
def test_a_grid_gives_each_combination_once(load, rows, columns, flow):
    data = {"suite": "s", "cases": [{"op": "fp8_quant", "grid": {"m": [*rows, *rows], "k": list(columns)}}]}
    cases = load(yaml.safe_dump(data, default_flow_style=flow))
    assert sorted((c.values["m"], c.values["k"]) for c in cases) == sorted((m, k) for m in rows for k in columns)


def loads_or_explains(load, content):
    try:
        assert all(case.id for case in load(content))
    except InputError as error:
        assert "é.yaml" in str(error)


PIECES = [*":-[]{},&*!|>'\"#%@`?\t\n\\", "<<: ", "*a", "&a ", "null", "1e400", "-1", "\\ud800", "- ", "---\n"]


@seeded
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 9), st.sampled_from(PIECES)), max_size=4))
def test_fuzzed_text(load, edits):
    text = CLEAN
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    loads_or_explains(load, text)


@seeded
@given(st.binary(max_size=40))
@example(b"\xff\xfe")
def test_fuzzed_bytes(load, content):
    loads_or_explains(load, content)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.sampled_from([1e300, 0.5, 32, 256]) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["file", "x", "k"]), inner, max_size=2),
    max_leaves=3,
)
KEYS = st.sampled_from(["inputs", "each", "source", "requires", "reference", "profile", "nmse"])


@pytest.mark.parametrize("op", sorted(all_ops()))
@settings(seeded, max_examples=25)
@given(data=st.data())
def test_fuzzed_values(load, op, data):
    grid = data.draw(st.dictionaries(st.sampled_from(list(all_ops()[op].parameters)), JUNK, max_size=3))
    entry = {"op": op, "grid": grid, **data.draw(st.dictionaries(KEYS, JUNK, max_size=1))}
    loads_or_explains(load, yaml.safe_dump({"suite": "s", "cases": [entry]}))
