"""The `requires` language: parsed here, and never evaluated as Python."""

from __future__ import annotations

import difflib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import metadata
from typing import Any, Literal, Protocol

from packaging.version import InvalidVersion, Version

from conformance.errors import InputError, suggest
from conformance.gating.hardware import GIB, hardware_fact_names, is_hardware_fact

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    ">=": operator.ge, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt, "<": operator.lt,
}  # fmt: skip
_TOKEN = re.compile(r"""\s*(>=|<=|==|!=|[<>()]|"[^"]*"|'[^']*'|[A-Za-z0-9_][A-Za-z0-9_.+-]*)""")
_FUNCTIONS = ("has", "hub", "package")
_PACKAGES = (
    "torch", "numpy", "triton", "vllm", "aiter", "torchao", "transformers", "lm_eval", "lm-eval", "gguf", "flashinfer",
)  # fmt: skip
_QUANTITIES = ("sm", "gfx", "gpus", "gpu_memory", "memory", "cores")
_UNITS = {
    "": 1,
    "kib": 1 << 10,
    "mib": 1 << 20,
    "gib": GIB,
    "tib": 1 << 40,
    "kb": 1e3,
    "mb": 1e6,
    "gb": 1e9,
    "tb": 1e12,
}
_MOST_CHARACTERS, _MOST_DEPTH = 2000, 32


class Software(Protocol):
    """Answers about software. Each gives None if it is there, and otherwise the reason."""

    def missing_symbol(self, name: str) -> str | None: ...

    def missing_repo(self, repo: str) -> str | None: ...


@dataclass(frozen=True)
class Unmet:
    """Why a case cannot run. `is_by_size` if it is only too large for this machine."""

    status: Literal["gated", "unavailable", "unsupported"]
    reason: str
    is_by_size: bool = False


@dataclass(frozen=True)
class Atom:
    """A fact, alone or compared with `value`."""

    kind: Literal["hardware", "package", "has", "hub"]
    name: str
    comparison: str | None = None
    value: Any = None


@dataclass(frozen=True)
class Combination:
    operator: Literal["and", "or", "not"]
    operands: tuple[Atom | Combination, ...]


@dataclass(frozen=True)
class Requirement:
    """A parsed `requires`."""

    text: str
    root: Atom | Combination

    def unmet(self, facts: Mapping[str, Any], software: Software | None) -> Unmet | None:
        """None if it holds. Hardware is judged first, and alone if `software` is None."""
        seen: list[str] = []
        if _evaluate(self.root, facts, None, seen) is False:
            return Unmet("gated", f"requires {self.text}; here {', '.join(dict.fromkeys(seen))}")
        seen.clear()
        if software is not None and not _evaluate(self.root, facts, software, seen):
            return Unmet("unavailable", f"requires {self.text}; here {', '.join(dict.fromkeys(seen))}")
        return None


def _evaluate(
    node: Atom | Combination, facts: Mapping[str, Any], software: Software | None, seen: list[str]
) -> bool | None:
    """True, False, or None where the answer hangs on software that is not being asked."""
    if isinstance(node, Atom):
        if node.kind != "hardware" and software is None:
            return None
        holds, evidence = _test(node, facts, software)
        seen.append(evidence)
        return holds
    if node.operator == "not":
        inner = _evaluate(node.operands[0], facts, software, seen)
        return None if inner is None else not inner
    decisive, unknown = node.operator == "or", False
    for operand in node.operands:
        result = _evaluate(operand, facts, software, seen)
        if result is decisive:
            return decisive
        unknown |= result is None
    return None if unknown else not decisive


def _test(atom: Atom, facts: Mapping[str, Any], software: Software | None) -> tuple[bool, str]:
    if atom.kind in ("has", "hub"):
        assert software is not None
        reason = (software.missing_symbol if atom.kind == "has" else software.missing_repo)(atom.name)
        return reason is None, reason or f"{atom.name} is there"
    actual = facts.get(atom.name) if atom.kind == "hardware" else package_version(atom.name)
    if actual is None:
        return False, f"there is no {atom.name}" if atom.kind == "hardware" else f"{atom.name} is not installed"
    shown = f"{actual / GIB:.1f} GiB" if atom.name.endswith("memory") and isinstance(actual, int) else actual
    evidence = f"there is {atom.name}" if actual is True else f"{atom.name} is {shown}"
    if atom.comparison is None:
        return bool(actual), evidence
    try:
        return bool(COMPARISONS[atom.comparison](actual, atom.value)), evidence
    except TypeError:  # a vendor's fact of another type than it is compared with
        return False, evidence


@lru_cache(maxsize=256)
def package_version(name: str) -> Version | None:
    """An installed distribution's version without its local part (`+cpu`), or None."""
    try:
        return Version(Version(metadata.version(name)).public)
    except (metadata.PackageNotFoundError, InvalidVersion, ValueError):
        return None


