"""Checkpoints to damage, and backends that run in the test's own process."""

import json
import shutil
from pathlib import Path

import pytest

from conformance.models import tiny
from conformance.models.tiny.model import Model
from conformance.references.checkpoint.tensors import folder_tensors


@pytest.fixture(scope="session")
def model_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("model_cache")


@pytest.fixture(autouse=True)
def own_cache(model_cache, monkeypatch):
    monkeypatch.setenv("CONFORMANCE_CACHE", str(model_cache))


@pytest.fixture
def copied(tmp_path):
    """A copy of a tiny checkpoint, after `change(tensors, config)` if that is given."""

    def copy(name, change=None):
        source, target = tiny.checkpoint(name), tmp_path / name
        if change is None:
            return shutil.copytree(source, target)
        tensors = {name: tensor.read() for name, tensor in folder_tensors(source).items()}
        model = Model(json.loads((source / "config.json").read_text()), tensors)
        change(model.tensors, model.config)
        model.save(target)
        return target

    return copy


@pytest.fixture(scope="session")
def judge():
    """Examine one case. A backend is a class of `kernel_backends.py`, or any spec."""
    from conformance.cases.claims import Declined
    from conformance.cases.inputs import build_problems
    from conformance.cases.suites import make_case
    from conformance.engine.foreground import Foreground
    from conformance.ops import get_op

    def examine(spec, op, path, **values):
        backend = Foreground(f"{Path(__file__).parent}/kernel_backends.py:{spec}" if spec[0].isupper() else spec)
        case = make_case(op, next(iter(get_op(op).patterns)), path=str(path), **values)
        methods, reason = backend.info.claiming(op, case.params)
        if not methods:
            raise Declined("unsupported", reason)
        return backend.examine(case, methods[0], build_problems(case, 0))

    return examine
