"""YAML as a tree of plain data with line numbers.

It is built from the parser's events, so that the limits hold before anything is expanded and no tag runs code.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

MOST_DEPTH = 32
MOST_VALUES = 1_000_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_WHOLE = re.compile(r"[-+]?\d[\d_]{0,40}", re.ASCII)
_HEXADECIMAL = re.compile(r"0x[0-9a-f]{1,32}")
_REAL = re.compile(r"[-+]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})(e[-+]?\d{1,4})?", re.ASCII)
_THOUSANDS = re.compile(r"-?\d{1,3},\d{3}", re.ASCII)
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "seq", "map"))}
_TEXT_TAG = "tag:yaml.org,2002:str"
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


class Unreadable(Exception):
    """Mistakes that stop the reading, each with its line."""

    def __init__(self, *mistakes: tuple[int, str]) -> None:
        super().__init__(*mistakes)
        self.mistakes = mistakes


class _SpeltInt(int):
    text: str


class _SpeltFloat(float):
    text: str


def as_text(value: Any) -> Any:
    """A number as it was written, for where text is meant: the revision `0123`, the version `1.10`."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return getattr(value, "text", str(value)) if is_number else value


@dataclass(slots=True)
class Node:
    """`children` holds, by key or index, the line that names each child and the child. An alias shares its node."""

    value: Any
    line: int
    children: dict[Any, tuple[int, "Node"]] = field(default_factory=dict)
    size: int = 1
    depth: int = 0


def decode(content: bytes) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows' own encoding, without what editors add unseen."""
    from bs4.dammit import UnicodeDammit  # workers read no file, and need not load it

    text = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "cp1252"]).unicode_markup or ""
    text = re.sub("\r\n?", "\n", text.rstrip("\0\x1a")).replace("\xa0", " ")
    return text.replace("\ufeff", "").replace("\u200b", "")


def parse(text: str) -> tuple[Node, list[tuple[int, str]]]:
    """The root, and the mistakes that did not stop the reading. Raises `Unreadable`."""
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        found = f"it holds the control character {control.group()!r}"
        raise Unreadable((line, f"this is no YAML text, or it is damaged or truncated: {found}"))
    builder = _Builder(yaml.parse(text, _Loader))
    try:
        return builder.root(), builder.mistakes
    except yaml.MarkedYAMLError as error:
        raise Unreadable(*builder.mistakes, *_syntax_mistakes(error, text.split("\n"))) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise Unreadable((1, " ".join(str(error).split()))) from None


def _syntax_mistakes(error: yaml.MarkedYAMLError, lines: list[str]) -> list[tuple[int, str]]:
    line = min(error.problem_mark.line + 1, len(lines)) if error.problem_mark else 1
    tabs = [number for number, text in enumerate(lines, 1) if re.match(r"[ -]*\t\s*[^\s#]", text)]
    if line in tabs or re.match(r" *\t", lines[line - 1]):
        return [(number, "a tab is used to indent; YAML needs spaces") for number in tabs or [line]]
    message, in_token = str(error.problem), isinstance(error, yaml.scanner.ScannerError)
    start, place = (
        lines[mark.line][mark.column :] if mark and mark.line < len(lines) else ""
        for mark in (error.context_mark, error.problem_mark)
    )
    if lines[line - 1].startswith("```"):
        message = "this is the fence of a Markdown code block; delete the line"
    elif in_token and start == place and start.startswith(("[", "{")):
        message = f"it is nested deeper than the limit of {MOST_DEPTH} levels"
    elif in_token and start.startswith("*"):
        message = "a value that starts with * must be in quotes"
    elif in_token and not error.context and place.startswith(":"):
        message += "; check the indentation, and put text that holds ': ' in quotes"
    elif error.context and error.context_mark:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return [(line, message)]


def _scalar(text: str) -> Any:
    """YAML 1.2's numbers (`1e-3` is one, `010` is ten), with 1.1's words for true and false."""
    lower = text.lower()
    if lower in _WORDS:
        return _WORDS[lower]
    number: int | float
    if _WHOLE.fullmatch(lower):
        number = int(lower.replace("_", ""))
    elif _HEXADECIMAL.fullmatch(lower):
        number = int(lower, 16)
    elif _REAL.fullmatch(lower):
        number = float(lower)
    else:
        return text
    if str(number) == text:
        return number
    spelt = _SpeltInt(number) if isinstance(number, int) else _SpeltFloat(number)
    spelt.text = text
    return spelt


