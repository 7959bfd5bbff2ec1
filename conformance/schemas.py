"""JSON Schemas of the files that people write and programs read, made from the models that read them."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from conformance.cases import PROFILES
from conformance.cases.fitting import KINDS
from conformance.cases.suite_model import EntryModel, SuiteModel
from conformance.cases.suites import EXTENSIONS
from conformance.files.known_failures import files as known_failures
from conformance.files.results import Results
from conformance.op import Op
from conformance.op.signature import Param
from conformance.ops import all_ops

_Schema = dict[str, Any]
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
# To YAML 1.1, which some editors read, `1e-3` is a string.
_NUMBER = {"type": ["number", "string"], "pattern": r"^[0-9.][0-9._]*([eE][-+]?[0-9]+)?$"}


def _one_or_list(item: _Schema, least: int = 1) -> _Schema:
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": least}]}


def _values(param: Param) -> _Schema:
    """Choices are offered and not enforced, since each has several spellings."""
    kinds: dict[str, _Schema] = {
        "choice": {"type": "string", "examples": list(param.choices)},
        "flag": {"type": "boolean"},
        "text": {"type": ["string", "number", "object"]},
        "lengths": _one_or_list(_NUMBER),
    }
    value = kinds.get(param.kind, _NUMBER)
    return _one_or_list({"anyOf": [value, {"type": "null"}]} if param.default is None else value)


def _with_entries(file: type[BaseModel], key: str, entry: type[BaseModel], least: int) -> _Schema:
    schema, entries = file.model_json_schema(), entry.model_json_schema()
    schema["$defs"] = {**entries.pop("$defs", {}), "Entry": entries}
    schema["properties"][key] = _one_or_list({"$ref": "#/$defs/Entry"}, least)
    return _DIALECT | schema


def _rule(op: Op) -> _Schema:
    grid = {"$ref": f"#/$defs/{op.name}"}
    inputs = _one_or_list({"enum": list(op.patterns)})
    return {
        "if": {"properties": {"op": {"const": op.name}}, "required": ["op"]},
        "then": {"properties": {"grid": grid, "each": _one_or_list(grid), "inputs": inputs}},
    }


def suite_schema() -> _Schema:
    schema, ops = _with_entries(SuiteModel, "cases", EntryModel, 1), all_ops()
    definitions, entry = schema["$defs"], schema["$defs"]["Entry"]
    fields = entry["properties"]
    fields["op"] = _one_or_list({"enum": [*sorted(ops), EXTENSIONS]})
    fields["fit"] = _one_or_list({"enum": ["all", *KINDS]}) | {"description": fields["fit"]["description"]}
    fields["profile"]["enum"] = list(PROFILES)
    fields["grid"]["minProperties"] = 1
    fields["each"]["type"] = ["array", "object"]
    for name in ("atol", "rtol", "nmse"):
        fields[name] = _NUMBER | {"minimum": 0, "description": fields[name]["description"]}
    entry["allOf"] = [_rule(op) for _, op in sorted(ops.items())]
    for name, op in sorted(ops.items()):
        parameters = {key: _values(param) for key, param in op.parameters.items()}
        definitions[name] = {"type": "object", "properties": parameters, "additionalProperties": False}
    return schema


def known_failures_schema() -> _Schema:
    schema = _with_entries(known_failures.FileModel, "known_failures", known_failures.EntryModel, 0)
    schema["properties"]["known_failures"]["anyOf"].append({"type": "null"})
    return schema


def results_schema() -> _Schema:
    schema = Results.model_json_schema()
    schema["required"] = ["format", *schema["required"]]
    return _DIALECT | schema


SCHEMAS: dict[str, Callable[[], _Schema]] = {
    "suite": suite_schema,
    "known-failures": known_failures_schema,
    "results": results_schema,
}
