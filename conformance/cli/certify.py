"""`conformance certify`, `conformance verify` and `conformance seal`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conformance.cli.options import Extend
from conformance.errors import InputError
from conformance.reports.markup import counted, one_line, printable

if TYPE_CHECKING:
    from conformance.certify.assessment import Assessment
    from conformance.certify.issuing import Outcome

CaseTimeout = Annotated[float | None, typer.Option(min=0.001, help="The backend's seconds for one case.")]
_MOST_REASONS = 20


def certify(
    backend: Annotated[list[str], typer.Option(help="A name, module:Class or file.py:Class.")],
    out: Annotated[Path, typer.Option(help="The bundle to write, FILE.zip.")],
    key: Annotated[Path | None, typer.Option(help="Sign it with this Ed25519 private key (PEM).")] = None,
    processes: Annotated[int, typer.Option("--processes", "-n", min=1, help="Run cases in this many processes.")] = 1,
    case_timeout: CaseTimeout = None,
    extend: Extend = None,
) -> None:
    """Run every standard case that a backend claims, and write the results and a certificate as a bundle."""
    from conformance.cases import read_suites
    from conformance.certify.assessment import assess
    from conformance.certify.bundle import write_bundle
    from conformance.certify.edition import build_edition, index_file, sealed_digests
    from conformance.certify.issuing import bundle_files, run_edition
    from conformance.certify.signing import read_private_key
    from conformance.engine.runner import CASE_TIMEOUT
    from conformance.executors.pool import Pool
    from conformance.files.results.files import check_writable

    if len(backend) > 1:
        raise InputError("a certificate is for one backend; give --backend once")
    if out.suffix.lower() != ".zip":
        raise InputError(f"--out must name a file that ends in .zip, not {out}")
    check_writable(out)
    private_key = read_private_key(key) if key else None
    with Pool() as pool:
        suite = read_suites()
        cases = {case.id: case for case in suite.cases}
        edition = build_edition(cases.values(), index_file())
        if sealed_digests(index_file()).get(edition.number) != edition.digest:
            warning = f"these suites differ from edition {edition.number}: only a copy of them will verify the bundle"
            typer.echo(f"warning: {warning}", err=True)
        (info,) = pool.inspect(backend)
        runs = run_edition(edition, cases, pool, info, case_timeout or CASE_TIMEOUT, processes, _progress, suite.fits)
    assessment = assess(edition, runs)
    if not all(run.complete for run in runs):
        out = out.with_suffix(".incomplete.zip")
    write_bundle(out, bundle_files(assessment), private_key)
    if assessment.objections:
        _refuse(f"NOT CERTIFIED: {assessment.backend.name}", assessment.objections)
        failure = next((result for run in runs for result in run.cases if result.replay), None)
        if failure:
            typer.echo(printable(f"the first failure: {failure.message}\nrepeat with: {failure.replay}"))
        typer.echo(f"wrote {out}, which `conformance matrix` shows and `conformance verify` refuses")
        raise typer.Exit(1)
    _summarize("CERTIFIED", assessment)
    typer.echo(f"wrote {out}")


def verify(
    bundle: Annotated[Path, typer.Argument(help="A bundle from `conformance certify`.")],
    key: Annotated[Path | None, typer.Option(help="Demand the signature of this Ed25519 public key (PEM).")] = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Also repeat a sample of its cases here.")] = False,
    backend: Annotated[str | None, typer.Option(help="With --rerun: the backend, unless it is installed.")] = None,
    sample: Annotated[int, typer.Option(min=1, help="With --rerun: how many cases.")] = 100,
    show: Annotated[bool, typer.Option("--show", help="Print the whole certificate.")] = False,
    case_timeout: CaseTimeout = None,
    extend: Extend = None,
) -> None:
    """Check that a bundle is intact, holds every case that its claims require, and has no failure."""
    from conformance.certify.bundle import CERTIFICATE, Refused, read_bundle
    from conformance.certify.edition import index_file
    from conformance.certify.signing import fingerprint, read_public_key
    from conformance.certify.verifying import verify_bundle

    if backend and not rerun:
        raise InputError("--backend goes with --rerun")
    signer = fingerprint(read_public_key(key)) if key else None
    try:
        opened = read_bundle(bundle)
        assessment = verify_bundle(opened, index_file(), signer)
        repeated = _rerun(assessment, backend, sample, case_timeout) if rerun else "not repeated here (see --rerun)"
    except Refused as refused:
        _refuse(f"REFUSED: {bundle}", str(refused).splitlines())
        raise typer.Exit(1) from None
    if show:
        typer.echo(opened.files[CERTIFICATE].decode())
    _summarize("VERIFIED", assessment)
    whose = "the key given" if signer else "whose key that is was not checked (see --key)"
    typer.echo(f"  signature: {f'{opened.signer}, {whose}' if opened.signer else 'none'}\n  cases: {repeated}")


def seal(
    amend: Annotated[
        bool, typer.Option("--amend", help="Replace the current edition, if no certificate was issued on it.")
    ] = False,
) -> None:
    """For maintainers: record the shipped suites in suites.yaml as an edition, after changing them."""
    from conformance.cases import read_suites
    from conformance.certify import edition as editions
    from conformance.certify.fitted import fingerprint

    index, suite = editions.index_file(), read_suites()
    edition = editions.build_edition(suite.cases, index, new_ops=True)
    edition = edition.model_copy(update={"fitting": fingerprint(suite.fits, edition.rules.profile)})
    edition = editions.seal(edition, index, amend=amend)
    typer.echo(f"edition {edition.number}: {counted(len(edition.cases), 'case')}, SHA-256 {edition.digest}")


def _progress(outcomes: Iterable[Outcome], claimed: int) -> Iterable[Outcome]:
    from conformance.progress import tracked

    typer.echo(f"running {counted(claimed, 'case')}", err=True)
    return tracked(outcomes, "ran", claimed, counts=lambda outcome: outcome[0].method)


def _rerun(assessment: Assessment, spec: str | None, count: int, case_timeout: float | None) -> str:
    from conformance.cases import load_cases
    from conformance.certify.bundle import Refused
    from conformance.certify.rerun import installed_spec, rerun
    from conformance.engine.runner import CASE_TIMEOUT
    from conformance.executors.pool import Pool
    from conformance.files.results import is_inconclusive

    spec = spec or installed_spec(assessment)
    with Pool() as pool:
        cases = {case.id: case for case in load_cases()}
        results = list(rerun(assessment, cases, pool, spec, count, case_timeout or CASE_TIMEOUT))
    if others := [result for result in results if result.status != "passed" and not is_inconclusive(result)]:
        lines = [f"{r.id} under seed {r.seed}: {r.status}: {one_line(r.message)}" for r in others]
        raise Refused("\n".join([f"{len(others)} of the {len(results)} cases repeated here did not pass", *lines]))
    passed = sum(result.status == "passed" for result in results)
    if 2 * passed <= len(results):
        raise Refused(f"{len(results) - passed} of the {len(results)} cases repeated here are inconclusive")
    return f"{passed} repeated here, and all passed"


def _refuse(headline: str, reasons: list[str]) -> None:
    typer.secho(one_line(headline), fg="red", bold=True)
    for reason in reasons[:_MOST_REASONS]:
        typer.echo(f"  {one_line(reason)}")
    if len(reasons) > _MOST_REASONS:
        typer.echo(f"  and {len(reasons) - _MOST_REASONS} more")


def _summarize(word: str, assessment: Assessment) -> None:
    edition, hardware = assessment.edition, assessment.described.get("hardware")
    headline = f"{word}: {assessment.backend.name} on {hardware}, edition {edition.number}"
    typer.secho(one_line(headline), fg="green", bold=True)
    lines = []
    for record in assessment.records:
        method = record.method
        if record.certified:
            precision = edition.rules.precision_of(method.numerics, method.op) or "none"
            outcome = f"{counted(len(record.passed), 'case')} passed, precision class {precision}"
        else:
            reasons = (f"{result.status}: {result.message}" for result in record.skipped + record.left_out)
            outcome = f"not certified, {next(reasons, 'no case falls to it')}"
        lines.append(f"{method.op} ({method.name}): {outcome}")
    awards = assessment.awards
    awarded = [f"tier: {award.title}, class {award.precision}" for award in awards if not award.lacking]
    missed = [f"short of {award.title}: {award.lacking}" for award in awards if award.lacking and award.claimed]
    for line in [*lines, *(awarded or ["tiers: none"]), *missed]:
        typer.echo(f"  {one_line(line)}")