def joined(word: Literal["and", "or"], texts: Sequence[str] | None) -> str | None:
    """A list of expressions as one."""
    if not texts:
        return None
    return texts[0] if len(texts) == 1 else f" {word} ".join(f"({text})" for text in texts)


@lru_cache(maxsize=1024)
def parse(text: str) -> Requirement:
    """Raises `InputError` with the cause, and the nearest valid name."""
    try:
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"it is longer than {_MOST_CHARACTERS} characters")
        parser = _Parser(_tokens(text))
        root = parser.combination("or", 0)
        if parser.tokens:
            raise InputError(f"expected `and` or `or` before {parser.tokens[0]!r}")
    except InputError as error:
        raise InputError(f"requires {text[:120]!r}: {error}") from None
    return Requirement(" ".join(text.split()), root)


def _tokens(text: str) -> list[str]:
    tokens, position, text = [], 0, text.rstrip()
    while position < len(text):
        match = _TOKEN.match(text, position)
        if not match:
            raise InputError(f"cannot read {text[position:].strip()[:20]!r}")
        tokens.append(match.group(1))
        position = match.end()
    return tokens


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens

    def take(self, what: str) -> str:
        if not self.tokens:
            raise InputError(f"it ends where {what} should follow")
        return self.tokens.pop(0)

    def accept(self, token: str) -> bool:
        return bool(self.tokens and self.tokens[0] == token and self.tokens.pop(0))

    def expect(self, token: str) -> None:
        if (found := self.take(repr(token))) != token:
            raise InputError(f"expected {token!r}, not {found!r}")

    def combination(self, word: Literal["and", "or"], depth: int) -> Atom | Combination:
        operands: list[Atom | Combination] = []
        while not operands or self.accept(word):
            operands.append(self.combination("and", depth) if word == "or" else self.operand(depth))
        return operands[0] if len(operands) == 1 else Combination(word, tuple(operands))

    def operand(self, depth: int) -> Atom | Combination:
        if depth > _MOST_DEPTH:
            raise InputError(f"it is nested more than {_MOST_DEPTH} deep")
        if self.accept("not"):
            return Combination("not", (self.operand(depth + 1),))
        if self.accept("("):
            inner = self.combination("or", depth + 1)
            self.expect(")")
            return inner
        return self.atom()

    def atom(self) -> Atom:
        name, function = self.take("a name"), None
        if not (name[0].isalpha() or name[0] == "_") or name in ("and", "or"):
            raise InputError(f"expected a name, not {name!r}")
        if self.accept("("):
            if name not in _FUNCTIONS:
                raise InputError(f"there is no function {name!r}; {suggest(name, _FUNCTIONS)}")
            function, quoted = name, self.take("a quoted name")
            if quoted[0] not in "\"'" or len(quoted) < 3:
                raise InputError(f'{function} needs a name in quotes, as in {function}("name")')
            name = quoted[1:-1]
            self.expect(")")
            if function != "package":
                return Atom("has" if function == "has" else "hub", name)
        comparison = self.tokens.pop(0) if self.tokens and self.tokens[0] in COMPARISONS else None
        value = self.take("a value").strip("\"'") if comparison else ""
        if not function and (is_hardware_fact(name) or "." in name):
            return Atom("hardware", name, comparison, self.quantity(name, value) if comparison else None)
        if not function:
            _check_package_name(name, value)
        try:
            return Atom("package", name, comparison, Version(value) if comparison else None)
        except InvalidVersion:
            raise InputError(f"{value!r} is not a version") from None

    def quantity(self, name: str, value: str) -> float | str:
        if name not in _QUANTITIES and "." not in name:
            raise InputError(
                f"{name} holds or does not, so it cannot be compared; those that can: {', '.join(_QUANTITIES)}"
            )
        match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([A-Za-z]*)", value)
        if not match or match.group(2).lower() not in _UNITS:
            if name == "gfx" or "." in name:
                return value
            raise InputError(f"{name} is compared with a number, not {value!r}")
        number, unit = float(match.group(1)), match.group(2).lower()
        if not unit and self.tokens and self.tokens[0].lower() in _UNITS:
            unit = self.tokens.pop(0).lower()
        if name == "sm" and (number < 30 or not number.is_integer()):
            raise InputError(f"sm is a whole number: write {round(number * 10)} for compute capability {value}")
        if name.endswith("memory") and not unit and number < 1 << 20:
            unit = "gib"
        return number * _UNITS[unit]


def _check_package_name(name: str, value: str) -> None:
    """A name that is no fact must look like a package: a misspelt fact is not to pass for a missing one."""
    known = [*hardware_fact_names(), *_PACKAGES]
    if name in _PACKAGES or package_version(name):
        return
    if not ("-" in name or "." in value) or difflib.get_close_matches(name.lower(), known, cutoff=0.85):
        hint = suggest(name, known)
        raise InputError(f'{name!r} is no known fact; {hint} (for a package, write package("{name}"))')
