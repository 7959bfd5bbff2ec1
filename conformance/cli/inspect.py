"""The commands that show what there is: `env`, `list` and `schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import Extend
from conformance.errors import InputError, suggest

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def env(as_json: AsJson = False) -> None:
    """Show this machine's hardware facts, the versions, and the backends that can be named."""
    from conformance.engine.environment import describe_environment
    from conformance.executors.discovery import default_backends, named_backends
    from conformance.executors.pool import Pool
    from conformance.gating.hardware import GIB

    with Pool() as pool:
        environment = describe_environment(pool.machine)
    environment["backends"] = sorted(named_backends())
    if as_json:
        typer.echo(json.dumps(environment, indent=1))
        return
    facts = [
        name if value is True else f"{name}={value / GIB:.0f}GiB" if name.endswith("memory") else f"{name}={value}"
        for name, value in environment["facts"].items()
    ]
    lines = {
        "cpu": environment["cpu"],
        "gpus": ", ".join(f"{gpu['name']} ({gpu['architecture']})" for gpu in environment["gpus"]) or "none",
        "facts": " ".join(facts),
        "versions": ", ".join(f"{name} {version}" for name, version in environment["versions"].items()),
        "backends": f"{', '.join(environment['backends'])} (default: {', '.join(default_backends())})",
    }
    for label, text in lines.items():
        typer.echo(f"{label:10}{text}")


def list_cases(
    suites: Annotated[
        list[Path] | None, typer.Argument(help="Suite files or folders; the shipped ones if none.")
    ] = None,
    backend: Annotated[
        list[str] | None, typer.Option(help="Show what this backend claims here, with its fitted cases.")
    ] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only this op.")] = None,
    profile: Annotated[str, typer.Option(help="quick, standard or full.")] = "quick",
    ids: Annotated[bool, typer.Option("--ids", help="Print every case's id.")] = False,
    signatures: Annotated[bool, typer.Option("--signatures", help="Print each op's signature.")] = False,
    extend: Extend = None,
) -> None:
    """List the suites, their ops and their cases, without running any."""
    from conformance.cases import PROFILES, each_once, fitted_tasks, read_suites, tasks_of
    from conformance.cli.listing import claimed_counts, suite_counts
    from conformance.executors.gate import Gate
    from conformance.executors.pool import Pool
    from conformance.ops import all_ops, get_op
    from conformance.reports.signatures import signature_text

    if profile not in PROFILES:
        raise InputError(f"there is no profile {profile!r}; {suggest(profile, PROFILES)}")
    ops = {get_op(name).name for name in op or []}
    if signatures:
        typer.echo("\n\n".join(signature_text(each) for name, each in all_ops().items() if name in (ops or [name])))
        return
    suite = read_suites(suites or [])
    cases = [case for case in suite.cases if case.op_name in (ops or [case.op_name])]
    fits = [fit for fit in suite.fits if fit.like.op_name in (ops or [fit.like.op_name])]
    chosen = [case for case in cases if case.in_profile(profile)]
    if not backend:
        typer.echo("\n".join(case.id for case in chosen) if ids else suite_counts(cases, fits))
        return
    with Pool() as pool:
        gate, backends = Gate(pool), pool.inspect(backend)
        tasks = [task for case in chosen for task in tasks_of(case, backends)]
        tasks += (task for fit in fits for task in fitted_tasks(fit, backends, profile))
        tasks = list(each_once(tasks, set()))
        if ids:
            typer.echo("\n".join(dict.fromkeys(task.case.id for task in tasks if not task.unreachable)))
        else:
            typer.echo(claimed_counts(tasks, backends, gate, ops))


def schema(
    kind: Annotated[str, typer.Argument(help="suite, known-failures or results.")], extend: Extend = None
) -> None:
    """Print the JSON Schema of a kind of file, for editors and for programs that read results."""
    from conformance.schemas import SCHEMAS

    if kind not in SCHEMAS:
        raise InputError(f"there is no schema {kind!r}; {suggest(kind, SCHEMAS)}")
    typer.echo(json.dumps(SCHEMAS[kind](), indent=1, ensure_ascii=False))
