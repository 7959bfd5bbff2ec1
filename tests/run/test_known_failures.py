import itertools
import re
from fnmatch import fnmatch

import pytest

from conformance.cases import fitted_tasks, read_suites, shipped
from conformance.cases.claims import BackendInfo
from conformance.cases.shipped import data_root
from conformance.errors import InputError
from conformance.files.known_failures.draft import draft_entries, dump_entries
from conformance.files.known_failures.files import read_known_failures
from conformance.files.known_failures.matching import KnownFailures
from conformance.files.results import CaseResult

ID = "gguf_dequant-Q4_K-to_float16-n8-k256-normal"


def result(status, id=ID, backend="acme", cause="wrong scale"):
    return CaseResult(id=id, backend=backend, method="decode", op="gguf_dequant", status=status, cause=cause)


@pytest.fixture
def known(tmp_path):
    def known(text, encoding="utf-8"):
        (tmp_path / "known.yaml").write_bytes(text.encode(encoding))
        return KnownFailures(read_known_failures(tmp_path / "known.yaml"))

    return known


@pytest.mark.parametrize(
    ("keys", "status", "expected"),
    [
        ("", "failed", "known_failure"),
        ("", "crashed", "known_failure"),
        ("", "timeout", "known_failure"),
        ("", "passed", "unexpected_pass"),
        ("", "error", "error"),
        ("", "not_run", "not_run"),
        ("", "gated", "gated"),
        ("may_pass: true", "passed", "passed"),
        ("status: failed", "crashed", "crashed"),
        ("cause: '*scale'", "failed", "known_failure"),
        ("cause: '*ties*'", "failed", "failed"),
        ("backend: [other, ac*]", "failed", "known_failure"),
        ("backend: other", "failed", "failed"),
        ("method: other", "failed", "failed"),
        ("hardware: sm90", "failed", "known_failure"),
        ("hardware: gfx950", "failed", "failed"),
        ("hardware: gfx950", "passed", "passed"),
        ("hardware: sm90, versions: torch<2.0", "failed", "failed"),
    ],
)
def test_what_an_entry_does_to_a_result(known, keys, status, expected):
    listed = known(f"known_failures: [{{cases: 'gguf_dequant-Q4_K-*', reason: why, {keys}}}]")
    applied = listed.apply(result(status), holds=lambda condition: condition == "sm90")
    assert applied.status == expected
    assert (applied.observed, applied.known_reason) == ((status, "why") if expected != status else (None, ""))


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        (ID, True),
        ("gguf_dequant-q4_k-to_fp16-n8-k256-normal", True),
        ("*-to_half-*", True),
        ("*q?_k*", True),
        ("gguf_dequant-Q4_K", False),
        ("*-to_bf16-*", False),
    ],
)
def test_patterns_cover_the_whole_id_in_any_spelling(known, pattern, matches):
    listed = known(f"known_failures:\r\n  - cases: '{pattern}'\r\n    reason: café\r\n", "utf-16")
    assert bool(listed.listing(ID, "acme", "decode")) == matches
    assert bool(listed.unmatched([ID])) != matches


def test_what_is_listed_in_vain_is_reported(known):
    listed = known(
        f"""known_failures:
  - reason: a
    cases:
      - {ID}
      - {ID.replace("normal", "nromal")}
  - {{cases: '*', reason: b, method: decod}}
  - {{cases: '*', reason: c, backend: other}}
"""
    )
    typo, method, backend = listed.notes([ID], {"acme": ["decode"]})
    assert re.search(f"known.yaml:5: .* matches no case; did you mean '{ID}'", typo)
    assert method.endswith("known.yaml:6: there is no method 'decod'; did you mean 'decode'?")
    assert backend.endswith("known.yaml:7: it lists failures of other, which is not in this run")


def test_all_mistakes_come_at_once(known):
    with pytest.raises(InputError) as raised:
        known("""known_failures:
  - cases: a
  - cases: a
    reason: ' '
  - cases: a
    reason: b
    hardwar: sm90
    versions: torch>=new
    status: crash
""")
    found = [line.partition("known.yaml:")[2] for line in str(raised.value).splitlines()]
    assert found == [
        "2: 'reason' is missing",
        "4: reason is empty",
        "7: there is no key 'hardwar'; did you mean 'hardware'?",
        "8: versions 'torch>=new': 'new' is not a version",
        "9: status cannot be 'crash'; did you mean 'crashed'?",
    ]


def test_a_drafted_file_excuses_exactly_the_failures_of_its_run(known):
    run = [result("failed", "a", cause="x: *y"), result("crashed", "b"), result("passed", "c"), result("error", "d")]
    listed = known(dump_entries(draft_entries(run)))
    applied = [listed.apply(each, bool) for each in [*run, result("failed", "c"), result("failed", "a", "other")]]
    assert [each.status for each in applied] == ["known_failure"] * 2 + ["passed", "error", "failed", "failed"]
    assert draft_entries(applied[:4]) == draft_entries(run)
    assert known(dump_entries([])).entries == []


def test_shipped_lists_serve_only_the_built_in_backends(tmp_path, monkeypatch):
    (tmp_path / "known_failures").mkdir()
    (tmp_path / "known_failures/torch.yaml").write_text("known_failures: {cases: a, reason: b}")
    monkeypatch.setattr(shipped, "data_root", lambda: tmp_path)
    (entry,) = shipped.built_in_entries([BackendInfo(name, name, ()) for name in ("torch", "torch-cuda", "torchao")])
    assert entry.backends == ["torch"]
    assert shipped.built_in_entries([BackendInfo("mine.py:Torch", "torch", ())]) == []


def test_every_shipped_pattern_matches_a_shipped_or_fitted_case(pool):
    suite = read_suites()
    fixed = [case.id for case in suite.cases]
    for file in (data_root() / "known_failures").glob("*.yaml"):
        listed = KnownFailures(read_known_failures(file, file.stem))
        names = {name for entry in listed.entries for name in entry.backends if "*" not in name} | {file.stem}
        unmatched = {pattern for _, pattern in listed.unmatched(fixed)}
        for profile, fit in itertools.product(("quick", "standard"), suite.fits):
            if any(fnmatch(fit.like.op_name, pattern.partition("-")[0]) for pattern in unmatched):
                fitted = [task.case.id for task in fitted_tasks(fit, pool.inspect(names), profile)]
                unmatched &= {pattern for _, pattern in listed.unmatched(fitted)}
        assert not unmatched, file.name
