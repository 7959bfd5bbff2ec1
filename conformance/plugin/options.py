"""The plugin's flags. pytest knows each as `--conformance-NAME`, and as `--NAME` where nothing else has that."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pytest

from conformance.cases import PROFILES
from conformance.engine import CASE_TIMEOUT
from conformance.executors.sanitizer import TOOLS

_PREFIX = "--conformance-"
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


def own_flags() -> list[str]:
    flags: list[str] = []
    add_options(lambda flag, **_: flags.append(flag))
    return flags


def prefixed(arguments: Sequence[Any], flags: Collection[str]) -> list[Any]:
    """The command line with each of these flags under its long name."""
    return [_PREFIX + word[2:] if str(word).partition("=")[0] in flags else word for word in arguments]


def register(parser: pytest.Parser) -> None:
    """Which short names are free is known only once all plugins and conftests are loaded, when pytest parses."""
    group, parse = parser.getgroup("conformance", "quant-conformance"), parser.parse

    def add(flag: str, *, help: str, **settings: Any) -> None:
        text = help if help == argparse.SUPPRESS else f"or {flag}: {help}"
        group.addoption(_PREFIX + flag[2:], help=text, **settings)

    def parse_with_short_names(arguments: Sequence[Any], *rest: Any, **named: Any) -> argparse.Namespace:
        unknown = {word.partition("=")[0] for word in parser.parse_known_and_unknown_args(arguments)[1]}
        return parse(prefixed(arguments, unknown.intersection(own_flags())), *rest, **named)

    add_options(add)
    parser.parse = parse_with_short_names  # type: ignore[method-assign,assignment]


def option(config: pytest.Config, name: str, *default: Any) -> Any:
    """One of the plugin's options, by its short name; or else one of pytest's."""
    own = f"conformance_{name}"
    return config.getoption(own if hasattr(config.option, own) else name, *default)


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
    add(
        "--sanitize",
        action="append",
        default=[],
        choices=TOOLS,
        help="also run each kernel of a CUDA backend under this tool of compute-sanitizer; repeatable",
    )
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
