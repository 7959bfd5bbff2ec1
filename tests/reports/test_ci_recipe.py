"""The `conformance` commands of the workflow in docs/ci.md, on real shards of a tiny suite."""

import re
import shlex
import shutil
from pathlib import Path

import yaml
from reports.samples import cli

from conformance.files.results.files import read_results


def test_the_recipe_shards_merges_draws_and_compares(project, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8")
    jobs = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["jobs"]
    steps = [step.get("run", "") for job in jobs.values() for step in job["steps"]]
    run, merge, matrix, diff = (step.partition(" >>")[0] for step in steps if step.startswith("conformance "))
    project.write("known_failures.yaml", "backend: good\nknown_failures: []")
    for shard in jobs["test"]["strategy"]["matrix"]["shard"]:
        command = run.replace("$SHARD", str(shard)).replace("acme", "backends.py:Good")
        finished = project.cli(*shlex.split(command)[1:], "tiny.yaml")
        assert finished.returncode == 0, finished.output

    monkeypatch.chdir(project.path)
    assert cli(*shlex.split(merge.replace("shard-*.json", "shard-2.json"))[1:])[0] == 1
    assert cli(*shlex.split(merge.replace("shard-*.json", "shard-2.json shard-1.json"))[1:])[0] == 0
    results = read_results(Path("results.json"))
    assert results.complete and [case.status for case in results.cases] == ["passed"] * 4
    assert cli(*shlex.split(matrix)[1:]) == (0, "wrote matrix.html: 2 rows, 1 column\n")
    Path("main").mkdir()
    shutil.copy("results.json", "main")
    assert cli(*shlex.split(diff)[1:]) == (0, "## Conformance: no regressions\n\nNo case changed.\n")
