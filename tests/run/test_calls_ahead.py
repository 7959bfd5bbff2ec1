"""A worker makes a problem's calls before the first is judged. That changes neither the calls nor the verdict."""

import pytest

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner
from conformance.engine.session import Session

BACKENDS = """
import hashlib, os, time

class Logging(Good):
    def quantize(self, x, format, granularity):
        poison = torch.empty(1, dtype=torch.uint8).item()
        with open(os.path.join(os.path.dirname(__file__), "calls.log"), "a") as file:
            print(hashlib.sha256(x.numpy().tobytes()).hexdigest(), poison, x.storage_offset(), file=file)
        return quantize(x, format, granularity)

class WrongThenDead(Good):
    \"""With 5 rows its first call is wrong. Its second ends the process, once.\"""

    calls = 0
    end = staticmethod(os.abort)

    def quantize(self, x, format, granularity):
        q, scale = quantize(x, format, granularity)
        self.calls += len(x) == 5
        note = os.path.join(os.path.dirname(__file__), f"{type(self).__name__}.ended")
        if self.calls == 2 and not os.path.exists(note):
            open(note, "w").close()
            self.end()
        return q, scale * 2 if len(x) == 5 else scale

class WrongThenHung(WrongThenDead):
    end = staticmethod(lambda: time.sleep(60))

class DeadInTheRepeat(Good):
    def quantize(self, x, format, granularity):
        if len(x) == 5 and torch.empty(1, dtype=torch.uint8).item() != 0xFF:
            os.abort()
        return quantize(x, format, granularity)

class Slow(Good):
    def quantize(self, x, format, granularity):
        time.sleep(0.8 * (len(x) == 5))
        return quantize(x, format, granularity)
"""


@pytest.fixture(scope="module")
def run(module_project, pool):
    module_project.add_backends(BACKENDS)

    def run(name, seconds=60):
        """A pass, after which calls are made ahead; the case with 5 rows; and one more."""
        runner, backends = (
            Runner(pool, case_timeout=seconds),
            pool.inspect([f"{module_project.path}/backends.py:{name}"]),
        )
        cases = [make_case("fp8_quant", granularity="token", m=m, k=32) for m in (3, 5, 7)]
        return [runner.run(task) for case in cases for task in tasks_of(case, backends)]

    return run


def test_the_calls_are_those_that_are_made_one_by_one(run, module_project, monkeypatch):
    log, posted, call_ahead = module_project.path / "calls.log", [], Session.call_ahead
    monkeypatch.setattr(Session, "call_ahead", lambda self, calls: posted.append(len(calls)) or call_ahead(self, calls))
    assert [result.status for result in run("Logging")] == ["passed"] * 3
    ahead = log.read_text().splitlines()
    assert posted == [1, 5, 5]
    log.unlink()
    monkeypatch.setattr(Session, "can_call_ahead", False)
    run("Logging")
    assert log.read_text().splitlines() == ahead


@pytest.mark.parametrize(("name", "seconds"), [("WrongThenDead", 60), ("WrongThenHung", 2)])
def test_how_an_unneeded_call_ends_is_no_part_of_the_verdict(run, name, seconds):
    first, wrong, last = run(name, seconds)
    assert (first.status, wrong.status, wrong.check, last.status) == ("passed", "failed", "elements", "passed")
    assert wrong.diagnosis


def test_a_crash_in_a_needed_call_is_its_cases(run):
    assert [result.status for result in run("DeadInTheRepeat")] == ["passed", "crashed", "passed"]


def test_all_calls_of_a_case_share_its_time(run):
    assert [result.status for result in run("Slow", 2)] == ["passed", "timeout", "passed"]