def _split_numbers(events: list[Any]) -> Iterator[tuple[int, str]]:
    """`4,096` is two values. It is taken for a slip if it has a leading zero, or other commas have spaces."""
    pairs = list(itertools.pairwise(events))
    is_spaced = any(second.start_mark.index - first.end_mark.index > 1 for first, second in pairs)
    for first, second in pairs:
        text = f"{getattr(first, 'value', '')},{getattr(second, 'value', '')}"
        is_joined = second.start_mark.index - first.end_mark.index == 1 and _THOUSANDS.fullmatch(text)
        if is_joined and not (first.style or second.style) and (is_spaced or second.value.startswith("0")):
            advice = f"write {text.replace(',', '')} for one, or {text.replace(',', ', ')} for two"
            yield second.start_mark.line + 1, f"{text} may be one number or two; {advice}"


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.anchors: dict[str, Node] = {}
        self.mistakes: list[tuple[int, str]] = []
        self.values = 0

    def root(self) -> Node:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        roots = (self.node(next(self.events), 0) for _ in starts)
        filled = (root for root in roots if root.value is not None)
        first = next(filled, Node(None, 1))
        if second := next(filled, None):
            raise Unreadable((second.line, "a second document starts here; a file holds one"))
        return first

    def node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                hint = "a pattern that starts with * must be in quotes"
                raise Unreadable((line, f"there is no anchor &{event.anchor} before this; {hint}"))
            node = self.anchors[event.anchor]
            self.count(line, node.size, depth + node.depth)
            return node
        self.count(line, 1, depth)
        if event.tag not in _PLAIN_TAGS and event.tag != _TEXT_TAG:
            raise Unreadable((line, f"the tag {event.tag} is not allowed; this file holds plain data only"))
        if isinstance(event, yaml.ScalarEvent):
            node = Node(event.value if event.style or event.tag == _TEXT_TAG else _scalar(event.value), line)
        else:
            before, is_list = self.values, isinstance(event, yaml.SequenceStartEvent)
            children = self.items(depth + 1) if is_list else self.pairs(depth + 1)
            values = {key: child.value for key, (_, child) in children.items()}
            below = max((child.depth + 1 for _, child in children.values()), default=0)
            node = Node(list(values.values()) if is_list else values, line, children, self.values - before + 1, below)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def count(self, line: int, values: int, depth: int) -> None:
        self.values += values
        if depth > MOST_DEPTH:
            raise Unreadable((line, f"it is nested deeper than the limit of {MOST_DEPTH} levels"))
        if self.values > MOST_VALUES:
            raise Unreadable((line, f"with its aliases expanded it is over the limit of {MOST_VALUES:,} values"))

    def nodes(self, depth: int) -> Iterator[Node]:
        events = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            events.append(event)
            yield self.node(event, depth)
        self.mistakes += _split_numbers(events)

    def items(self, depth: int) -> dict[Any, tuple[int, Node]]:
        return {index: (item.line, item) for index, item in enumerate(self.nodes(depth))}

    def pairs(self, depth: int) -> dict[Any, tuple[int, Node]]:
        own: dict[Any, tuple[int, Node]] = {}
        merged: dict[Any, tuple[int, Node]] = {}
        nodes = self.nodes(depth)
        for key in nodes:
            value, name = next(nodes), str(as_text(key.value))
            if isinstance(key.value, list | dict):
                self.mistakes.append((key.line, "a key must be a name, not a list or a mapping"))
            elif name == "<<":
                for base in [node for _, node in value.children.values()] if isinstance(value.value, list) else [value]:
                    if isinstance(base.value, dict):
                        merged = base.children | merged
                    else:
                        self.mistakes.append((key.line, "<< merges mappings only"))
            elif name in own:
                self.mistakes.append((key.line, f"duplicate key {name!r}; it is first given on line {own[name][0]}"))
            else:
                own[name] = key.line, value
        return merged | own
