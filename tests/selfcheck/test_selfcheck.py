"""The framework. `conformance selfcheck` itself, which CI runs, is the test of the verdicts."""

import ast
import typing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from conformance import selfcheck
from conformance.cli import build_app
from conformance.errors import InputError
from conformance.ops import all_ops
from conformance.selfcheck import report, trial
from conformance.selfcheck.catalogue import all_kernels
from conformance.selfcheck.kernels.mx import MxDequant
from conformance.selfcheck.score import Outcome, Selection, tally
from conformance.selfcheck.shelf import Kind, Shelf


def invoke(*flags):
    return CliRunner().invoke(build_app(), ["selfcheck", *flags], catch_exceptions=False)


def test_the_catalogue_has_every_kind_of_fault_and_both_sides_of_every_kernel_op():
    faulty = [kernel for kernel in all_kernels().values() if kernel.kind]
    legal = [kernel for kernel in all_kernels().values() if not kernel.kind]
    assert len(faulty) >= 120 and len(legal) >= 40
    assert {kernel.kind for kernel in faulty} == set(typing.get_args(Kind))
    kernel_ops = {name for name, op in all_ops().items() if "layout" in op.parameters}
    assert kernel_ops <= {kernel.op for kernel in faulty} & {kernel.op for kernel in legal}


def test_kernels_share_no_code_with_the_judge():
    """The loaders are no kernels: their faults are planted in what the reference reader gives."""
    judge = (
        "conformance.references",
        "conformance.formats",
        "conformance.bounds",
        "conformance.judging",
        "conformance.op",
    )
    for folder in ("kernels", "catalogue"):
        for file in (Path(selfcheck.__file__).parent / folder).rglob("*.py"):
            if file.parent.name == "models":
                continue
            imports = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
            assert not [node.module for node in imports if node.module.startswith(judge)], file


def test_wrong_verdicts_and_wrong_causes_are_counted(monkeypatch):
    shelf = Shelf("mx_dequant", format=["mxfp4"], out_dtype=["float16"])
    swapped = all_kernels()["mx_dequant_nibbles_swapped"].run
    shelf.faulty("no_fault", "codes", "anything", MxDequant())
    shelf.legal("not_legal", swapped)
    shelf.faulty("mislabelled", "rounding", "ties away", swapped)
    monkeypatch.setattr("conformance.selfcheck.catalogue.all_kernels", lambda: shelf.kernels)
    outcomes = trial.try_op(Selection(), "mx_dequant", 0, with_upstream=True)
    counts = tally(outcomes)
    assert (counts.faulty, counts.caught, counts.refused, counts.named, counts.misnamed) == (2, 1, 1, 0, 1)
    assert (counts.upstream_tried, counts.upstream_caught) == (2, 1)
    remarks = [next(report.remarks(outcome, 0)).split()[0] for outcome in outcomes]
    assert remarks == ["MISSED", "FALSELY", "wrong"]


def test_a_kernel_whose_cases_cannot_run_here_says_why(monkeypatch):
    shelf = Shelf("mx_dequant", format=["mxfp4"], out_dtype=["float16"])
    shelf.legal("gated", MxDequant(), requires="sm>=1000")
    monkeypatch.setattr("conformance.selfcheck.catalogue.all_kernels", lambda: shelf.kernels)
    (outcome,) = trial.try_op(Selection(), "mx_dequant", 0, with_upstream=False)
    assert "NOT TRIED mx_dequant_gated (seed 0): requires sm>=1000" in next(report.remarks(outcome, 0))


def test_a_kernel_counts_only_if_it_is_right_on_every_seed_and_ran_a_case():
    caught, missed = (Outcome("a", "op", "zero", 0, 1, failures) for failures in ([("id", "said")], []))
    counts = tally([caught, missed, Outcome("b", "op", None, 0, cases=0)])
    assert (counts.faulty, counts.caught, counts.legal, counts.refused) == (1, 0, 1, 1)


def test_the_command_prints_the_score():
    result = invoke("--op", "mx_dequant", "-k", "one_code|in_bfloat16", "-j", "1", "--seed", "3", "-vv")
    assert result.exit_code == 0
    assert "only where the code is 33" in result.output
    assert "Caught 1 of 1 faulty kernels, 100% with the right cause or place; refused 0 of 1" in result.output


@pytest.mark.parametrize(
    ("flags", "change", "status"),
    [([], -1, 1), ([], 0, 0), ([], 1, 0), (["--seed", "1"], -1, 0), (["--profile", "standard"], -1, 0)],
)
def test_the_default_run_fails_on_a_diagnosis_that_is_worse_than_recorded(monkeypatch, flags, change, status):
    def trials(selection, seeds, processes):
        yield [Outcome("a", "op", "zero", seeds[0], 1, [("id", "said")], against_record=change)]

    monkeypatch.setattr("conformance.selfcheck.jobs.run_trials", trials)
    result = invoke(*flags)
    assert result.exit_code == status
    assert ("WORSE THAN RECORDED a: not diagnosed" in result.output) == bool(status)


def test_upstream_counts_only_for_a_kernel_that_claims_one_of_its_cases():
    outcomes = trial.try_op(Selection(names="dequant_(one_code|nibbles_swapped)"), "mx_dequant", 0, with_upstream=True)
    assert {outcome.name: outcome.upstream for outcome in outcomes} == {
        "mx_dequant_one_code": None,
        "mx_dequant_nibbles_swapped": True,
    }


def test_a_choice_claims_its_own_parameter():
    shelf = Shelf("fp8_quant")
    shelf.legal("k", print, on="e5m2 token group")
    assert shelf.kernels["fp8_quant_k"].declaration == {"format": ["e5m2"], "granularity": ["token", "group"]}
    with pytest.raises(ValueError, match="'tokn' is a choice of no parameter"):
        shelf.legal("typo", print, on="tokn")


def test_a_derived_kernel_keeps_its_declaration_unless_the_entry_gives_another():
    shelf = Shelf("mx_dequant", format=["mxfp4"], where="m > 1")
    block = MxDequant().declaring(without=["scale"], format=["mxfp6_e2m3"], out_dtype=["float16"])
    shelf.legal("k", block.but(codes=abs).given(scale=abs), on="float32")
    kernel = shelf.kernels["mx_dequant_k"]
    assert kernel.declaration == {"where": "m > 1", "format": ["mxfp6_e2m3"], "out_dtype": ["float32"]}
    assert kernel.without == ["scale"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--op", "mx_quand"], "mx_quant"), (["--only", "lgeal"], "legal"), (["-k", "("], "no regular expression")],
)
def test_bad_options_are_named(flags, said):
    with pytest.raises(InputError, match=said):
        invoke(*flags)
