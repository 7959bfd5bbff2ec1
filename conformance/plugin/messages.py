"""What the reporting process and the processes that run cases tell each other before the first case.

Without `-n` they are one process. With it, these travel as JSON, perhaps to another machine.
"""

from typing import Any

from pydantic import BaseModel

from conformance import __version__
from conformance.files.known_failures.files import Entry
from conformance.files.results import Key


class Earlier(BaseModel):
    """The run that `--resume` finishes."""

    finished: list[Key]
    digest: str | None
    backends: dict[str, dict[str, Any]]

    def differences(self, plan: "Plan", path: str) -> list[str]:
        """Why its results cannot be joined with those of `plan`."""
        advice = "give the same suites, backends and filters as before, or leave out --resume"
        if self.digest not in (None, plan.digest):
            return [f"--resume: {path} is a run of other cases; {advice}"]
        return [
            f"--resume: the claims of {name} have changed since {path} was written; leave out --resume"
            for name, backend in plan.backends.items()
            if self.backends.get(name, backend).get("methods") != backend["methods"]
        ]


class Briefing(BaseModel):
    """To a process that runs cases.

    Attributes:
        rank: Its place among the `neighbours` processes on its machine.
        machine: The machine's label, if any worker of the run is remote.
        folder: The folder that the user stands in.
        paths: For a worker in another folder, what to collect. Shipped suites are relative to the package's data.
    """

    version: str = __version__
    default_backends: list[str]
    known_failures: list[Entry]
    earlier: Earlier | None = None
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
    units: list[int] = []
    limited: dict[int, tuple[str, int]] = {}
