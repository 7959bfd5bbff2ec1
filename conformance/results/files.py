"""Read and write results files."""

import json
import os
import tempfile
from pathlib import Path

from pydantic import ValidationError

from conformance.errors import InputError
from conformance.results.model import FORMAT, Results


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` whole, or leave it as it was."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".conformance-") as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(content)
            os.replace(draft, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def dump_results(results: Results) -> bytes:
    """JSON with a line for each case."""
    head = json.dumps(results.model_dump(mode="json", exclude={"cases"}), indent=1).removesuffix("\n}")
    cases = ",\n".join(json.dumps(case.to_json()) for case in results.cases)
    return f'{head},\n "cases": [\n{cases}\n]}}\n'.encode()


def write_results(path: Path, results: Results) -> None:
    write_atomically(path, dump_results(results))


def parse_results(content: bytes, name: str) -> Results:
    try:
        data = json.loads(content)
        if isinstance(data, dict) and data.get("format") != FORMAT:
            raise InputError(f"{name}: results format {data.get('format')!r} is not known; this release reads {FORMAT}")
        return Results.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{name}: not a results file: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name}: damaged or truncated: {error}") from None


def read_results(path: Path) -> Results:
    try:
        return parse_results(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
