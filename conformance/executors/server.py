"""The fork server. It imports torch and never uses it, so a worker forked from it starts in milliseconds.

Each request brings three descriptors: the worker's connection, a pipe for its pid and exit status,
and a file for its output. The server ends, and kills its workers, when the harness's socket closes.
"""

import contextlib
import faulthandler
import gc
import os
import select
import signal
import socket
import struct
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from conformance.api import Unavailable
from conformance.cases import Declined
from conformance.errors import InputError
from conformance.executors import channel
from conformance.executors.devices import sticky_error
from conformance.executors.host import Host
from conformance.executors.libc import die_with_parent
from conformance.executors.process import WorkerLost, ends_series
from conformance.op import Refuted
from conformance.ops import all_ops

_TRIM_SECONDS, _MOST_LOG_BYTES, _KEPT_LOG_BYTES = 0.05, 1 << 20, 1 << 15


def serve(control: socket.socket) -> None:
    all_ops()
    gc.freeze()  # a collection in a worker would otherwise copy every page that it shares with this process
    gc.enable()
    wake, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup.fileno())
    statuses: dict[int, int] = {}
    logs: dict[int, int] = {}
    try:
        while True:
            ready = select.select([control, wake], [], [], _TRIM_SECONDS)[0]
            for log in logs.values():
                _trim(log)
            if wake in ready:
                wake.recv(4096)
                _report_exits(statuses)
                for pid in logs.keys() - statuses.keys():
                    os.close(logs.pop(pid))
            if control in ready:
                message, descriptors, _, _ = socket.recv_fds(control, 1, 3)
                if not message:
                    return
                connection, status, log = descriptors
                if (pid := os.fork()) == 0:
                    inherited = [control.detach(), wake.detach(), wakeup.detach(), status, *statuses.values()]
                    _become_worker(connection, log, [*inherited, *logs.values()])
                statuses[pid], logs[pid] = status, log
                _send(status, pid)
                os.close(connection)
    finally:
        for pid in statuses:
            _kill_group(pid)


def _trim(log: int) -> None:
    """Keep only the end of a long output, so that a kernel which hangs and prints fills no disk."""
    if (size := os.fstat(log).st_size) > _MOST_LOG_BYTES:
        end = os.pread(log, _KEPT_LOG_BYTES, size - _KEPT_LOG_BYTES)
        os.ftruncate(log, 0)
        os.write(log, end)


def _send(descriptor: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(descriptor, struct.pack("q", number))


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _report_exits(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _kill_group(pid)
            _send(statuses[pid], os.waitstatus_to_exitcode(status))
            os.close(statuses.pop(pid))


def _become_worker(descriptor: int, log: int, others: list[int]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        die_with_parent()
        with contextlib.suppress(OSError):  # when memory runs out, Linux is to kill a worker and not the harness
            Path("/proc/self/oom_score_adj").write_text("1000")
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in others:
            os.close(other)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.set_inheritable(descriptor, False)
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
        _answer_requests(socket.socket(fileno=descriptor))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _answer_requests(connection: socket.socket) -> None:
    host, pid = Host(), os.getpid()
    with contextlib.suppress(EOFError):
        while True:
            name, arguments, lingers = channel.receive(connection)
            for each in arguments:
                started = time.monotonic()
                succeeded, value = _answer(host, name, each)
                if os.getpid() != pid:  # the backend forked, and its child came back here
                    return
                channel.send(connection, (succeeded, value, time.monotonic() - started))
                if ends_series(succeeded, value):
                    break
            if lingers:
                channel.linger(connection)


def _answer(host: Host, name: str, arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    error: Exception
    try:
        return True, getattr(host, name)(*arguments)
    except (Unavailable, InputError, Declined) as refusal:
        return False, refusal
    except Refuted as refuted:
        error, evidence = refuted, refuted.detail
    except KeyboardInterrupt:
        error, evidence = Refuted("exception", "raises KeyboardInterrupt"), ""
    except Exception as fault:
        error, evidence = RuntimeError(f"in the worker:\n{traceback.format_exc()}"), f"{type(fault).__name__}: {fault}"
    if lost := sticky_error(evidence):
        return False, WorkerLost("crashed", f"lost its device: {lost}", evidence)
    return False, error


def main() -> NoReturn:
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
