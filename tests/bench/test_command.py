"""`conformance bench` as a user runs it. Nothing here depends on how long a call takes."""

import json

import pytest

SHAPES = """\
suite: shapes
cases:
  - op: fp8_quant
    grid: {format: [e4m3fn, e5m2], granularity: token, m: 8, k: 64}
  - op: gguf_dequant
"""

MORE_BACKENDS = """
class Dies(Good):
    name = "dies"

    def quantize(self, x, format, granularity):
        if format == "e4m3fn":
            __import__("os")._exit(3)
        return quantize(x, format, granularity)


class Missing(Good):
    name = "missing"

    def setup(self):
        raise Unavailable("libacme is not installed")
"""


def bench(project, *backends, arguments=()):
    project.write("shapes.yaml", SHAPES)
    named = [f"--backend=backends.py:{name}" for name in backends]
    finished = project.cli("bench", "shapes.yaml", *named, "--threads=1", "--results=bench.json", *arguments)
    if (project.path / "bench.json").is_file():
        finished.results = json.loads((project.path / "bench.json").read_text())
    return finished


@pytest.fixture(scope="module")
def mixed(module_project):
    module_project.add_backends(MORE_BACKENDS)
    return bench(module_project, "Good", "Doubled", "Dies", "Missing")


def test_only_what_passes_is_timed(mixed):
    timed = {(row["backend"], row["params"]["format"]) for row in mixed.results["rows"]}
    assert timed == {("good", "e4m3fn"), ("good", "e5m2"), ("doubled", "e4m3fn"), ("dies", "e5m2")}
    assert mixed.results["complete"]


def test_the_rest_is_reported_and_fails_the_run(mixed):
    statuses = {(entry["backend"], entry["status"]) for entry in mixed.results["untimed"]}
    assert {("doubled", "failed"), ("dies", "crashed"), ("missing", "unavailable"), ("good", "unsupported")} <= statuses
    assert mixed.returncode == 1
    assert "NOT TIMED fp8_quant-e5m2-token-float16-m8-k64-normal on doubled" in mixed.output
    assert "libacme is not installed" in mixed.output
    assert "nothing was timed on missing" in mixed.output
    assert "Traceback" not in mixed.output


def test_rows_name_their_peer_and_their_share_of_the_ceiling(mixed):
    good, doubled = (row for row in mixed.results["rows"] if row["params"]["format"] == "e4m3fn")
    assert (good["op"], good["peer"], doubled["peer"], good["threads"]) == ("fp8_quant", "doubled", "good", 1)
    assert good["speedup"] == pytest.approx(doubled["median_seconds"] / good["median_seconds"])
    assert good["bytes"] == 8 * 64 * (2 + 1) + 8 * 4
    copy = mixed.results["ceilings"]["cpu"]["copy"]
    assert good["bandwidth_share"] == pytest.approx(good["bytes"] / good["median_seconds"] / copy)


def test_each_backend_has_its_worst_and_mean_speedup_on_an_op(mixed):
    low, high = sorted(row["speedup"] for row in mixed.results["rows"] if row["backend"] == "good")
    assert (
        f"fp8_quant good     worst {low:5.2f}×, geometric mean {(low * high) ** 0.5:5.2f}×, of 2 cases" in mixed.output
    )


def test_one_backend_has_no_peer(project):
    finished = bench(project, "Good", arguments=["-k", "e5m2"])
    assert finished.returncode == 0, finished.output
    assert [(row["params"]["format"], row["peer"], row["speedup"]) for row in finished.results["rows"]] == [
        ("e5m2", None, None)
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--op", "fp8_qaunt"], "fp8_quant"),
        (["--op", "mx_quant"], "there are shapes for fp8_quant, gguf_dequant"),
        (["absent.yaml"], "absent.yaml"),
    ],
)
def test_mistakes_are_named(project, arguments, cause):
    finished = bench(project, "Good", arguments=arguments)
    assert (finished.returncode, finished.results) == (2, None)
    assert cause in finished.output
