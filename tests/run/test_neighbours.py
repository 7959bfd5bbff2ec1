"""The plugin beside other pytest code."""

import json

RIVAL = """
def pytest_addoption(parser):
    parser.addoption("--seed", default="theirs")
    parser.addoption("--profile", action="store_true")
"""


def test_a_project_keeps_its_own_flags_and_its_own_yaml_files(project):
    project.write("conftest.py", 'pytest_plugins = ["conformance.plugin"]\n' + RIVAL)
    project.write("test_own.py", 'def test_seed(request):\n    assert request.config.getoption("seed") == "word"\n')
    project.write("fixtures.yaml", "cases:\n  - {op: add, left: 1, right: 2}\n")
    project.write("suites/broken.yml", "cases: [unclosed\n")
    own = ["--backend=backends.py:Good", "--results=results.json", "--conformance-seed=3"]
    finished = project.cli("--seed", "word", "--profile", *own, module="pytest")
    assert (finished.returncode, "5 passed" in finished.output) == (0, True), finished.output
    assert json.loads((project.path / "results.json").read_text())["environment"]["seed"] == 3


def test_the_command_keeps_its_flags_beside_a_plugin_that_has_them_too(project):
    project.write("rival.py", RIVAL)
    finished = project.run("-prival", "--seed=3", "--profile", "standard", "-n2")
    assert finished.statuses() == ["passed"] * 4, finished.output
    assert [finished.results["environment"][name] for name in ("seed", "profile")] == [3, "standard"]
