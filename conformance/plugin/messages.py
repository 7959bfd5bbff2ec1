"""What the reporting process and the processes that run cases tell each other before the first case.

Without `-n` they are one process. With it, these travel as JSON, perhaps to another machine.
"""

from typing import Any

from pydantic import BaseModel

from conformance import __version__
from conformance.files.known_failures.files import Entry
from conformance.files.results import Key


class Briefing(BaseModel):
    """To a process that runs cases.

    Attributes:
        finished: The results that a resumed run already has.
        rank: Its place among the `neighbours` processes on its machine.
        machine: The machine's label, if any worker of the run is remote.
        folder: The folder that the user stands in.
        paths: For a worker in another folder, what to collect. Shipped suites are relative to the package's data.
    """

    version: str = __version__
    default_backends: list[str]
    known_failures: list[Entry]
    finished: list[Key] = []
    rank: int = 0
    neighbours: int = 1
    machine: str = ""
    folder: str = ""
    paths: list[str] | None = None


class Plan(BaseModel):
    """From a process that has collected suites.

    Attributes:
        mistakes: What is wrong with the suites or the backends. If there is any, nothing runs.
        notes: Warnings for the end of the run.
        by_op: How many results each op has in the whole run, whose `total` and `digest` are also before sharding.
        planned: How many results it is to give.
        keys: Under `--lf`, their keys.
        units: For each item, a number that it shares with the items that use the same inputs.
        limited: For the items of backends with `max_workers`, by position, the backend and its limit.
    """

    mistakes: list[str] = []
    notes: list[str] = []
    machine: str = ""
    environment: dict[str, Any] = {}
    backends: dict[str, dict[str, Any]] = {}
    total: int = 0
    digest: str = ""
    by_op: dict[str, int] = {}
    planned: int = 0
    keys: list[Key] = []
    units: list[int] = []
    limited: dict[int, tuple[str, int]] = {}
