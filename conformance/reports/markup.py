"""Make a backend's text safe to show, so that it stays text in a terminal, in Markdown and in a spreadsheet."""

import re
from collections.abc import Iterable, Sequence

# Control characters, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ACTIVE = re.compile(r"[\\`*\[\]|~#$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)|(?<=www)\.", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# A zero-width space after @ keeps a pull request's comment from mentioning anybody.
_MENTION = re.compile(r"@(?=[A-Za-z0-9])")


def printable(text: object) -> str:
    """Without control characters, but for line feeds."""
    return _UNSAFE.sub(" ", str(text))


def one_line(text: object) -> str:
    return " ".join(printable(text).split())


def markdown(text: object) -> str:
    """One line that renders as it is written."""
    return _MENTION.sub("@&#8203;", _ACTIVE.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES))


def code(text: object) -> str:
    """A code span, which may stand in a table."""
    line = one_line(text)
    return f"`{line}`" if line and not re.search(r"[`|\\<]", line) else markdown(line)


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *rows])


def spreadsheet(text: object) -> str:
    """A CSV field that no spreadsheet takes for a formula."""
    line = one_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """An error as a share of its limit."""
    if 1 < share < 1.005:
        return ">100%"
    return f"{share:,.0%}" if share < 1000 else f"{100 * share:.1e}%"
