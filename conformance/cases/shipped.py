"""The suites and known failures that come with the package. In a checkout, the checkout's files win."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from importlib import resources
from pathlib import Path

from conformance.backends import BUILT_IN
from conformance.cases.case import Case
from conformance.cases.claims import BackendInfo
from conformance.cases.suites import EXTENSIONS, Suite, add_case, read_suite
from conformance.errors import InputError
from conformance.files.document import Document
from conformance.files.known_failures.files import Entry, matches_any, read_known_failures

SUFFIXES = (".yaml", ".yml")


@cache
def data_root() -> Path:
    """The folder that holds `suites.yaml`, `suites/` and `known_failures/`."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / "suites.yaml").exists() and (checkout / "pyproject.toml").exists():
        return checkout
    return Path(str(resources.files("conformance") / "data"))


def edition() -> int:
    """The edition of the shipped suites."""
    return int(Document.read(data_root() / "suites.yaml").data["edition"])


def shipped_files() -> list[Path]:
    """The suite files that `suites.yaml` lists."""
    index = Document.read(data_root() / "suites.yaml").data
    return [data_root() / file for files in index["suites"].values() for file in files]


def is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(data_root() / "suites")


def read_shipped(path: Path, ops: Collection[str]) -> Suite:
    """At least what a shipped file has of some ops. It holds no mistakes, so the rest need not be read."""
    content = path.read_bytes()
    return read_suite(path, ops) if any(name.encode() in content for name in (*ops, EXTENSIONS)) else Suite([], [])


def suite_files(paths: Iterable[Path]) -> Iterator[Path]:
    """The files that `paths` name, the YAML files in the folders that they name, and those of the index."""
    for path in paths:
        if path.is_dir():
            if not (files := sorted(file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES)):
                raise InputError(f"{path}: there is no suite file in this folder")
            yield from files
        elif path.resolve() == data_root() / "suites.yaml":
            yield from shipped_files()
        else:
            yield path


def load_cases(paths: Iterable[Path] = ()) -> list[Case]:
    """Those of `read_suites` that hang on no method."""
    return read_suites(paths).cases


def read_suites(paths: Iterable[Path] = ()) -> Suite:
    """All that is in `paths`, or in the shipped suites if there are none."""
    cases: dict[str, Case] = {}
    fits, mistakes = [], []
    for file in list(suite_files(paths)) or shipped_files():
        try:
            suite = read_suite(file)
            fits += suite.fits
            for case in suite.cases:
                add_case(cases, case)
        except InputError as error:
            mistakes.append(str(error))
    if mistakes:
        raise InputError("\n".join(mistakes))
    return Suite(list(cases.values()), fits)


def built_in_entries(backends: Iterable[BackendInfo]) -> list[Entry]:
    """The shipped lists of those backends that are built in. `quark.yaml` may also speak of `quark-cuda`."""
    names = [backend.name for backend in backends if backend.spec in (*BUILT_IN, *BUILT_IN.values())]
    files = sorted((data_root() / "known_failures").glob("*.yaml"))
    entries = []
    for file in files:
        if served := [name for name in names if file.stem in (name, name.partition("-")[0])]:
            for entry in read_known_failures(file, file.stem):
                own = [name for name in served if matches_any(name, entry.backends)]
                entries += [entry.model_copy(update={"backends": own, "built_in": True})] if own else []
    return entries
