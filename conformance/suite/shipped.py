"""The suites that come with the package. In a checkout, the checkout's files win."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib import resources
from pathlib import Path

from conformance.errors import InputError
from conformance.suite.case import Case
from conformance.suite.document import Document
from conformance.suite.loader import add_case, load_suite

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
    """The cases of all profiles in `paths`, or in the shipped suites if there are none."""
    cases: dict[str, Case] = {}
    mistakes = []
    for file in list(suite_files(paths)) or shipped_files():
        try:
            for case in load_suite(file):
                add_case(cases, case)
        except InputError as error:
            mistakes.append(str(error))
    if mistakes:
        raise InputError("\n".join(mistakes))
    return list(cases.values())
