"""A user's Python file or module, and what to say when their code raises."""

import contextlib
import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from conformance.errors import InputError

_PACKAGE = Path(__file__).parents[1]
_HARNESS = (str(_PACKAGE / "executors"), str(_PACKAGE / "files"), str(_PACKAGE / "ops" / "registry.py"))


def absolute(place: str) -> str:
    """A file by its whole path, so that it is found from any folder; a module as it is."""
    return str(Path(place).expanduser().resolve()) if place.endswith(".py") else place


def import_place(place: str) -> ModuleType:
    """`path/to/file.py`, or a module's name."""
    return _import_file(Path(absolute(place))) if place.endswith(".py") else _import_module(place)


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name!r}") from None
        raise


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    name = f"conformance_backend_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.path.append(str(path.parent))  # so that it can import the files beside it
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def explain_failure(error: BaseException) -> str:
    """Why a module could not be loaded."""
    return str(error) if isinstance(error, InputError) else f"cannot be imported: {summary(error)}\n{frames(error)}"


def summary(error: BaseException) -> str:
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    return text[:1000].removesuffix(": ").encode(errors="replace").decode()


def frames(error: BaseException) -> str:
    """The innermost frames of a traceback that are not the harness's."""
    hidden = (*_HARNESS, contextlib.__file__, "<frozen")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(hidden)]
    return "".join(traceback.format_list(own[-4:])).rstrip()
