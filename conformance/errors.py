"""Errors that the user can mend. They are shown as a message, never as a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, flag or backend declaration is wrong. The message names the cause."""


def suggest(word: object, valid: Iterable[object]) -> str:
    """The end of an error message: the valid spelling nearest to `word`, or else the choices."""
    names = {str(name).lower(): str(name) for name in valid}
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.55)
    if nearest:
        return f"did you mean {names[nearest[0]]!r}?"
    return f"choose from {', '.join(names.values())}" if names else "there are none to choose from"
