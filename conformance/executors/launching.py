"""Starting the fork server's process. This module loads nothing heavy, so a command can do that before all else."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

# torch imports sooner without the garbage collector.
_SERVER = "import gc; gc.disable(); from conformance.executors.server import main; main()"
# An idle worker's threads must sleep, not spin: the harness needs their cores between calls.
_SLEEPING_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
# At real models' shapes, small pages take longer to fault in than to fill.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Launched:
    """A fork server, which imports torch in the background. It ends when `control` is closed."""

    def __init__(self, environment: Mapping[str, str], launcher: Sequence[str] = ()) -> None:
        self.environment, self.log = environment, log_file()
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-P", "-c", _SERVER, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                env=environment,
                start_new_session=True,
            )

    def kill(self) -> None:
        """With all that it has started."""
        self.control.close()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.log.close()


_early: list[Launched] = []


@contextlib.contextmanager
def early_launch() -> Iterator[None]:
    """The first server that is asked for meanwhile is under way from now on."""
    _early.append(Launched(server_environment({})))
    try:
        yield
    finally:
        while _early:
            _early.pop().kill()


def launch(environment: Mapping[str, str], launcher: Sequence[str]) -> Launched:
    """pytest's own variables do not count as a difference."""
    differing = {name for name, _ in _early[0].environment.items() ^ environment.items()} if _early else ()
    if _early and not launcher and all(name.startswith("PYTEST_") for name in differing):
        return _early.pop()
    return Launched(environment, launcher)


def server_environment(added: Mapping[str, str]) -> dict[str, str]:
    environment = {**_SLEEPING_THREADS, **_HUGE_PAGES, **os.environ, **added}
    folders = [added.get("PYTHONPATH"), *sys.path]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "PYTHONUNBUFFERED": "1"}


def log_file() -> IO[bytes]:
    log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - its process's owner closes it
    fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
    return log
