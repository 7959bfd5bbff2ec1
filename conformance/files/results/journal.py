"""A results file that grows as the run goes, and is a valid, incomplete run after every case."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from conformance.errors import InputError
from conformance.files.results.files import (
    TAIL,
    dump_case,
    dump_opening,
    encoded,
    parse_results,
    read_content,
    write_atomically,
)
from conformance.files.results.model import CaseResult, Key, Results


class Journal:
    """Each case is written over the file's closing brackets, with new ones behind it.

    Until the run ends, an earlier file is also kept as `NAME.earlier`. If the disk fills, that one is put back and
    the new results move to `NAME.partial`. After an `InputError` the journal writes nothing more.
    """

    def __init__(self, path: Path, finished: Iterable[CaseResult] = ()) -> None:
        self.path = path
        self._lines: dict[Key, bytes] = {case.key: dump_case(case) for case in finished}
        self._target = Path(os.path.realpath(path))
        self._earlier = self._target.with_name(f"{self._target.name}.earlier")
        self._is_new = not self._lines
        self._keeps_earlier = self._broken = False
        self._descriptor: int | None = None
        self._tail, self._end = encoded(path, TAIL), 0

    def keep(self, cases: Iterable[CaseResult]) -> None:
        """Take over cases of the earlier file, before the first `rewrite`."""
        self._lines |= {case.key: dump_case(case) for case in cases}

    def rewrite(self, head: Results) -> None:
        """Write the file afresh, with all of `head` but its cases."""
        self._head = head
        if self._broken:
            return
        if self._is_new:
            self._is_new = False
            with contextlib.suppress(OSError):  # there is no earlier file, or the file system has no links
                self._earlier.unlink(missing_ok=True)
                os.link(self._target, self._earlier)
                self._keeps_earlier = True
        opening = encoded(self.path, dump_opening(head, (self._lines[key] for key in sorted(self._lines))))
        try:
            write_atomically(self.path, opening + self._tail)
            self._close()
            self._descriptor, self._end = os.open(self._target, os.O_WRONLY), len(opening)
        except (InputError, OSError) as error:
            raise self._give_up(error) from None

    def add(self, key: Key, line: bytes) -> None:
        """`line` is the case as `dump_case` gives it. It takes the place of an earlier one with that key."""
        if key in self._lines:
            self._lines[key] = line
            self.rewrite(self._head)
            return
        piece = encoded(self.path, (b",\n" if self._lines else b"") + line)
        self._lines[key] = line
        if self._descriptor is None:
            return
        # Room is claimed first, with bytes that a reader skips, so that a full disk cannot tear the file.
        padding = b" " if self._tail == TAIL else b"\0"
        try:
            for offset, content in ((len(self._tail), padding * len(piece)), (0, piece + self._tail)):
                while content:
                    if not (written := os.pwrite(self._descriptor, content, self._end + offset)):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    offset, content = offset + written, content[written:]
        except OSError as error:
            raise self._give_up(error) from None
        self._end += len(piece)

    def finish(self, head: Results) -> None:
        self.rewrite(head)
        self._close()
        if not self._broken:
            with contextlib.suppress(OSError):
                self._earlier.unlink()

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _give_up(self, error: Exception) -> InputError:
        message = f"cannot write {self.path}: {error.strerror}" if isinstance(error, OSError) else str(error)
        self._broken = True
        self._close()
        with contextlib.suppress(OSError):
            if self._keeps_earlier and self._earlier.samefile(self._target):
                self._earlier.unlink()
            elif self._keeps_earlier:
                partial = self._target.rename(self._target.with_name(f"{self._target.name}.partial"))
                self._earlier.rename(self._target)
                message += f"; the earlier file is kept, and the cases finished so far are in {partial}"
        return InputError(message)


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Raises `InputError` if another run is writing `path`."""
    target = Path(os.path.realpath(path))
    lock = FileLock(target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is writing {path}; wait for it, or name another file") from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def read_to_resume(path: Path) -> Results:
    """Like `read_results`, but a last case that a kill or a power cut tore is dropped."""
    content = read_content(path)
    try:
        return parse_results(content, str(path))
    except InputError:
        whole, comma, _ = content.rpartition(b'},\n{"id"')
        with contextlib.suppress(InputError):
            if comma and not (results := parse_results(whole + b"}" + TAIL, str(path))).complete:
                return results
        raise
