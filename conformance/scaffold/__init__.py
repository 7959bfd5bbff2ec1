"""The package that `conformance new-backend` writes."""

import re
from importlib import resources
from pathlib import Path

import jinja2

from conformance.api import API_VERSION
from conformance.backends import BUILT_IN
from conformance.errors import InputError
from conformance.files.results import write_atomically

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_MOST_CHARACTERS = 40
_TEMPLATES = {
    "README.md": "README.md",
    "pyproject.toml": "pyproject.toml",
    "src/{package}/__init__.py": "backend.py",
    "known_failures.yaml": "known_failures.yaml",
    ".github/workflows/conformance.yml": "workflow.yml",
    ".gitignore": "gitignore",
}


def write_backend_package(name: str, folder: Path) -> list[Path]:
    """Write a package for the backend `name` into `folder`, and give its files. Nothing is overwritten."""
    if not _NAME.fullmatch(name) or len(name) > _MOST_CHARACTERS:
        raise InputError(
            f"{name!r} cannot name a backend: use up to {_MOST_CHARACTERS} letters, digits, - and _, "
            "starting with a letter, as in acme-npu"
        )
    if name.lower() in BUILT_IN:
        raise InputError(f"{name} is a built-in backend; choose another name")
    words = re.split("[-_]", name)
    names = {
        "name": name,
        "package": "_".join([*words, "backend"]).lower(),
        "class_name": "".join(word[0].upper() + word[1:] for word in words) + "Backend",
        "api": API_VERSION,
    }
    templates = {folder / path.format(**names): template for path, template in _TEMPLATES.items()}
    for path in templates:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists, so nothing was written; choose another folder with --out")
    # GitHub's workflows have their own use for double braces.
    environment = jinja2.Environment(
        variable_start_string="<<",
        variable_end_string=">>",
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    for path, template in templates.items():
        source = (resources.files(__name__) / "templates" / f"{template}.jinja").read_text(encoding="utf-8")
        write_atomically(path, environment.from_string(source).render(names).encode())
    return list(templates)
