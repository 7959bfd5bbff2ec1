"""Errors that the user can mend. They are shown as a message, never as a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, flag or backend declaration is wrong. The message names the cause."""


def nearest(word: object, valid: Iterable[object]) -> str | None:
    """The valid spelling that `word` may be a slip for."""
    names = {str(name).lower(): str(name) for name in valid}
    return next((names[near] for near in difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.55)), None)


def suggest(word: object, valid: Iterable[object], otherwise: str = "") -> str:
    """The end of an error message: the valid spelling nearest to `word`, or else `otherwise` or the choices."""
    names = list(dict.fromkeys(map(str, valid)))
    if near := nearest(word, names):
        return f"did you mean {near!r}?"
    return otherwise or (f"choose from {', '.join(names)}" if names else "there are none to choose from")
