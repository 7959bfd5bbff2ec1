"""Made-up results for the reports, and the command line run in this process."""

import contextlib
import io
import sys
from unittest import mock

import pytest

from conformance.cli import main
from conformance.files.results import CaseResult, Results
from conformance.files.results.files import write_results
from conformance.ops import get_op

HOSTILE = "</script><img src=x onerror=alert(1)> | **b** [l](http://a.example) `c` &amp; @all\n# h\x1b[2J"


def case(name="a", status="passed", *, backend="one", format="e4m3fn", dtype="float16", **fields):
    defaults = {
        "op": "fp8_quant",
        "method": "" if status == "unsupported" else "quantize",
        "variant": format,
        "params": {"format": format, "dtype": dtype, "m": 4},
        "share": 0.25 if status == "passed" else None,
    }
    return CaseResult(id=f"{format}-{dtype}-{name}", backend=backend, status=status, **defaults | fields)


def method(name="quantize", numerics=(), *, op="fp8_quant", accepts=(), where=None, layouts=None, **claims):
    """A declaration, as a run records it."""
    stated = {"accepts": list(accepts), "numerics": dict(numerics), "where": where, "layouts": layouts}
    return {"name": name, "op": op, "claims": claims, **stated}


BLOCKS = {"format": "e4m3fn", "granularity": "block", "out_dtype": "bfloat16"}
GROUPS = {"format": "e4m3fn", "granularity": "group", "group_size": 128, "dtype": "bfloat16"}


def kernel_case(op, params, name="a", status="passed", **fields):
    """One of the method that is named as its op."""
    return case(f"{op}-{name}", status, **{"op": op, "method": op, "params": params} | fields)


def kernel(op, **stated):
    """A method that takes every argument."""
    return method(
        **{"name": op, "op": op, "accepts": get_op(op).optional, "layouts": ["contiguous"]} | stated,
    )


def run(*cases, complete=True, hardware="Box", methods=(), **environment):
    backends = {one.backend: {"device": "cpu", "hardware": hardware, "methods": list(methods)} for one in cases}
    environment = {"cpu": "Box", "profile": "quick", "seed": 0, **environment}
    return Results(complete=complete, environment=environment, backends=backends, cases=list(cases))


def saved(path, results):
    write_results(path, results)
    return path


def cli(*arguments):
    """The exit status, and all that was printed."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["conformance", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code, output.getvalue()
