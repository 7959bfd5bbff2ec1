"""`conformance check-model`."""

from typing import Annotated, Any

import typer

from conformance.api import Unavailable
from conformance.errors import InputError

_ANSWERS = {
    "yes": "yes, {} serves it, and all that was run is right",
    "unserved": "no, {} cannot serve all of it",
    "wrong": "no, {} gets it wrong",
    "unchecked": "unknown, {} showed no fault, but the harness could not check all of it",
}


def check_model(
    path: Annotated[str, typer.Argument(metavar="PATH_OR_REPO", help="A folder, a GGUF file or a Hub repo.")],
    backend: Annotated[list[str] | None, typer.Option(help="Repeatable; the default backends if left out.")] = None,
    quantization: Annotated[str | None, typer.Option(help="Quantize a 16-bit model on load, as fp8 or mxfp4.")] = None,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto or fp8.")] = "auto",
    route: Annotated[str | None, typer.Option(help="Allow only native, emulated or weight_only.")] = None,
    all_layers: Annotated[bool, typer.Option("--all-layers", help="Run every layer of a large model.")] = False,
    generate: Annotated[
        bool, typer.Option("--generate", help="Also hold the whole model to its reference run.")
    ] = False,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for each backend.")] = 3600,
    shapes_only: Annotated[
        bool, typer.Option("--shapes-only", help="Read only the config, and run its kernel calls on generated data.")
    ] = False,
    tensor_parallel: Annotated[int, typer.Option(min=1, help="With --shapes-only: the number of shards.")] = 1,
) -> None:
    """Tell whether a checkpoint is sound, and whether a backend runs it correctly."""
    from conformance import check_model as check
    from conformance.engine.runner import Runner
    from conformance.executors.discovery import default_backends
    from conformance.executors.pool import Pool
    from conformance.models.locate import locate
    from conformance.models.plan import Plan
    from conformance.models.verdicts import exit_status
    from conformance.ops.models import GENERATE
    from conformance.references.checkpoint.remarks import Flaw

    given = {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype, "route": route}
    settings = {name: GENERATE.parameters[name].parse(value) for name, value in given.items()}
    if shapes_only:
        if generate:
            raise InputError("--generate needs the weights, which --shapes-only does not read")
        raise typer.Exit(_check_shapes(path, backend, tensor_parallel, timeout, settings))
    if tensor_parallel > 1:
        raise InputError("--tensor-parallel goes with --shapes-only")
    try:
        plan = Plan(locate(path), **settings)
    except Unavailable as reason:
        raise InputError(f"{path}: {reason}") from None
    check.describe(plan, typer.echo)
    with Pool() as pool:
        backends, runner = pool.inspect(backend or default_backends()), Runner(pool, case_timeout=timeout)
        remarks = check.examine_checkpoint(plan, typer.echo)
        options = {"every_layer": all_layers, "whole": generate}
        answers = {
            each.name: check.check_backend(runner, each, plan, remarks, typer.echo, **options) for each in backends
        }
    if any(isinstance(remark, Flaw) for remark in remarks):
        typer.echo("\nVerdict: no, the checkpoint itself has problems")
        raise typer.Exit(1)
    typer.echo("".join(f"\nVerdict: {_ANSWERS[answer].format(name)}" for name, answer in answers.items()))
    raise typer.Exit(exit_status(answers, named=bool(backend)))


def _check_shapes(path: str, backend: list[str] | None, shards: int, timeout: float, settings: dict[str, Any]) -> int:
    from conformance.engine.runner import Runner
    from conformance.executors.discovery import default_backends
    from conformance.executors.pool import Pool
    from conformance.models import serving
    from conformance.models.verdicts import exit_status

    model = serving.read_model(path, serving.Options(shards, **settings))
    with Pool() as pool:
        backends, runner = pool.inspect(backend or default_backends()), Runner(pool, case_timeout=timeout)
        return exit_status(serving.check_shapes(model, backends, runner, typer.echo), named=bool(backend))
