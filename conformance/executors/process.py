"""The harness's end of the fork server and of one worker."""

import contextlib
import os
import re
import select
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal

from conformance.errors import InputError
from conformance.executors import channel
from conformance.executors.launching import launch, log_file, server_environment
from conformance.op import Reply

_LOG_READ_BYTES, _LOG_SHOWN, _FRAMES_SHOWN = 1 << 15, 2000, 6
_EXIT_SECONDS, _IMPORT_SECONDS = 5.0, 600.0
_SOCKET_BYTES = 1 << 22
# The lines of a fatal error's dump that are about the harness.
_NOISE = re.compile(
    r'^(  File "(<frozen .*|<string>|.*/conformance/executors/\w+\.py)".*|Extension modules: .*|)(\n|\Z)', re.MULTILINE
)
# A library's backtrace, as glibc, gdb or torch prints it, would push out the reason that stands before it.
_NATIVE_FRAME = r"(?:.*\[0x[0-9a-f]+\]|(?:frame )?#\d+:? .*)\n"
_NATIVE_STACK = re.compile(rf"^((?:{_NATIVE_FRAME}){{{_FRAMES_SHOWN}}})(?:{_NATIVE_FRAME})+", re.MULTILINE)


class WorkerLost(Exception):
    """The worker died or hung. `cause` says how, and `output` is the end of what it printed."""

    def __init__(self, status: Literal["crashed", "timeout"], cause: str, output: str = "") -> None:
        super().__init__(status, cause, output)
        self.status, self.cause, self.output = status, cause, output


def ends_series(succeeded: bool, value: Any) -> bool:
    """Whether a worker drops the rest of the requests that were posted with this one."""
    return not succeeded or (isinstance(value, Reply) and bool(value.faults))


class ForkServer:
    """Starts importing torch at once, in the background, with `env` added to its environment, under a `launcher`."""

    def __init__(self, env: Mapping[str, str] | None = None, launcher: Sequence[str] = ()) -> None:
        self._environment, self._launcher = server_environment(env or {}), launcher
        self._launch()

    def _launch(self) -> None:
        self._server, self._has_workers = launch(self._environment, self._launcher), False

    def fork(self) -> "Worker":
        """A new worker. A server that was killed is replaced; one that cannot start raises `InputError`."""
        worker = self._try_fork()
        if worker is None and self._has_workers:
            self.close()
            self._launch()
            worker = self._try_fork()
        if worker is None:
            raise InputError(f"no worker can be started; its process printed:\n{_tail(self._server.log) or 'nothing'}")
        self._has_workers = True
        return worker

    def _try_fork(self) -> "Worker | None":
        ours, theirs = socket.socketpair()
        status, status_end = os.pipe()
        log = log_file()
        with theirs, contextlib.suppress(OSError):
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            socket.send_fds(self._server.control, [b"w"], [theirs.fileno(), status_end, log.fileno()])
        os.close(status_end)
        worker = Worker(ours, status, log)
        if worker.pid is None:
            worker.close()
            return None
        return worker

    def close(self) -> None:
        self._server.control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.process.wait(_EXIT_SECONDS if self._has_workers else 0)
        self._server.kill()


class Worker:
    """A process that answers the requests of `Host`.

    Attributes:
        unanswered: How many of the posted requests are yet to be collected.
        lingers: It has a core to spare, so both ends stay awake between messages.
    """

    def __init__(self, connection: socket.socket, status: int, log: IO[bytes]) -> None:
        connection.setblocking(False)
        self._connection, self._status, self._log = connection, status, log
        self.unanswered, self.lingers = 0, False
        self.pid = self._read_number(_IMPORT_SECONDS)

    @property
    def busy(self) -> bool:
        """A request was left without an answer, so no other can be made."""
        return self.unanswered > 0

    def request(self, name: str, *arguments: Any, timeout: float | None = None) -> Any:
        """What the host's method returns or raises; `WorkerLost` if it does neither within `timeout`."""
        self.post(name, [arguments], timeout)
        return self.collect(timeout)[0]

    def post(self, name: str, series: Sequence[tuple[Any, ...]], timeout: float | None = None) -> None:
        """Have it call one method on each of these arguments in turn, while this process does something else."""
        self.unanswered = len(series)
        try:
            channel.send(self._connection, (name, series, self.lingers), self._waiter(timeout))
        except (EOFError, OSError):
            raise self._crash() from None

    def collect(self, timeout: float | None = None) -> tuple[Any, float]:
        """The next answer, and the seconds that the worker took for it."""
        try:
            if self.lingers:
                channel.linger(self._connection)
            succeeded, value, seconds = channel.receive(self._connection, self._waiter(timeout))
        except (EOFError, OSError):
            raise self._crash() from None
        self.unanswered = 0 if ends_series(succeeded, value) else self.unanswered - 1
        if not succeeded:
            raise value
        return value, seconds

    def _waiter(self, timeout: float | None) -> channel.Wait:
        deadline = None if timeout is None else time.monotonic() + timeout

        def wait(to_write: bool) -> None:
            poll = select.poll()
            poll.register(self._connection, select.POLLOUT if to_write else select.POLLIN)
            poll.register(self._status, select.POLLIN)
            ready = dict(poll.poll(None if deadline is None else max(deadline - time.monotonic(), 0) * 1000))
            if not ready:
                raise WorkerLost("timeout", f"gave no answer within {timeout:g} s", self._output_of_hang())
            if self._connection.fileno() not in ready:
                raise EOFError

        return wait

    def _crash(self) -> WorkerLost:
        return WorkerLost("crashed", _describe_exit(self._read_number(_EXIT_SECONDS)), self.output())

    @property
    def alive(self) -> bool:
        return not _readable(self._status, 0)

    def output(self) -> str:
        """The end of what the worker has printed."""
        return _tail(self._log)

    def forget_output(self) -> None:
        """So that a crash shows what its own case printed, and a talkative backend fills no disk."""
        os.ftruncate(self._log.fileno(), 0)

    def _output_of_hang(self) -> str:
        """Its output, with the stack that it prints as the signal ends it."""
        self._signal(signal.SIGALRM, 0.5)
        return self.output()

    def kill(self) -> None:
        """End the worker and all that it started, and wait until it is gone."""
        self._signal(signal.SIGKILL, _EXIT_SECONDS)

    def _signal(self, number: int, seconds: float) -> None:
        if self.pid is not None and self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
            _readable(self._status, seconds)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._log.close()
        os.close(self._status)

    def _read_number(self, timeout: float) -> int | None:
        packed = os.read(self._status, 8) if _readable(self._status, timeout) else b""
        return int(struct.unpack("q", packed)[0]) if packed else None


def _readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _tail(log: IO[bytes]) -> str:
    start = max(os.fstat(log.fileno()).st_size - _LOG_READ_BYTES, 0)
    text = _NOISE.sub("", os.pread(log.fileno(), _LOG_READ_BYTES, start).decode(errors="replace"))
    text = _NATIVE_STACK.sub(r"\1", text)
    printed, heading, stack = text.rpartition("Stack (most recent call first):\n")
    if not heading:
        return text[-_LOG_SHOWN:].strip()
    frames = stack.splitlines()[:_FRAMES_SHOWN]
    return (printed[-_LOG_SHOWN:] + (heading + "\n".join(frames) if frames else "")).strip()


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" + (", perhaps out of memory" if -code == signal.SIGKILL else "")
