"""What users stored with the release still opens, whole, in the commands that they would give it to."""

import gzip
import json
import shutil
import tarfile
from collections import Counter

import pytest
from released.pins import DATA, USER

LISTED = "--known-failures=known_failures.yaml"


@pytest.fixture(scope="module")
def user(module_project):
    shutil.copytree(USER, module_project.path, dirs_exist_ok=True)
    with tarfile.open(DATA / "stored.tar.xz") as archive:
        for member in archive:
            (module_project.path / member.name).write_bytes(archive.extractfile(member).read())
    return module_project


@pytest.fixture(scope="module")
def released(user):
    return json.loads(gzip.decompress((user.path / "results.json.gz").read_bytes()))


def run(user, results, *flags):
    return user.run("--backend=vendor:Faulty", LISTED, *flags, backends=(), suite="suite.yaml", results=results)


def verdicts(results):
    fields = ("method", "status", "cause", "known_reason", "params")
    return {case["id"]: [case.get(field) for field in fields] for case in results["cases"]}


def test_a_suite_and_its_known_failures_give_the_stored_results(user, released):
    statuses = {case["status"] for case in released["cases"]}
    assert statuses == {"passed", "failed", "known_failure", "unsupported", "gated", "unavailable"}
    now = run(user, "now.json")
    assert (now.returncode, verdicts(now.results)) == (1, verdicts(released))
    compared = user.cli("diff", "results.json.gz", "now.json")
    assert compared.returncode == 0, compared.output


def test_a_stopped_run_resumes(user, released):
    before = json.loads((user.path / "stopped.json").read_bytes())
    resumed = run(user, "stopped.json", "--resume").results
    assert (before["complete"], resumed["complete"]) == (False, True)
    assert verdicts(resumed) == verdicts(released)
    assert all(case in resumed["cases"] for case in before["cases"])


def test_a_stored_shard_merges_with_a_new_one(user, released):
    run(user, "shard-2.json", "--shard=2/2")
    output = user.cli("merge", "shard-1.json", "shard-2.json", "--out=merged.json").output
    stored, merged = (json.loads((user.path / name).read_bytes()) for name in ("shard-1.json", "merged.json"))
    assert verdicts(merged) == verdicts(released), output
    assert all(case in merged["cases"] for case in stored["cases"])


def test_stored_results_give_a_list_of_their_failures(user, released):
    listed = user.cli("known-failures", "results.json.gz").output
    statuses = Counter(case["status"] for case in released["cases"] if f"- {case['id']}\n" in listed)
    assert statuses == Counter(case["status"] for case in released["cases"] if "fail" in case["status"])


def test_results_bench_rows_and_certificates_make_a_matrix(user):
    for files in (["results.json.gz", "bench.json"], ["edition-1.zip"], ["edition-2.zip"]):
        drawn = user.cli("matrix", *files, "--out=matrix.json")
        assert drawn.returncode == 0 and "warning" not in drawn.output, drawn.output
        assert "e5m2" in (user.path / "matrix.json").read_text()


@pytest.mark.parametrize(("edition", "flags"), [(1, []), (2, ["--key=vendor.pub"])])
def test_a_certificate_verifies_and_its_cases_repeat(user, edition, flags):
    rerun = ["--rerun", "--backend=vendor:Good", "--sample=4"]
    verified = user.cli("verify", f"edition-{edition}.zip", *flags, *rerun)
    assert verified.returncode == 0, verified.output
    assert f"edition {edition}\n" in verified.output and "4 repeated here, and all passed" in verified.output


@pytest.mark.parametrize(
    ("script", "faulty", "said"),
    [("call_backend", "Faulty", "3 of 3 elements are wrong"), ("judge_backend", "Scribbling", "input x")],
)
def test_a_replay_script_fails_until_its_kernel_is_mended(user, script, faulty, said):
    text = (user.path / f"{script}.py").read_text()
    assert f"from conformance.replay import {script}" in text
    failed = user.cli(module=script)
    assert failed.returncode == 1 and said in failed.output, failed.output
    user.write(f"{script}.py", text.replace(f"vendor:{faulty}", "vendor:Good"))
    mended = user.cli(module=script)
    assert mended.returncode == 0, mended.output
