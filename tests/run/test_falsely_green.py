"""Ways in which a run could be green, or lose results, though something is wrong."""

from dataclasses import replace

import pytest

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine import Runner, late_results
from conformance.errors import InputError
from conformance.files.document import Document
from conformance.files.known_failures.draft import draft_entries, dump_entries
from conformance.files.known_failures.files import read_known_failures
from conformance.files.known_failures.matching import KnownFailures
from conformance.files.results import Results, objections
from conformance.files.results.journal import sole_writer
from conformance.reports.changes import compare

BACKENDS = """
import os, pathlib, threading, time

HERE = pathlib.Path(__file__).parent

class Late(Good):
    name = "late"

    def after_case(self):
        if not (HERE / "aborted").exists():
            (HERE / "aborted").touch()
            threading.Thread(target=self.abort_later).start()

    def abort_later(self):
        while not (HERE / "next").exists():
            time.sleep(0.01)
        os.abort()

    def teardown(self):
        os.abort()

class Next(Good):
    def after_case(self):
        (HERE / "next").touch()
        time.sleep(0.5)

class Untidy(Good):
    def teardown(self):
        raise OSError("the device is busy")

class Lost(Good):
    def setup(self):
        if (HERE / "lost").exists():
            raise Unavailable("no device")

class Talkative(Good):
    def quantize(self, x):
        for _ in range(64):
            os.write(1, bytes(1 << 20))
        while os.fstat(1).st_size > 1 << 21:
            time.sleep(0.01)
        raise ValueError("trimmed")

class Versioned(Doubled):
    def setup(self):
        if os.getenv("ABSENT"):
            raise Unavailable("absent")

    def describe(self):
        return {"library": os.getenv("VERSION", "1")}

    def quantize(self, x, format, granularity):
        return (Good if os.getenv("MENDED") else Doubled).quantize(self, x, format, granularity)

def logged(method):
    return lambda *arguments, **named: method(*arguments, **named)

class Wrapped(Good):
    @logged
    @implements("mx_qdq")
    def other(self, x): ...

class Shadowed(Backend):
    @implements("mx_qdq", format=["mxfp4"])
    def qdq(self, x): ...

    @implements("mx_qdq", format=["mxfp8_e4m3"])
    def qdq(self, x): ...

def fault(name, change):
    def dequantize(self, q, scale, out_dtype):
        return change(q.float() * scale, q).to(out_dtype)

    globals()[name] = type("acme", (Backend,), {"dequantize": implements("fp8_dequant")(dequantize)})

fault("Slight", lambda y, q: y * 1.01)
fault("Gross", lambda y, q: y.flip(1))
fault("Zeros", lambda y, q: y * 0)
fault("Nan", lambda y, q: y * torch.nan)
fault("Mutating", lambda y, q: y * 1.01 + q.zero_().float())
fault("Raising", lambda y, q: y[99])
"""
CASE = make_case("fp8_quant", m=3, k=32)


@pytest.fixture
def project(project):
    project.add_backends(BACKENDS)
    return project


@pytest.fixture
def task(project, pool):
    return lambda name, case=CASE: next(tasks_of(case, pool.inspect([f"{project.path / 'backends.py'}:{name}"])))


def test_a_worker_that_dies_between_cases_or_at_its_end_has_crashed(project):
    done = project.run("-k", "e4m3fn", "--junitxml=junit.xml", backends=["Late", "Next"])
    assert done.returncode == 1 and done.statuses("late") == ["crashed"] * 2 and "2 failed, 2 passed" in done.output
    assert all("SIGABRT after this case" in case["message"] for case in done.cases("late"))
    assert (project.path / "junit.xml").read_text().count("<failure") == 2


def test_a_teardown_that_raises_fails_the_last_case(pool, task):
    untidy = task("Untidy")
    assert Runner(pool).run(untidy).status == "passed"
    pool.stop(untidy.backend.spec)
    (late,) = late_results(pool)
    assert (late.key, late.status) == (untidy.key, "failed") and "the device is busy" in late.message


