"""The table of a backend's results, a step at a time, so that it shows the progress too."""

from collections.abc import Iterator, Mapping, Sequence

from conformance.models.serving.dispatch import Result
from conformance.models.serving.steps import Free
from conformance.ops import get_op

_WIDTHS = (5, 15, 19, 23, 17, 24)
_SIZES = ("group", "topk", "head_size", "v_head_size")
_UNSHOWN = ("eps", "residual", "return_lse")


def _line(*cells: str) -> str:
    return "  " + " ".join(cell.ljust(width) for cell, width in zip(cells, (*_WIDTHS, 0), strict=True)).rstrip()


HEADER = _line("", "step", "op", "shape", "tokens", "result", "format")


class Table:
    """Reasons are long and shared by many rows, so the rows refer to them by number."""

    def __init__(self, dtype: str) -> None:
        self._dtype, self._reasons = dtype, dict[str, int]()

    def rows(self, place: str, step: str, results: Mapping[int, Sequence[Result]]) -> Iterator[str]:
        """One for each call and result, with the numbers of tokens that gave it."""
        rows: dict[tuple[str, ...], dict[str, None]] = {}
        for tokens, each in results.items():
            for result in each:
                rows.setdefault((result.call.op, *call_words(result, self._dtype), self._verdict(result)), {})[
                    str(tokens)
                ] = None
        for (op, form, shape, verdict), counts in rows.items():
            yield _line(place, step, op, shape, " ".join(counts), verdict, form)
            place = step = ""

    def footnotes(self) -> list[str]:
        return [f"  [{number}] {reason}" for reason, number in self._reasons.items()]

    def _verdict(self, result: Result) -> str:
        if result.state == "wrong":
            return "WRONG"
        if result.state == "not claimed" and result.call.optional:
            return "not claimed, not needed"
        number = result.reason and self._reasons.setdefault(result.reason, len(self._reasons) + 1)
        return f"{result.state} [{number}]" if number else result.state


def call_words(result: Result, dtype: str) -> tuple[str, str]:
    """The format and the shape, as in a case's id. The model's own `dtype` goes without saying."""
    usual = {name: each.values[0] if isinstance(each, Free) else each for name, each in result.call.values.items()}
    values, words = result.case.values if result.case else usual, (list[str](), list[str]())
    for param in get_op(result.call.op).params:
        value, is_type = values.get(param.name), param.name in ("dtype", "out_dtype")
        if value and (value != dtype if is_type else param.name in usual and param.name not in _UNSHOWN):
            words[(param.from_source and param.kind == "count") or param.name in _SIZES].append(param.word(value))
    return " ".join(words[0]), " ".join(words[1])
