"""Folders that are made once and kept on disk: tiny checkpoints and reference runs."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from conformance.errors import InputError

_MANIFEST = ".manifest"


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quant-conformance"
    return Path(os.environ.get("CONFORMANCE_CACHE") or usual).absolute()


def cached_folder(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills. Of concurrent runs one builds it, and a damaged one is built again."""
    folder = cache_root() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:20]
    if _is_intact(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.with_suffix(".lock").touch()
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; set CONFORMANCE_CACHE to a writable folder") from None
    with FileLock(folder.with_suffix(".lock")):
        if not _is_intact(folder):
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch) / "draft"
                draft.mkdir()
                build(draft)
                (draft / _MANIFEST).write_text(json.dumps(_digests(draft)))
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
    return folder


def _digests(folder: Path) -> dict[str, str]:
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != _MANIFEST)
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def _is_intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _MANIFEST).read_bytes()) == _digests(folder))
    except (OSError, ValueError):
        return False


def fingerprint(path: Path) -> list[tuple[str, int, int]]:
    """Changes when a file, or any file in a folder, does."""
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


@cache
def source_digest(*patterns: str) -> str:
    """Changes with those files of this package, so that no release uses what another has made."""
    package = Path(__file__).parents[1]
    files = sorted(file for pattern in patterns for file in package.glob(pattern) if file.is_file())
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def versions(packages: Iterable[str]) -> list[str]:
    return [metadata.version(package) for package in packages]