def test_a_backend_that_has_run_is_never_just_unavailable(project, pool, task):
    lost, runner = task("Lost"), Runner(pool)
    passed = runner.run(lost)
    pool.stop(lost.backend.spec)
    (project.path / "lost").touch()
    assert runner.run(lost).status == "not_run"
    elsewhere = runner.run(replace(lost, backend=replace(lost.backend, spec=lost.backend.spec.replace("/b", "/./b"))))
    assert elsewhere.status == "unavailable"
    assert list(objections([passed, elsewhere], [], [])) == [
        "backend Lost ran some cases, and was unavailable for 1 others"
    ]


def test_what_a_kernel_prints_is_trimmed_while_it_runs(pool, task):
    talkative = task("Talkative", make_case("fp8_quant"))
    assert "trimmed" in Runner(pool, case_timeout=60).run(talkative).message


@pytest.mark.parametrize(
    ("name", "message"), [("Wrapped", "other has lost its @impl"), ("Shadowed", "defined 2 times")]
)
def test_a_method_that_would_vanish_is_refused(task, name, message):
    with pytest.raises(InputError, match=message):
        task(name)


def test_a_written_list_excuses_its_fault_on_any_seed_and_no_other(project, pool, task):
    def result(name, seed=0):
        return Runner(pool, seed).run(task(name, make_case("fp8_dequant")))

    first = result("Slight")
    listed = KnownFailures(read_known_failures(project.write("known.yaml", dump_entries(draft_entries([first])))))
    assert {listed.apply(result("Slight", seed), bool).status for seed in range(1, 9)} == {"known_failure"}
    for other in map(result, ("Gross", "Zeros", "Nan", "Mutating", "Raising")):
        assert listed.apply(other, bool).status == "failed", other.symptom
        assert compare(*([Results(complete=True, cases=[each])] for each in (first, other))).regressed()


def test_resuming_retries_what_was_unavailable_and_joins_only_like_with_like(project):
    def run(*flags, **env):
        return project.run(*flags, backends=["Versioned"], env=env)

    assert set(run(ABSENT="1").statuses()) == {"unavailable"}
    first = run("--resume")
    assert sorted(first.statuses()) == ["failed", "failed", "passed", "passed"]
    newer = run("--resume", VERSION="2")
    assert newer.returncode == 4 and "with library 1, and it now has library 2" in newer.output
    project.write("known.yaml", "known_failures: [{cases: '*', reason: all}]")
    listed = run("--resume", "--known-failures=known.yaml")
    assert listed.returncode == 4 and "other known failures" in listed.output and listed.results == first.results
    again = run("--resume")
    assert "nothing ran" in again.output and again.results == first.results and again.returncode == 1


def test_rerunning_the_failures_keeps_the_other_results(project):
    project.run(backends=["Versioned"])
    mended = project.run("--lf", backends=["Versioned"], env={"MENDED": "1"})
    assert "2 passed, 2 deselected" in mended.output
    assert mended.statuses() == ["passed"] * 4 and mended.results["complete"]


def test_files_that_cannot_be_written_are_refused_at_once(project):
    with sole_writer(project.path / "results.json"):
        second = project.run()
    assert second.returncode == 4 and "another run is writing results.json" in second.output and not second.results
    junit = project.run("--junitxml=tiny.yaml/junit.xml")
    assert junit.returncode == 4 and "tiny.yaml is not a folder" in junit.output and not junit.results


@pytest.mark.parametrize("text", ["[7, 4,096]", "[1,024]", "[16,384, 7]", "{m: 4,096}"])
def test_a_number_with_a_comma_is_ambiguous(project, text):
    with pytest.raises(InputError, match="may be one number or two"):
        Document.read(project.write("a.yaml", f"m: {text}")).finish()


@pytest.mark.parametrize("text", ["[1,128,256]", "[4, 096]", "[7, 4,96]"])
def test_a_list_without_spaces_is_a_list(project, text):
    document = Document.read(project.write("a.yaml", f"m: {text}"))
    assert len(document.data["m"]) > 1 and not document.mistakes
