"""The harness's end of the fork server and of one worker."""

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import Any, Literal

_LOG_TAIL_BYTES = 2000
_EXIT_SECONDS = 5.0


class WorkerLost(Exception):
    """The worker died or hung. `cause` says how, and `output` is the end of what it printed."""

    def __init__(self, status: Literal["crashed", "timeout"], cause: str, output: str = "") -> None:
        super().__init__(status, cause, output)
        self.status, self.cause, self.output = status, cause, output


class ForkServer:
    """Starts importing torch at once, in the background."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        # An idle worker's threads must sleep, not spin: the harness needs their cores between calls.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4", **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        command = [sys.executable, "-P", "-m", "conformance.worker.server", str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )

    def fork(self) -> "Worker":
        ours, theirs = socket.socketpair()
        status, status_end = os.pipe()
        log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - the worker owns it
        with theirs:
            socket.send_fds(self._control, [b"w"], [theirs.fileno(), status_end, log.fileno()])
        os.close(status_end)
        return Worker(Connection(ours.detach()), status, log)

    def close(self) -> None:
        self._control.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


class Worker:
    """A process that answers the requests of `Host`."""

    def __init__(self, connection: Connection, status: int, log: Any) -> None:
        self._connection, self._status, self._log = connection, status, log
        pid = self._read_number(None)
        if pid is None:
            raise RuntimeError("the fork server ended; `python -m conformance.worker.server` shows why")
        self.pid = pid

    def request(self, name: str, *arguments: Any, timeout: float | None = None) -> Any:
        """What the host's method returns or raises; `WorkerLost` if it does neither within `timeout`."""
        try:
            self._connection.send((name, arguments))
            ready = select.select([self._connection, self._status], [], [], timeout)[0]
            if not ready:
                raise WorkerLost("timeout", "gave no answer in time", self.output())
            if self._connection not in ready:
                raise EOFError
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerLost("crashed", _describe_exit(self._read_number(_EXIT_SECONDS)), self.output()) from None
        if not succeeded:
            raise value
        return value

    @property
    def alive(self) -> bool:
        return not select.select([self._status], [], [], 0)[0]

    def output(self) -> str:
        """The end of what the worker has printed."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(size - _LOG_TAIL_BYTES, 0))
        return tail.decode(errors="replace").strip()

    def kill(self) -> None:
        """End the worker and all that it started, and wait until it is gone."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._read_number(_EXIT_SECONDS)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._log.close()
        os.close(self._status)

    def _read_number(self, timeout: float | None) -> int | None:
        packed = os.read(self._status, 8) if select.select([self._status], [], [], timeout)[0] else b""
        return int(struct.unpack("q", packed)[0]) if packed else None


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name}" + (
        ", perhaps out of memory" if -code == signal.SIGKILL else ""
    )
