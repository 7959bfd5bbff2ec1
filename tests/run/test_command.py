"""`conformance run` and `pytest`, outside the checkout."""

import json
import resource
from xml.etree import ElementTree

import jsonschema
import pytest

from conformance.schemas import results_schema

KNOWN = """\
backend: doubled
known_failures:
  - {cases: "*-e5m2-tensor-*", reason: Doubles the scale., versions: torch>=2.0}
  - {cases: "*-e5m2-token-*", reason: On another card., hardware: gfx950 and sm90}
  - {cases: "*-e4m3fn-token-*", reason: Mended since.}
  - {cases: "*-e3m4-*", reason: Misspelt.}
"""
OTHERS = """
import os

class Missing(Good):
    def setup(self):
        raise Unavailable("libacme is not installed")

class Doubled(Doubled):
    name = "doubled"

    def before_case(self):
        print("a line for debugging")

class Once(Good):
    "Crashes on one case, and fails any that is not the first of its process."
    cases = 0

    def before_case(self):
        self.cases += 1
        assert self.cases == 1

    def quantize(self, x, format, granularity):
        return os.abort() if (format, granularity) == ("e4m3fn", "token") else quantize(x, format, granularity)
"""


@pytest.fixture(scope="module")
def folder(module_project):
    module_project.add_backends(OTHERS)
    module_project.write("known failures é.yaml", KNOWN)
    return module_project


@pytest.fixture(scope="module")
def first(folder):
    flags = ["--known-failures", "known failures é.yaml", "--junitxml", "junit.xml"]
    return folder.run(*flags, backends=["Good", "Doubled", "Missing"], results="first.json")


def test_statuses_and_the_exit_status(first):
    assert first.returncode == 1
    assert first.statuses("good") == ["passed"] * 4
    assert first.statuses("doubled") == ["passed", "unexpected_pass", "known_failure", "failed"]
    assert first.statuses("Missing") == ["unavailable"] * 4
    assert first.results["complete"]
    jsonschema.validate(first.results, results_schema())


def test_what_is_printed(first):
    for text in (
        "repeat with: conformance replay fp8_quant-e5m2-token-float16-m3-k32-normal --backend backends.py:Doubled",
        "known failures é.yaml:5 lists it as a known failure: Mended since.",
        "worst error / limit",
        "a line for debugging",
        "Missing: 4 unavailable: libacme is not installed",
        "warning: known failures é.yaml:6: the known failure '*-e3m4-*' matches no case",
        "FAILED: backend Missing passed no case",
    ):
        assert text in first.output
    assert "Traceback" not in first.output


def test_junit(folder, first):
    suite = ElementTree.parse(folder.path / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["12", "2", "0", "5"]


def test_last_failed_with_a_drafted_list_of_known_failures(folder, first):
    assert folder.cli("known-failures", "first.json", "--out", "drafted.yaml").returncode == 0
    again = folder.run("--lf", "--known-failures=drafted.yaml", backends=["Good", "Doubled"])
    assert (again.returncode, again.statuses()) == (0, ["passed", "known_failure"]), again.output


def test_forked_gives_each_case_its_own_worker_under_plain_pytest(project):
    project.add_backends(OTHERS)
    project.write(
        "conftest.py",
        """
        pytest_plugins = ["conformance.plugin"]

        def pytest_runtest_setup(item):
            print("set up", item.name)
        """,
    )
    project.write("test_own.py", "def test_own(): assert True")
    done = project.cli("--forked", "-s", "--backend=backends.py:Once", "--results=r.json", module="pytest")
    statuses = [case["status"] for case in json.loads((project.path / "r.json").read_text())["cases"]]
    assert statuses == ["passed", "crashed", "passed", "passed"], done.output
    assert done.returncode == 1 and "1 failed, 4 passed" in done.output and done.output.count("set up fp8_quant") == 4


def test_shipped_suites_are_collected_from_anywhere_and_filtered(folder):
    done = folder.run("--collect-only", "-q", "-k", "m11-k11 and bfloat16", suite=None, results="none.json")
    assert "suites/fp8_quant.yaml::fp8_quant-e4m3fn-tensor-bfloat16-m11-k11-normal[good.quantize]" in done.output
    assert (done.returncode, done.results) == (0, None) and "-float16-" not in done.output


def test_a_required_skip_fails_and_stopping_early_is_incomplete(folder):
    done = folder.run("-x", "--require", "e4m3fn-token", backends=["Good", "Missing"])
    assert done.statuses("Missing") == ["unavailable"] * 2 and not done.results["complete"]
    assert done.returncode == 1 and "--require asks for it" in done.output


def test_require_asks_an_earlier_backend_for_no_later_case(folder):
    later = "[{op: fp8_quant, grid: {granularity: group, group_size: 32, ue8m0: true}}, {op: act_quant}]"
    folder.write("later.yaml", f"suite: later\ncases: {later}")
    done = folder.run("later.yaml", "--require", "Good", "--require", "act_quant")
    assert [case["check"] for case in done.cases() if case["status"] == "unsupported"] == ["api"] * 2
    assert "asks for it" not in done.output and "--require act_quant matches no case" in done.output


def test_an_empty_shard_is_complete_and_green(folder):
    done = folder.run("--shard", "7/1000", "--require", "fp8_quant")
    assert (done.returncode, done.results["complete"], done.cases()) == (0, True, []), done.output
    environment = done.results["environment"]
    assert (environment["shard"], environment["selection"]["total"]) == ({"index": 7, "count": 1000}, 4)
    assert environment["selection"]["ops"] == {"fp8_quant": 4}


@pytest.mark.parametrize("command", [("pytest", "-pconformance.plugin"), ("conformance", "run", "-n1")])
def test_bad_suites_and_backends_are_refused_together(project, command):
    project.write("bad.yaml", "suite: s\ncases:\n  - op: fp8_qaunt\n")
    project.write("broken.py", "import no_such_library")
    project.write("results.json", "earlier")
    backends = ["--backend=trch", "--backend=broken.py:B", "--backend=backends.py:Good"]
    done = project.cli(*command[1:], "tiny.yaml", "bad.yaml", *backends, "--results=results.json", module=command[0])
    for text in ("bad.yaml:3: there is no op 'fp8_qaunt'", "did you mean 'torch'", "No module named 'no_such_library'"):
        assert done.output.count(text) == 1, done.output
    assert done.returncode == 4 and "Traceback" not in done.output and len(done.output.splitlines()) < 20
    assert (project.path / "results.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--results=tiny.yaml/r.json", "cannot write tiny.yaml/r.json"),
        ("--known-failures=tiny.yaml", "tiny.yaml:1: 'known_failures' is missing"),
        ("--shard=0/2", "I from 1 to N"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(folder, flag, message):
    done = folder.cli("run", flag)
    assert done.returncode == 4 and message in done.output and "session starts" not in done.output


def test_a_disk_that_fills_stops_the_run_and_keeps_the_earlier_file(project):
    project.write("many.yaml", f"suite: s\ncases: {{op: fp8_quant, grid: {{m: {list(range(1, 99))}}}}}")
    project.write("results.json", '{"earlier": true}')
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))  # noqa: E731
    done = project.run(suite="many.yaml", preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.returncode == 4 and "cannot write results.json: File too large" in done.output, done.output
    assert done.results == {"earlier": True} and "Traceback" not in done.output
    assert 0 < len(json.loads((project.path / "results.json.partial").read_text())["cases"]) < 98
