"""Read and write results files. One whose name ends in `.gz` is compressed."""

import contextlib
import gzip
import io
import json
import os
import secrets
import shutil
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from conformance.errors import InputError
from conformance.files.results.model import FORMAT, CaseResult, Key, Results

MOST_BYTES = 1 << 30
TAIL = b"\n]}\n"
_GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """A name to write under, and the file that it is to replace. What the system refuses becomes an `InputError`."""
    try:
        target = Path(os.path.realpath(path))
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        if blocking := next((folder for folder in target.parents if folder.is_file()), None):
            raise InputError(f"cannot write {path}: {blocking} is not a folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".conformance-{secrets.token_hex(6)}")
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Raise `InputError` now if `write_atomically` is sure to later. An earlier file is not touched."""
    with _draft(path) as (draft, _):
        draft.write_bytes(b"\n")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` whole, or leave it as it was."""
    with _draft(path) as (draft, target):
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)


def dump_case(case: CaseResult) -> bytes:
    return json.dumps(case.to_json()).encode()


def dump_opening(results: Results, lines: Iterable[bytes]) -> bytes:
    """A file but for its `TAIL`, with `lines` as its cases."""
    head = json.dumps(
        results.model_dump(mode="json", exclude={"cases"} if results.diagnoses else {"cases", "diagnoses"}), indent=1
    ).removesuffix("\n}")
    return f'{head},\n "cases": [\n'.encode() + b",\n".join(lines)


def dump_results(results: Results) -> bytes:
    """JSON with a line for each case."""
    return dump_opening(results, map(dump_case, results.cases)) + TAIL


def encoded(path: Path, content: bytes) -> bytes:
    """`content` as the file's name asks for it. Pieces that were encoded apart can be joined."""
    return gzip.compress(content, mtime=0) if path.suffix.lower() == ".gz" else content


def write_results(path: Path, results: Results) -> None:
    write_atomically(path, encoded(path, dump_results(results)))


def parse_results(content: bytes, name: str) -> Results:
    with as_input_errors(name):
        results = validated(json.loads(unpacked(content, name)), name)
    check_distinct((case.key for case in results.cases), name)
    return results


def validated(data: object, name: str) -> Results:
    if not (isinstance(data, dict) and "format" in data):
        raise InputError(f"{name}: not a results file: it states no format")
    if data["format"] != FORMAT:
        raise InputError(f"{name}: results format {data['format']!r:.40} is not known; this release reads {FORMAT}")
    return Results.model_validate(data)


@contextlib.contextmanager
def as_input_errors(name: str) -> Iterator[None]:
    """Around the parsing of a file."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{name}: not a results file: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except InputError:
        raise
    except (ValueError, RecursionError, EOFError, OSError, zlib.error) as error:
        raise InputError(f"{name}: damaged or truncated: {error}") from None


def check_distinct(keys: Iterable[Key], name: str) -> None:
    for (case_id, backend, _), count in Counter(keys).most_common(1):
        if count > 1:
            raise InputError(f"{name}: inconsistent: it holds {count} results of {case_id} on {backend}")


def unpacked(content: bytes, name: str) -> bytes:
    if not content.startswith(_GZIP):
        return content
    size = 0
    with gzip.open(io.BytesIO(content)) as file:
        while piece := file.read(1 << 22):  # measured first, so that a refusal takes no memory
            size += len(piece)
            _check_size(size, name)
        file.seek(0)
        return file.read()


def _check_size(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{name}: it is larger than the limit of {MOST_BYTES >> 20} MiB")


def read_content(path: Path) -> bytes:
    try:
        _check_size(path.stat().st_size, str(path))
        with path.open("rb") as file:
            pieces, size = [], 0
            while piece := file.read(1 << 24):  # a pipe states no size
                size += len(piece)
                _check_size(size, str(path))
                pieces.append(piece)
        return b"".join(pieces)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_results(path: Path) -> Results:
    return parse_results(read_content(path), str(path))
