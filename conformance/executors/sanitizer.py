"""Workers under NVIDIA's compute-sanitizer, and what it reports of them."""

import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from conformance.errors import InputError, suggest
from conformance.executors.pool import Pool
from conformance.executors.process import ForkServer

PROGRAM = "compute-sanitizer"
# The padding keeps a read past one allocation out of the next, and the context outlives a fault.
_FLAGS = {
    "memcheck": ["--padding=4096", "--destroy-on-device-error=kernel", "--report-api-errors=no"],
    "racecheck": ["--racecheck-report=analysis"],
}
TOOLS = tuple(_FLAGS)
# A kernel with a planted fault. Its report shows that the tool is watching, and that all before it are in.
MARKER = "conformance_marker"
_MARKER_SECONDS, _MOST_LINES = 20.0, 12
_PREFIX = re.compile(r"^=+ ?", re.MULTILINE)
_PLACE = re.compile(
    r"(?:(?:^\s*|access )at|Device Frame:) (?:0x\w+ in )?"
    r"(?P<function>.+?)(?:\+0x\w+)?(?: in (?P<line>\S+:\d+))?(?: \[.*)?$"
)


def find_program() -> str:
    if not (found := shutil.which(PROGRAM)):
        raise InputError(f"--sanitize needs {PROGRAM}, which is not on PATH; it comes with NVIDIA's CUDA toolkit")
    return found


@dataclass(frozen=True)
class Report:
    """One finding. `what` is its kind and `where` its kernel and line, which is the same in every case."""

    what: str
    where: str
    text: str

    @classmethod
    def parse(cls, text: str) -> "Report | None":
        """None for a paragraph that names no place in a kernel."""
        lines = text.strip().splitlines()
        places = [found for line in lines if (found := _PLACE.search(line))]
        if not places:
            return None
        is_race = "Race reported" in lines[0]
        what = "a race in shared memory" if is_race else re.sub(r" of size .*|^(Error|Warning): ", "", lines[0])
        # A race has two sides. Other places are a stack, whose last frame is the kernel.
        sides = dict.fromkeys(Path(each["line"]).name for each in places[: 2 if is_race else 1] if each["line"])
        kernel = _plain_name(places[0 if is_race else -1]["function"])
        where = f"{kernel}, at {' and '.join(sides)}" if sides else kernel
        return cls(what[:1].lower() + what[1:], where, "\n".join(line[:300] for line in lines[:_MOST_LINES]))


def _plain_name(function: str) -> str:
    """Without its type, its namespaces, and the arguments of its template and its call; for a lambda, its home's."""
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", function)) != function:
        function = shorter
    return re.split(r"::|\s", function.partition("::[lambda")[0].strip().removesuffix(" const"))[-1]


class SanitizedPool(Pool):
    """Each of torch's tensors is an allocation of its own there, so the tool knows where it ends."""

    _ENVIRONMENT: ClassVar[Mapping[str, str]] = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    def __init__(self, tool: str, like: Pool) -> None:
        if tool not in TOOLS:
            raise InputError(f"--sanitize cannot be {tool!r}; {suggest(tool, TOOLS)}")
        self.tool, self._program = tool, find_program()
        self._folder, self._read = tempfile.TemporaryDirectory(prefix="conformance-"), dict[Path, int]()
        super().__init__(like.threads, like.max_alive, like.rank, like.start_seconds)
        self.machine, self._adopted, self._infos = like.machine, like._adopted, like._infos

    def _new_server(self, env: Mapping[str, str] = {}) -> ForkServer:
        log = Path(self._folder.name, f"{len(self._read)}.log")
        self._read[log] = 0
        flags = [f"--tool={self.tool}", "--target-processes=all", "--print-limit=0", "--show-backtrace=device"]
        return ForkServer(
            {**env, **self._ENVIRONMENT}, [self._program, *flags, *_FLAGS[self.tool], f"--log-file={log}"]
        )

    def reports(self, *, marked: bool) -> list[Report]:
        """The new ones, each kind and place once. If a worker has `marked` their end, that is waited for."""
        text, deadline = self._new_text(), time.monotonic() + _MARKER_SECONDS
        while marked and MARKER not in text:
            if time.monotonic() > deadline:
                raise InputError(f"{PROGRAM} does not watch this GPU; it printed: {text.strip()[-500:] or 'nothing'}")
            time.sleep(0.002)
            text += self._new_text()
        found = filter(None, (Report.parse(each) for each in re.split(r"\n\s*\n", text) if MARKER not in each))
        return list({(report.what, report.where): report for report in reversed(list(found))}.values())[::-1]

    def _new_text(self) -> str:
        """Whole paragraphs. The tool ends each with an empty line."""
        texts = []
        for log, start in self._read.items():
            if log.exists():
                with log.open("rb") as file:
                    file.seek(start)
                    new = file.read()
                end = max(
                    (found.end() for found in re.finditer(rb"(?m)^=+ ?\n|Error: .*not supported.*\n", new)), default=0
                )
                self._read[log] += end
                texts.append(_PREFIX.sub("", new[:end].decode(errors="replace")))
        return "".join(texts)

    def close(self) -> None:
        with self._folder:
            super().close()
