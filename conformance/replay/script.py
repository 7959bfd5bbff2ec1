"""Write a failure as a script, with its tensors in a file beside it."""

import pprint
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader

from conformance import __version__
from conformance.cases import make_case
from conformance.engine import Outcome
from conformance.errors import InputError
from conformance.executors.guards import Arena
from conformance.files.modules import absolute
from conformance.formats import Array, load
from conformance.op import Problem
from conformance.ops import registry
from conformance.references import JUDGE

_MARK = "# Written by `conformance replay`"


def check_destination(path: Path) -> None:
    """Only an earlier script of ours is overwritten, and only with it its tensors."""
    if path.suffix != ".py":
        raise InputError(f"--script {path}: the name must end in .py")
    if not path.parent.is_dir():
        raise InputError(f"--script {path}: there is no folder {path.parent}")
    ours = path.is_file() and path.read_bytes().startswith(_MARK.encode())
    for file in (path, path.with_suffix(".npz")):
        if file.exists() and not ours:
            raise InputError(f"--script {path}: {file} exists, and replay did not write it")


def write_script(path: Path, failure: Outcome, problem: Problem) -> None:
    (case_id, _, method), backend = failure.task.key, failure.task.backend
    arrays = {name: value for name, value in problem.arguments.items() if isinstance(value, np.ndarray)}
    layouts = (failure.verdict.call or problem.call).layouts
    stored = {name: np.ascontiguousarray(array).view(f"uint{8 * array.itemsize}") for name, array in arrays.items()}
    output, limits = _limits(failure)
    pattern = next(iter(problem.op.patterns))
    template = Environment(
        loader=PackageLoader("conformance.replay", "."), trim_blocks=True, keep_trailing_newline=True
    )
    text = template.get_template("script.py.jinja").render(
        mark=_MARK,
        version=__version__,
        title=f"{backend.name}.{method} on {case_id}",
        evidence=[part for line in failure.message.splitlines() for part in textwrap.wrap(line, 116)],
        backend=repr(_portable(backend.spec)),
        op=repr(problem.op.name),
        method=repr(method),
        device=repr("cpu" if backend.staged else backend.device),
        case=repr(
            make_case(problem.op.name, pattern, **problem.params.changed(sampled=None, call_sequence=None).stated()).id
        ),
        dense=problem.dense,
        tensors=_literal({name: _placement(name, array, layouts.get(name)) for name, array in arrays.items()}),
        plain=_literal({name: value for name, value in problem.arguments.items() if name not in arrays}),
        output=output,
        extensions=", ".join(map(repr, registry.loaded())),
    )
    try:
        np.savez_compressed(path.with_suffix(".npz"), allow_pickle=False, **stored, **limits)
        path.write_text(text)
    except OSError as error:
        raise InputError(f"--script {path}: {error.strerror}") from None


def _literal(value: dict[str, Any]) -> str:
    return "{\n" + "".join(f"    {name!r}: {pprint.pformat(item)},\n" for name, item in value.items()) + "}"


def _portable(spec: str) -> str:
    """A backend in a file is named by its whole path, so that the script runs from any folder."""
    place, colon, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
    return f"{absolute(place)}{colon}{name}"


def _placement(name: str, array: Array, layout: str | None) -> tuple[str, tuple[int, ...], int]:
    """A tensor's dtype, its strides, and its offset from an aligned address."""
    placed = Arena("nan", torch.device("cpu")).place(name, array, layout)
    return array.dtype.name, placed.stride(), int(placed.storage_offset()) % (256 // array.itemsize)


def _limits(failure: Outcome) -> tuple[int | None, dict[str, Array]]:
    """Which output has wrong elements, and their limits; None where only the harness can see the fault."""
    verdict = failure.verdict
    if (
        verdict.measure.check != "elements"
        or failure.task.case.reference != JUDGE
        or failure.task.case.params.has_padding
    ):
        return None, {}
    if any(finding.between_calls for finding in verdict.findings):
        return None, {}
    for expected, got in verdict.comparisons:
        for index, output in enumerate(verdict.outputs):
            if expected.wrong(got).any() and np.array_equal(load(output), got, equal_nan=True):
                low, high = expected.interval
                bound = ~(expected.unbound | expected.zero_allowed | expected.may_overflow) | expected.wrong(got)
                return index, {"low": low, "high": high, "bound": bound}
    return None, {}
