import pytest

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner
from conformance.executors.in_process import InProcess
from conformance.ops import registry


@pytest.fixture
def register(monkeypatch):
    """Add ops for one test."""
    monkeypatch.setattr(registry, "_loaded", {})

    def add(*ops):
        registry._loaded["test"] = list(ops)
        registry.all_ops.cache_clear()

    yield add
    registry.all_ops.cache_clear()


@pytest.fixture
def outcomes(monkeypatch):
    """What a backend's class comes to on each of an op's patterns, in this process."""

    def run(backend, op, patterns=None, **values):
        monkeypatch.setattr("conformance.executors.host.find_backend", lambda _: backend)
        runner = Runner(InProcess())
        infos = runner.pool.inspect(["tried"])
        cases = (make_case(op.name, pattern, **values) for pattern in patterns or op.patterns.keys() - {"huge"})
        return [runner.examine(task) for case in cases for task in tasks_of(case, infos)]

    return run
