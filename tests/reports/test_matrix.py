import csv
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from reports.samples import HOSTILE, case, cli, method, run, saved

from conformance.files.results import STATUSES
from conformance.reports.markup import one_line, percent
from conformance.reports.matrix.cells import LABELS, make_cell
from conformance.reports.matrix.model import Source, build_matrix
from conformance.reports.matrix.tables import to_csv, to_markdown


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
    assert cell.note == "only dtype float16; only where k % 128 == 0; no strided input"


def product(name, by="", message="", **params):
    """A case that the method `by` passed, or else that none claims."""
    params = {"format": "e4m3fn", "granularity": "tensor", "out_dtype": "float16", **params}
    status = "passed" if by else "unsupported"
    return case(name, status, op="scaled_mm", format=params["format"], method=by, message=message, params=params)


def products(*cases):
    methods = [
        method(
            "plain",
            op="scaled_mm",
            accepts=["bias"],
            where="k % 16 == 0",
            format=["e4m3fn"],
            granularity=["tensor", "token"],
        ),
        method(
            "blocks",
            op="scaled_mm",
            where="k % 16 == 0 and n > 8",
            layouts=["contiguous"],
            format=["e4m3fn"],
            granularity=["block"],
            out_dtype=["float16"],
        ),
    ]
    return matrix_of(run(*cases, methods=methods))


@pytest.mark.parametrize(
    ("message", "params", "note"),
    [
        ("blocks takes no argument bias", {"granularity": "block"}, "no bias argument with granularity block"),
        ("blocks takes no argument a_zero", {"granularity": "block"}, "no a_zero argument"),
        ("strided input is not claimed", {"granularity": "block"}, "no strided input with granularity block"),
        ("claimed only where k % 16 == 0", {}, "only where k % 16 == 0"),
        (
            "claimed only where k % 16 == 0 and n > 8",
            {"granularity": "block"},
            "only where k % 16 == 0 and n > 8 with granularity block",
        ),
        ("granularity group is not claimed", {"granularity": "group"}, "no granularity group"),
        (
            "granularity block is not claimed; out_dtype float32 is not claimed",
            {"granularity": "block", "out_dtype": "float32"},
            "no granularity block with out_dtype float32",
        ),
        (
            "granularity block is not claimed; blocks takes no argument bias",
            {"granularity": "block"},
            "no bias argument with granularity block",
        ),
        ("it cannot run this; nor that", {}, "it cannot run this; nor that"),
    ],
)
def test_a_note_is_true_of_the_whole_cell_and_names_its_parameter(message, params, note):
    passed = product("a", "plain", out_dtype="float32"), product("b", "blocks", granularity="block")
    assert products(*passed, product("c", message=message, **params)).rows[0].cells[0].note == note


def test_an_unclaimed_format_is_not_blamed_on_what_another_method_lacks():
    refused = product(
        "a", message="granularity block is not claimed; format e5m2 is not claimed", format="e5m2", granularity="block"
    )
    assert products(refused).rows[0].cells[0].note == "format e5m2 is not claimed"


def test_a_convention_of_one_method_names_it():
    cell = make_cell([case(), case(method="fast", conventions=["rounds ties away from zero"])])
    assert cell.note == "rounds ties away from zero in fast"


def test_a_cell_has_the_classes_of_the_declarations_that_its_cases_ran_under():
    methods = [
        method(numerics={"intermediates": "float16", "ties": "away"}, dtype=["float16"]),
        method(dtype=["float32"]),
        method("gated", {"accumulator_bits": 14}),
    ]
    later = run(case(format="e5m2"), methods=[method(numerics={"accumulator_bits": 14})])
    unknown = run(case(format="e4m3fnuz"), methods=[method(numerics={"novel": 3})])
    matrix = matrix_of(run(case(), case("a", "gated", method="gated"), methods=methods), later, unknown)
    lines = {line["format"]: line for line in csv.DictReader(to_csv(matrix).splitlines())}
    assert {name: line["precision_class"] for name, line in lines.items()} == {
        "e4m3fn": "B",
        "e5m2": "D",
        "e4m3fnuz": "none",
    }
    assert lines["e4m3fn"]["arithmetic"].startswith("quantize rounds intermediates to float16, rounds ")
    assert lines["e4m3fnuz"]["arithmetic"] == "quantize novel=3"
    assert list(lines["e5m2"])[8:-6] == [*STATUSES, "precision_class", "arithmetic", "filters"]
    assert "| e5m2 | ✓ passed (class D) |" in to_markdown(matrix) and "B, 16-bit intermediates" in to_markdown(matrix)
    by_op = to_markdown(matrix_of(later, by_op=True))
    assert by_op.index("| fp8_quant | ✓ |") < by_op.index("| precision class |") < by_op.index("| fp8_quant | D |")


