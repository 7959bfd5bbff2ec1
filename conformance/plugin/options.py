"""The plugin's flags."""

import argparse
import re
from collections.abc import Callable

from conformance.cases import PROFILES
from conformance.engine import CASE_TIMEOUT

_MOST_SECONDS = 1e6

# The flags whose value may be the name of a file.
PATH_FLAGS = (
    "--backend",
    "--extend",
    "--results",
    "--known-failures",
    "--junitxml",
    "--junit-xml",
    "--require",
    "--op",
    "-k",
)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _MOST_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0 and up to {_MOST_SECONDS:,.0f}")


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def add_options(add: Callable[..., object]) -> None:
    """`add` is argparse's `add_argument`, or pytest's like of it."""

    def add_list(flag: str, metavar: str, text: str) -> None:
        add(flag, action="append", default=[], metavar=metavar, help=f"{text}; repeatable")

    add_list("--backend", "B", "a name, module:Class or file.py:Class")
    add_list("--extend", "FILE_OR_MODULE", "add the ops and formats that it lists")
    add_list("--op", "NAME", "run only this op")
    add("--profile", choices=PROFILES, default=PROFILES[0], help="which cases to run (default: quick)")
    add("--seed", type=int, default=0, metavar="N", help="the seed of all generated inputs (default: 0)")
    add("--explore", type=_seconds, metavar="SECONDS", help="then draw random cases inside the claims for this long")
    add("--results", metavar="FILE", help="write the results as JSON, case by case; compressed if it ends in .gz")
    add("--resume", action="store_true", help="run only the cases that the --results file lacks")
    add("--shard", type=_shard, metavar="I/N", help="run the I-th of N stable parts, counted from 1")
    add_list("--require", "PATTERN", "fail if a matching case is unsupported, gated or unavailable")
    add_list("--known-failures", "FILE", "a list of cases that are expected to fail")
    add("--no-known-failures", action="store_true", help="ignore the shipped lists of the built-in backends")
    add(
        "--case-timeout",
        type=_seconds,
        default=CASE_TIMEOUT,
        metavar="SECONDS",
        help=f"the backend's time for one case (default: {CASE_TIMEOUT:g})",
    )
    # With this, which `conformance run` passes, each process collects its own copy of the shipped suites.
    add("--shipped-suites", action="store_true", help=argparse.SUPPRESS)
