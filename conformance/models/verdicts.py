"""The answers of `check-model`, and its exit status."""

from collections.abc import Mapping
from typing import Literal

Answer = Literal["yes", "unserved", "wrong", "unchecked"]
# The status of what the harness has no way to run. It says nothing of a backend.
NOT_COVERED = "not covered"


def exit_status(answers: Mapping[str, Answer], *, named: bool) -> int:
    """Of the backends that nobody has `named`, one that serves the model is enough."""
    given = set(answers.values())
    if "wrong" in given or given == {"unserved"} or (named and "unserved" in given):
        return 1
    return 0 if given == {"yes"} or (not named and "yes" in given) else 2
