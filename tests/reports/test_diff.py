import json

import pytest
from markdown_it import MarkdownIt
from reports.samples import HOSTILE, case, cli, run, saved

from conformance.errors import InputError
from conformance.files.results import read_results, write_results
from conformance.files.results.slim import SlimRun, read_slim
from conformance.reports.changes import compare, to_markdown


def kinds(old, new):
    return sorted(compare([run(*old)], [run(*new)]).cases)


@pytest.mark.parametrize(
    ("was", "now", "kind"),
    [
        *[("passed", now, "regression") for now in ("failed", "crashed", "timeout", "error", "not_run")],
        ("passed", "known_failure", "regression"),
        ("unsupported", "failed", "regression"),
        ("known_failure", "crashed", "regression"),
        (None, "failed", "regression"),
        ("passed", "unsupported", "dropped"),
        ("failed", "unsupported", "dropped"),
        *[("passed", now, "lost") for now in ("gated", "unavailable", None)],
        ("failed", "passed", "fix"),
        ("known_failure", "unexpected_pass", "fix"),
        ("unsupported", "passed", "new"),
        (None, "known_failure", "listed"),
        *[(same, same, None) for same in ("passed", "failed", "error", "known_failure", "gated", "unsupported")],
        ("failed", "known_failure", None),
    ],
)
def test_each_change_has_its_kind(was, now, kind):
    old, new = ([case("a", status)] if status else [] for status in (was, now))
    assert kinds(old, new) == ([kind] if kind else [])


@pytest.mark.parametrize(("was", "now", "creeps"), [(0.4, 0.9, True), (0.01, 0.3, False), (0.9, 0.95, False)])
def test_an_error_creeps_if_it_grows_and_ends_near_its_limit(was, now, creeps):
    changes = compare([run(case(share=was))], [run(case(share=now))])
    assert ("40% → 90% of the limit" in to_markdown(changes)) == bool(changes.cases) == creeps
    assert not changes.regressed()


def test_methods_are_told_apart_and_may_be_renamed():
    assert kinds([case()], [case(method="renamed")]) == []
    assert kinds([case()], [case("a", "failed", method="renamed")]) == ["regression"]
    assert kinds([case(), case(method="fast")], [case(), case("a", "failed", method="fast")]) == ["regression"]
    assert kinds([case(), case(method="fast")], [case(), case("a", "gated", method="fast")]) == ["lost"]
    assert kinds([case(), case(method="fast")], [case()]) == ["dropped"]


def test_looser_arithmetic_is_shown():
    old, new = run(case()), run(case())
    for results, numerics in ((old, {}), (new, {"intermediates": "bfloat16"})):
        results.backends["one"]["methods"] = [{"name": "quantize", "op": "fp8_quant", "numerics": numerics}]
    assert "`Numerics()` → `Numerics(intermediates=bfloat16)`" in to_markdown(compare([old], [new]))


@pytest.mark.parametrize(
    ("new", "flags", "expected", "says"),
    [
        (run(case()), [], 0, "no regressions"),
        (run(case("a", "failed", replay="conformance replay a")), ["--allow-dropped"], 1, "`conformance replay a`"),
        (run(case("a", "unsupported")), [], 1, "Dropped claims (1)"),
        (run(case("a", "unsupported")), ["--allow-dropped"], 0, "Dropped claims (1)"),
        (run(case(), complete=False), [], 1, "The new run is incomplete"),
    ],
)
def test_the_exit_status(tmp_path, new, flags, expected, says):
    paths = saved(tmp_path / "old.json", run(case())), saved(tmp_path / "new.json", new)
    status, output = cli("diff", *paths, "--out", tmp_path / "diff.md", *flags)
    assert status == expected and says in output and (tmp_path / "diff.md").read_text() == output


def test_it_fits_in_a_comment_and_a_backends_text_stays_text():
    texts = {"backend": HOSTILE, "replay": HOSTILE}
    failures = [case(f"{i}{HOSTILE}", "failed", message=f"{i}{HOSTILE * 9}", **texts) for i in range(2000)]
    text = to_markdown(compare([run()], [run(*failures)]))
    spans = [span for token in MarkdownIt().enable("table").parse(text) for span in token.children or ()]
    assert len(text) < 65536 and "2,000 regressions" in text
    assert {span.type for span in spans} == {"text"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data["cases"][1].update(status="fine"),
        lambda data: data["cases"][1].update(seconds="long"),
        lambda data: data["cases"][1].pop("status"),
        lambda data: data["cases"].append(data["cases"][0]),
        lambda data: data.update(cases={}),
        lambda data: data.update(format=2),
    ],
)
def test_the_slim_reader_refuses_what_the_whole_one_does(tmp_path, spoil):
    whole, path = run(case("a", share=0.5), case("b", "failed", cause="x")), tmp_path / "r.json"
    write_results(path, whole)
    assert read_slim(path).cases == SlimRun.of(whole).cases
    spoil(data := json.loads(path.read_bytes()))
    path.write_text(json.dumps(data))
    with pytest.raises(InputError) as first:
        read_results(path)
    with pytest.raises(InputError) as second:
        read_slim(path)
    assert str(first.value) == str(second.value)
