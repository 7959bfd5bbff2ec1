import csv
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from reports.samples import HOSTILE, case, cli, run, saved

from conformance.reports.markup import one_line
from conformance.reports.matrix.cells import make_cell
from conformance.reports.matrix.model import Source, build_matrix
from conformance.reports.matrix.tables import to_markdown


def matrix_of(*runs, **options):
    return build_matrix([Source(runs)], **options)


@pytest.mark.parametrize(
    ("statuses", "state"),
    [
        (["passed", "passed"], "passed"),
        (["passed", "unsupported"], "partial"),
        (["passed", "gated"], "partial"),
        (["passed", "known_failure", "failed"], "failed"),
        (["passed", "crashed"], "failed"),
        (["passed", "timeout"], "failed"),
        (["passed", "known_failure"], "known_failure"),
        (["passed", "unexpected_pass"], "known_failure"),
        (["passed", "error"], "not_run"),
        (["passed", "not_run"], "not_run"),
        (["gated", "unsupported"], "gated"),
        (["unavailable", "unsupported"], "not_run"),
        (["unsupported"], "unsupported"),
        ([], "not_run"),
    ],
)
def test_a_cell_is_passed_only_if_all_of_it_passed(statuses, state):
    assert make_cell([case(index, status) for index, status in enumerate(statuses)]).state == state


def test_a_partly_supported_cell_says_which_part():
    cell = make_cell(
        [
            case(),
            case("b", "unsupported", dtype="bfloat16", message="dtype bfloat16 is not claimed"),
            case("c", "unsupported", dtype="float32", message="dtype float32 is not claimed"),
            case("d", "unsupported", message="claimed only where k % 128 == 0"),
            case("e", "unsupported", message="strided input is not claimed"),
        ]
    )
    assert cell.note == "only float16; only where k % 128 == 0; no strided input"


def test_a_fallback_makes_up_for_a_gated_method_but_not_for_a_missing_one():
    assert make_cell([case(), case("a", "gated", method="fast")]).state == "passed"
    assert make_cell([case(), case("download", "unavailable")]).state == "passed"
    assert make_cell([case(), case("b", "unavailable", method="other")]).state == "partial"


@pytest.mark.parametrize("options", [{"complete": False}, {"shard": {"index": 1, "count": 2}}])
def test_part_of_a_run_shows_nothing_as_passed(options):
    (cell,) = matrix_of(run(case(), **options)).rows[0].cells
    assert (cell.state, cell.note) == ("partial", "the run is incomplete")


def test_a_run_that_was_cut_short_has_passed_the_ops_that_it_finished():
    cut = run(
        case(), case("b", op="fp8_dequant"), complete=False, selection={"ops": {"fp8_quant": 1, "fp8_dequant": 2}}
    )
    states = {row.op: row.cells[0].state for row in matrix_of(cut).rows}
    assert states == {"fp8_quant": "passed", "fp8_dequant": "partial"}


def test_an_op_has_not_passed_where_a_format_did_not_run():
    both = run(case(), case(format="e5m2"), case(backend="two"))
    assert [cell.state for cell in matrix_of(both, by_op=True).rows[0].cells] == ["passed", "partial"]


def test_hardware_gets_columns_and_the_worst_result_stands_in_each():
    runs = [run(case()), run(case("a", "failed")), run(case("a", "gated"), hardware="B"), run(case(), hardware="B")]
    for ordered in (runs, runs[::-1]):
        matrix = matrix_of(*ordered)
        states = {
            column.hardware: cell.state for column, cell in zip(matrix.columns, matrix.rows[0].cells, strict=True)
        }
        assert states == {"Box": "failed", "B": "passed"}


def test_a_backend_that_ran_nothing_is_untested():
    matrix = matrix_of(run(case("a", "gated", backend="aiter"), case()), untested=["vllm-engine", "one"])
    assert to_markdown(matrix).splitlines()[0:3:2] == [
        "| op | format | one (Box) | aiter (untested) | vllm-engine (untested) |",
        "| fp8_quant | e4m3fn | ✓ passed | ⊘ gated | ○ not run |",
    ]


