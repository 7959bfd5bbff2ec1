"""A YAML file as plain data that remembers its lines, so that every mistake can be shown in place."""

import reprlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WithJsonSchema

from conformance.errors import InputError, suggest
from conformance.files import tree

MOST_BYTES = 16 << 20
_MOST_SHOWN = 200

Location = tuple[Hashable, ...]
_Model = TypeVar("_Model", bound=BaseModel)


def listed(value: Any) -> list[Any]:
    """A single value stands for a list of one."""
    return value if isinstance(value, list) else [value]


Text = Annotated[str, BeforeValidator(tree.as_text)]
Texts = Annotated[
    list[Text],
    BeforeValidator(listed),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}, "minItems": 1}),
]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, allow_inf_nan=False)


@dataclass
class Document:
    """Mistakes are gathered with `complain`, and raised together by `finish`."""

    path: Path
    root: tree.Node = field(default_factory=lambda: tree.Node(None, 1))
    mistakes: set[tuple[int, str]] = field(default_factory=set)

    @classmethod
    def read(cls, path: Path) -> "Document":
        try:
            with path.open("rb") as file:
                content = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        if len(content) > MOST_BYTES:
            raise InputError(f"{path}: it is larger than the limit of {MOST_BYTES >> 20} MiB")
        try:
            root, mistakes = tree.parse(tree.decode(content))
        except tree.Unreadable as unreadable:
            raise cls(path, mistakes=set(unreadable.mistakes)).error() from None
        return cls(path, root, set(mistakes))

    @property
    def data(self) -> Any:
        return self.root.value

    def line(self, location: Location) -> int:
        """The line of `location`, or of the nearest thing around it."""
        line, node = self.root.line, self.root
        for part in location:
            if part not in node.children:
                break
            line, node = node.children[part]
        return line

    def complain(self, location: Location, message: str) -> None:
        self.mistakes.add((self.line(location), message))

    def validate(self, model: type[_Model], data: Any, location: Location = ()) -> _Model | None:
        """`data` as `model`, after a complaint for each thing wrong with it.

        Keys that are wrong are left out, so that the rest can still be checked. None if too little is left.
        """
        if data is None and not location:
            self.complain((), "the file is empty")
            return None
        try:
            return model.model_validate(data)
        except ValidationError as error:
            details = error.errors()
        for detail in details:
            self.complain((*location, *detail["loc"]), _explain(detail, model))
        wrong = {part for detail in details for part in detail["loc"][:1]}
        if not isinstance(data, dict):
            return None
        try:
            return model.model_validate({key: value for key, value in data.items() if key not in wrong})
        except ValidationError:
            return None

    def entries(self, key: str, model: type[_Model]) -> Iterator[tuple[Location, _Model]]:
        """The usable items of the list under a top-level key."""
        found = self.data.get(key) if isinstance(self.data, dict) else None
        for index, raw in enumerate([] if found is None else listed(found)):
            location = (key, index) if isinstance(found, list) else (key,)
            if entry := self.validate(model, raw, location):
                yield location, entry

    def error(self) -> InputError:
        lines = [f"{self.path}:{line}: {text[:600]}" for line, text in sorted(self.mistakes)]
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = [f"{self.path}: and {len(lines) - _MOST_SHOWN} more mistakes"]
        return InputError("\n".join(lines))

    def finish(self) -> None:
        if self.mistakes:
            raise self.error()


def _explain(detail: Any, model: type[BaseModel]) -> str:
    key = next((part for part in reversed(detail["loc"]) if isinstance(part, str)), "this")
    given = "nothing" if detail["input"] is None else reprlib.repr(detail["input"])
    if detail["input"] is None and detail["type"] != "extra_forbidden" and detail["loc"][-1:] == (key,):
        return f"{key} is empty"
    match detail["type"]:
        case "extra_forbidden":
            return f"there is no key {key!r}; {suggest(key, _owner(model, detail['loc'][:-1]).model_fields)}"
        case "missing":
            return f"{key!r} is missing"
        case "model_type" | "dict_type":
            return f"{key} must be a mapping of keys to values, not {given}"
        case "too_short" | "string_too_short":
            return f"{key} is empty"
        case "value_error":
            return str(detail["ctx"]["error"])
    return f"{key} {detail['msg'].removeprefix('Input ')}, not {given}"


def _owner(model: type[BaseModel], location: Location) -> type[BaseModel]:
    """The model that `location` leads to inside `model`."""
    for part in location:
        annotation = model.model_fields[str(part)].annotation
        kinds = (kind for kind in (annotation, *get_args(annotation)) if isinstance(kind, type))
        model = next(kind for kind in kinds if issubclass(kind, BaseModel))
    return model
