"""A YAML file as plain data that remembers its lines, so that every mistake can be shown in place."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from conformance.errors import InputError, suggest

Location = tuple[Hashable, ...]
_Model = TypeVar("_Model", bound=BaseModel)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Document:
    """Mistakes are gathered with `complain`, and raised together by `finish`."""

    path: Path
    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    mistakes: list[tuple[int, str]] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Document":
        document = cls(path)
        try:
            loader = _Loader(path.read_bytes())
            root = loader.get_single_node()
            if root is not None:
                document._note_lines(root, ())
                document.data = loader.construct_document(root)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            raise InputError(
                f"{path}:{error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
            ) from None
        except yaml.YAMLError as error:
            raise InputError(f"{path}: {error}") from None
        return document

    def _note_lines(self, node: yaml.Node, location: Location) -> None:
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._note_lines(item, (*location, index))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                inner, line = (*location, str(key.value)), key.start_mark.line + 1
                if inner in self.lines:
                    self.mistakes.append((line, f"{key.value!r} is given twice; first on line {self.lines[inner]}"))
                self.lines[inner] = line
                self._note_lines(value, inner)

    def line(self, location: Location) -> int:
        """The line of `location`, or of the nearest thing around it."""
        known = (location[:length] for length in range(len(location), -1, -1))
        return next((self.lines[outer] for outer in known if outer in self.lines), 1)

    def complain(self, location: Location, message: str) -> None:
        self.mistakes.append((self.line(location), message))

    def validate(self, model: type[_Model], data: Any, location: Location = ()) -> _Model | None:
        """`data` as `model`, or None after a complaint for each thing wrong with it."""
        try:
            return model.model_validate(data)
        except ValidationError as error:
            for detail in error.errors():
                self.complain((*location, *detail["loc"]), _explain(detail, model.model_fields))
            return None

    def finish(self) -> None:
        if self.mistakes:
            raise InputError("\n".join(f"{self.path}:{line}: {text}" for line, text in sorted(set(self.mistakes))))


def _explain(detail: Any, keys: Iterable[str]) -> str:
    key = next((part for part in reversed(detail["loc"]) if isinstance(part, str)), "this")
    match detail["type"]:
        case "extra_forbidden":
            return f"there is no key {key!r}; {suggest(key, keys)}"
        case "missing":
            return f"{key!r} is missing"
        case "model_type" | "dict_type":
            return f"{key} must be a mapping of keys to values"
        case "value_error":
            return str(detail["ctx"]["error"])
    return f"{key}: {detail['msg'].lower()}, not {detail['input']!r}"
