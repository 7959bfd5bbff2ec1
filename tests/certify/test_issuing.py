import itertools
import json
import zipfile

import pytest
from reports.samples import cli

from conformance.certify.bundle import Refused
from conformance.certify.rerun import installed_spec, rerun
from conformance.errors import InputError


def test_a_certificate_covers_what_was_claimed_and_ran(issuer, files):
    assessment = issuer.verify(files)
    (record,) = assessment.certified
    assert (record.method.name, len(record.passed), record.fresh) == ("quantize", 6, 8)
    assert assessment.seeds[0] == 0 and len(set(assessment.seeds)) == 3
    certified, _, not_certified = files["certificate.md"].decode().partition("## Not certified")
    for words in (
        "format e4m3fn, e5m2; granularity tensor, token; dtype float16\n",
        "`m > 0`",
        "| Small FP8 | A | 6 |",
    ):
        assert words in certified
    assert "Optional cases not run:** 1: requires no-such-package" in certified
    assert "future" not in certified and "| future | gated: requires vendor.gen" in not_certified


def test_several_processes_give_the_same_results(issuer, files):
    def outline(files):
        run = issuer.verify(files).runs[0]
        return run.backends, [(case.key, case.status, case.share) for case in run.cases]

    assert outline(issuer.issue("Vendor", processes=2)) == outline(files)


def test_cases_of_full_or_that_need_the_network_are_in_no_edition(issuer):
    assert len(issuer.cases) - len(issuer.edition.cases) == 3


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("Doubled", r"quantize \(fp8_quant\) failed.*e5m2"),
        ("Memorizing", "failed.*under seed [1-9]"),
        ("Missing", "nothing ran: no driver"),
        ("Elusive", "nothing ran: no case of the edition meets its claims"),
    ],
)
def test_a_backend_that_fails_or_shows_nothing_is_not_certified(issuer, backend, reason):
    files = issuer.issue(backend)
    assert files["certificate.md"].startswith(b"# Not certified")
    with pytest.raises(Refused, match=reason):
        issuer.verify(files)


def test_an_interrupted_run_keeps_its_results_and_certifies_nothing(issuer):
    def interrupted(outcomes, claimed):
        yield from itertools.islice(outcomes, 2)
        raise KeyboardInterrupt

    files = issuer.issue("Good", progress=interrupted)
    assert len(json.loads(files["results.json"])["cases"]) == 2
    with pytest.raises(Refused, match="cut short"):
        issuer.verify(files)


def test_a_rerun_tells_the_backend_from_one_that_only_claims_the_same(issuer, files):
    assessment = issuer.verify(files)

    def statuses(name):
        return {result.status for result in rerun(assessment, issuer.cases, issuer.pool, issuer.spec(name), 6, 60.0)}

    assert statuses("Vendor") == {"passed"}
    assert statuses("Impostor") == {"passed", "failed"}
    with pytest.raises(Refused, match="does not declare quantize"):
        statuses("Elusive")
    with pytest.raises(InputError, match="say which to run with --backend"):
        installed_spec(assessment)


def test_the_command_writes_the_evidence_of_a_failure(project):
    project.add_backends("""
        class Narrow(Doubled):
            @implements("fp8_quant", format=["e5m2"], granularity=["token"], where="m == 8 and k == 256")
            def quantize(self, x, format, granularity):
                return super().quantize(x, format, granularity)
    """)
    project.write("known_failures.yaml", 'backend: Narrow\nknown_failures: [{cases: ["*"], reason: all of them}]')
    finished = project.cli("certify", "--backend", "backends.py:Narrow", "--out", "narrow.zip")
    assert finished.returncode == 1 and "repeat with: conformance replay fp8_quant-e5m2" in finished.output
    bundle = project.path / "narrow.zip"
    assert "fresh-2.json" in zipfile.ZipFile(bundle).namelist()
    status, output = cli("verify", bundle)
    assert status == 1 and "quantize (fp8_quant) failed" in output
    status, output = cli("matrix", bundle, "--out", project.path / "m.md")
    assert status == 0 and "certifies nothing" in output
    assert "| fp8_quant | e5m2 | ✗" in (project.path / "m.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "b.tar"], "ends in .zip"),
        (["--out", "file/b.zip"], "cannot write"),
        (["--out", "b.zip", "--key", "file"], "Ed25519 private key"),
        (["--out", "b.zip", "--backend", "ggml"], "one backend"),
        (["--out", "b.zip", "--op", "fp8_quant"], "No such option"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("text")
    status, output = cli("certify", "--backend", "torch", *flags)
    assert status == 2 and message in output


@pytest.mark.parametrize(("name", "reason"), [("Unclassed", "has no precision class"), ("Untidy", "SIGABRT after")])
def test_passing_every_case_is_not_enough(issuer, name, reason):
    with pytest.raises(Refused, match=reason):
        issuer.verify(issuer.issue(name))