def test_errors_are_on_one_scale_for_each_type_of_output_and_only_of_normal_data():
    matrix = matrix_of(
        run(
            *(case(f"{index}-normal", relative_error=error) for index, error in enumerate([1e-4, 2e-4, 9e-4])),
            case("exact", relative_error=0.0),
            case("wrong-normal", "failed", relative_error=1.0),
            case("normal", dtype="float32", relative_error=3e-8),
            case("normal", backend="old"),
        )
    )
    assert "| fp8_quant e4m3fn | float16 |  | 2.0e-04 (9.0e-04) |" in to_markdown(matrix)
    old, one = csv.DictReader(to_csv(matrix).splitlines())
    fields = ("median_error_float16", "worst_error_float16", "worst_error_float32", "worst_error_bfloat16")
    assert [one[name] for name in fields] == ["0.0002", "0.0009", "3e-08", ""]
    assert not any(old[name] for name in fields)


def test_a_share_is_always_a_percentage():
    assert list(map(percent, [0.5, 1, 1.001, 40, 5e6])) == ["50%", "100%", ">100%", "4,000%", "5.0e+08%"]


def test_markdown_and_csv_say_that_a_run_was_filtered():
    filtered = run(case(), filters={"op": ["fp8_quant", "mx_quant"], "keyword": "small"})
    words = "op fp8_quant or mx_quant, keyword small"
    assert f"one (Box, filtered) has only filtered runs: {words}." in to_markdown(matrix_of(filtered))
    assert f"one (Box) has a filtered run among others: {words}." in to_markdown(matrix_of(filtered, run(case())))
    assert next(csv.DictReader(to_csv(matrix_of(filtered)).splitlines()))["filters"] == words
    assert "filtered" not in to_markdown(matrix_of(run(case(), filters={})))


def test_a_fallback_makes_up_for_a_gated_method_but_not_for_a_missing_one():
    assert make_cell([case(), case("a", "gated", method="fast")]).state == "passed"
    assert make_cell([case(), case("download", "unavailable")]).state == "passed"
    assert make_cell([case(), case("b", "unavailable", method="other")]).state == "partial"


def test_a_case_that_is_too_large_for_the_machine_is_no_limit_of_the_backend():
    assert make_cell([case(), case("large", "gated", check="size")]).state == "passed"
    assert make_cell([case(), case("sm100", "gated")]).state == "partial"
    assert make_cell([case("large", "gated", check="size")]).state == "gated"


@pytest.mark.parametrize("options", [{"complete": False}, {"shard": {"index": 1, "count": 2}}])
def test_part_of_a_run_shows_nothing_as_passed(options):
    (cell,) = matrix_of(run(case(), **options)).rows[0].cells
    assert (cell.state, cell.note) == ("partial", "the run is incomplete")
    assert "one (Box, incomplete)" in to_markdown(matrix_of(run(case(), **options)))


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


@pytest.mark.parametrize(
    ("declared", "state", "note"),
    [
        ([method(format=["e4m3fn"])], "unsupported", "format e5m2 is not claimed"),
        ([method(op="mx_quant")], "unsupported", "fp8_quant is not implemented"),
        ([method(format=["e4m3fn"]), method("other", format=["e5m2"])], "not_run", "there are no results"),
        ([], "not_run", "there are no results"),
    ],
)
def test_a_format_that_only_another_backend_has_cases_for_goes_by_the_claims(declared, state, note):
    other = run(case(backend="two"), case("b", backend="two", format="e5m2"))
    [op] = matrix_of(run(case(), methods=declared), other).ops
    assert (op.formats[1].cells[1].state, op.formats[1].cells[1].note) == (state, note)
    assert (op.cells[1].state, op.cells[1].note) == ("partial", f"{LABELS[state]}: e5m2")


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
    rows.append(row | {"backend": "torch", "peer": "one", "speedup": 0.5})  # no column, but it is shown as a peer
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
    vllm = {(cell["op"], cell["format"]): cell for cell in matrix["cells"] if cell["backend"] == "vllm"}
    assert "no bias argument with granularity block" in vllm["scaled_mm", "e4m3fn"]["note"]
    assert vllm["scaled_mm", "e4m3fn"]["precision_class"] == "B/D"
    assert "only out_dtype bfloat16" in vllm["mla_prefill", "float8_e4m3fn"]["note"]