def test_the_ending_chooses_the_format_and_bench_rows_find_their_cell(tmp_path):
    results = saved(tmp_path / "r.json.gz", run(case(), case("b", "failed", format="e5m2", cause="wraps")))
    row = {"op": "fp8_quant", "params": {"format": "e4m3fn"}, "backend": "one", "peer": "torch"}
    rows = [row | {"speedup": 2}, row | {"speedup": 0.1, "method": "slow"}, row | {"speedup": 9, "hardware": "other"}]
    rows.append(row | {"speedup": 8, "params": {"format": "e4m3fn", "m": 2}})
    (tmp_path / "bench.json").write_text(json.dumps({"rows": rows}))
    for ending in ("json", "csv", "md", "html"):
        status, output = cli("matrix", results, tmp_path / "bench.json", "--out", tmp_path / f"m.{ending}")
        assert status == 0 and "1 bench row" in output
    cells = json.loads((tmp_path / "m.json").read_text())["cells"]
    assert [(c["format"], c["state"], c["note"], c["speedup"]) for c in cells] == [
        ("e4m3fn", "passed", "", 4.0),
        ("e5m2", "failed", "wraps", None),
    ]
    lines = list(csv.DictReader((tmp_path / "m.csv").read_text().splitlines()))
    assert [(line["state"], line["passed"], line["failed"]) for line in lines] == [
        ("passed", "1", "0"),
        ("failed", "0", "1"),
    ]
    assert "✓ passed, 4.00×" in (tmp_path / "m.md").read_text()


def test_a_backends_text_stays_text_in_markdown():
    results = run(case(backend=HOSTILE), case("b", "unsupported", backend=HOSTILE, message=HOSTILE), hardware=HOSTILE)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(to_markdown(matrix_of(results)))
    spans = [span for token in tokens for span in token.children or ()]
    assert {span.type for span in spans} == {"text"}
    assert sum(token.type == "td_open" for token in tokens) == 3
    assert f"◐ {one_line(HOSTILE)}" in [span.content.replace("\u200b", "") for span in spans]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r\n =1", '="a","b"'])
def test_a_backends_text_is_no_formula_in_csv(tmp_path, text):
    results = saved(tmp_path / "r.json", run(case("a", "failed", backend=text, cause=text), hardware=text))
    cli("matrix", results, "--out", tmp_path / "m.csv")
    (line,) = csv.DictReader((tmp_path / "m.csv").read_text().splitlines())
    assert {line[key] for key in ("backend", "hardware", "note")} == {f"'{text.strip()}"}


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        (None, "m.htlm", "did you mean '.htm"),
        (None, "in.json", "is one of the inputs"),
        ('{"format": 1, "cases": [', "m.md", "in.json: damaged or truncated"),
        ('{"rows": [{"op": "x"}]}', "m.md", "not a bench file: rows.0.backend"),
        ('{"rows": []}', "m.md", "hold no cases"),
    ],
)
def test_bad_input_is_named(tmp_path, content, out, message):
    path = saved(tmp_path / "in.json", run(case()))
    if content:
        path.write_text(content)
    status, output = cli("matrix", path, "--out", tmp_path / out)
    assert status == 2 and message in output


def test_results_with_only_the_required_fields_are_enough(tmp_path):
    cases = [{"id": "gguf_matvec-Q4_K-float16", "backend": "b", "method": "m", "op": "gguf_matvec", "status": "passed"}]
    (tmp_path / "r.json").write_text(json.dumps({"format": 1, "complete": True, "environment": {}, "cases": cases}))
    assert cli("matrix", tmp_path / "r.json", "--out", tmp_path / "m.md")[0] == 0
    assert "| gguf_matvec | Q4_K | ✓ passed |" in (tmp_path / "m.md").read_text()


def test_the_recorded_runs_open_and_give_every_backend_a_column(tmp_path):
    recorded = sorted((Path(__file__).parents[2] / "results").glob("*.json.gz"))
    status, _ = cli("matrix", *recorded, "--out", tmp_path / "matrix.json")
    matrix = json.loads((tmp_path / "matrix.json").read_text())
    assert status == 0
    assert {column["backend"] for column in matrix["columns"] if not column["tested"]} == {"aiter", "vllm-engine"}
    assert any(cell["speedup"] for cell in matrix["cells"] if cell["backend"] == "native-cuda")
    assert not [cell for cell in matrix["cells"] if cell["state"] == "failed"]
