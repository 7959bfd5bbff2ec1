"""The plugin's flags."""

import argparse
import math

import pytest

from conformance.running.runner import CASE_TIMEOUT
from conformance.suite.case import PROFILES


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("conformance", "quant-conformance").addoption
    add("--backend", action="append", default=[], metavar="B", help="a name, module:Class or file.py:Class; repeatable")
    add("--op", action="append", default=[], metavar="NAME", help="run only this op; repeatable")
    add("--profile", choices=PROFILES, default=PROFILES[0], help="which cases to run (default: quick)")
    add("--seed", type=int, default=0, metavar="N", help="the seed of all generated inputs (default: 0)")
    add("--results", metavar="FILE", help="write the results as JSON")
    add(
        "--require",
        action="append",
        default=[],
        metavar="PATTERN",
        help="fail if a matching case is unsupported, gated or unavailable; repeatable",
    )
    add(
        "--case-timeout",
        type=_seconds,
        default=CASE_TIMEOUT,
        metavar="SECONDS",
        help=f"the backend's time for one case (default: {CASE_TIMEOUT:g})",
    )
