"""The commands that show what there is: `env`, `list` and `schema`."""

import json
from collections import Counter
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
    backend: Annotated[list[str] | None, typer.Option(help="Also show what this backend claims here.")] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only this op.")] = None,
    profile: Annotated[str, typer.Option(help="quick, standard or full.")] = "quick",
    ids: Annotated[bool, typer.Option("--ids", help="Print every case's id.")] = False,
    signatures: Annotated[bool, typer.Option("--signatures", help="Print each op's signature.")] = False,
    extend: Extend = None,
) -> None:
    """List the suites, their ops and their cases, without running any."""
    from rich.text import Text

    from conformance.cases import PROFILES, load_cases, tasks_of
    from conformance.executors.gate import Gate
    from conformance.executors.pool import Pool
    from conformance.ops import all_ops, get_op
    from conformance.reports.signatures import signature_text
    from conformance.reports.terminal import plain_table, render

    if profile not in PROFILES:
        raise InputError(f"there is no profile {profile!r}; {suggest(profile, PROFILES)}")
    ops = {get_op(name).name for name in op or []}
    if signatures:
        typer.echo("\n\n".join(signature_text(each) for name, each in all_ops().items() if name in (ops or [name])))
        return
    cases = [case for case in load_cases(suites or []) if not ops or case.op_name in ops]
    chosen = [case for case in cases if case.in_profile(profile)]
    if ids:
        typer.echo("\n".join(case.id for case in chosen))
    elif not backend:
        table = plain_table("suite", "op", *PROFILES)
        counts = Counter((c.suite, c.op_name, name) for c in cases for name in PROFILES if c.in_profile(name))
        for suite, name in dict.fromkeys((case.suite, case.op_name) for case in cases):
            table.add_row(Text(suite), name, *(str(counts[suite, name, each]) for each in PROFILES))
        typer.echo(render(table), nl=False)
    else:
        rows: Counter[tuple[str, ...]] = Counter()
        with Pool() as pool:
            gate, backends = Gate(pool), pool.inspect(backend)
            for task in (task for case in chosen for task in tasks_of(case, backends)):
                unmet = gate.before_start(task) if task.method else None
                state = "unsupported" if task.method is None else unmet.status if unmet else "claimed"
                rows[task.backend.name, task.case.op_name, state, unmet.reason if unmet else task.unsupported] += 1
        table = plain_table("backend", "op", "status", "cases", "reason")
        for (*names, reason), count in sorted(rows.items()):
            table.add_row(*map(Text, names), str(count), Text(reason))
        typer.echo(render(table), nl=False)


def schema(
    kind: Annotated[str, typer.Argument(help="suite, known-failures or results.")], extend: Extend = None
) -> None:
    """Print the JSON Schema of a kind of file, for editors and for programs that read results."""
    from conformance.schemas import SCHEMAS

    if kind not in SCHEMAS:
        raise InputError(f"there is no schema {kind!r}; {suggest(kind, SCHEMAS)}")
    typer.echo(json.dumps(SCHEMAS[kind](), indent=1, ensure_ascii=False))
