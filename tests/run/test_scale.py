"""Many backends, several processes, shards and other machines."""

import os
import socket
import subprocess
import sys
from collections import Counter

import psutil
import pytest

SUITE = f"suite: s\ncases: {{op: fp8_quant, grid: {{granularity: token, k: 32, m: {list(range(1, 41))}}}}}"
BACKENDS = """
import hashlib, os

class Logging(Good):
    def setup(self):
        self.log("setups", os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"))

    def before_case(self):
        self.is_first_call = True

    def quantize(self, x, format, granularity):
        if self.is_first_call:
            self.is_first_call = False
            self.log("inputs", len(x), hashlib.sha256(x.numpy().tobytes()).hexdigest())
        return quantize(x, format, granularity)

    def log(self, kind, *words):
        with open(os.path.join(os.path.dirname(__file__), f"{self.name}.{kind}"), "a") as file:
            file.write(" ".join(map(str, words)) + "\\n")

class Single(Logging):
    max_workers = 1

class Hopeless(Good):
    def quantize(self, x, format, granularity):
        os.abort()

class Gated(Good):
    def facts(self):
        return {"acme.gen": int(os.environ.get("ACME_GEN", 1))}

    @implements("fp8_quant", requires="acme.gen>=2")
    def quantize(self, x, format, granularity):
        return quantize(x, format, granularity)
"""
# A plugin that notes each time that a case's inputs are built.
SPY = """
import sys
from conformance.engine import runner

build = runner.build_problems

def build_problems(case, seed):
    assert "torch" not in sys.modules  # so no release or setting of torch can change the inputs
    with open("builds.log", "a") as file:
        file.write(f"{case.id}\\n")
    return build(case, seed)

runner.build_problems = build_problems
"""


@pytest.fixture
def folder(project):
    project.add_backends(BACKENDS)
    project.write("s.yaml", SUITE)
    project.write("spy.py", SPY)
    return project


def take(folder, name):
    lines = [line.split() for line in (folder.path / name).read_text().splitlines()]
    (folder.path / name).unlink()
    return lines


def test_two_processes_and_then_shards(folder):
    names = ["Logging", "Hopeless"]
    whole = folder.run("-n2", "-pspy", backends=names, suite="s.yaml", env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert whole.statuses("Logging") == ["passed"] * 40 and whole.results["complete"], whole.output
    hopeless = Counter(whole.statuses("Hopeless"))
    assert hopeless.keys() == {"crashed", "not_run"} and hopeless["crashed"] <= 20
    assert whole.returncode == 1 and "gave up on Hopeless" in whole.output
    assert sorted(devices for _, devices in take(folder, "Logging.setups")) == ["4,5", "5,4"]
    assert len(take(folder, "builds.log")) == 40
    inputs = sorted(take(folder, "Logging.inputs"))

    shards = [folder.run(f"--shard={index}/2", backends=["Logging"], suite="s.yaml") for index in (1, 2)]
    assert [shard.returncode for shard in shards] == [0, 0]
    assert sorted(take(folder, "Logging.inputs")) == inputs
    shares = sorted((case["id"], case["share"]) for shard in shards for case in shard.cases())
    assert shares == [(case["id"], case["share"]) for case in whole.cases("Logging")]
    assert shards[0].results["environment"]["selection"] == shards[1].results["environment"]["selection"]


def test_max_workers(folder):
    done = folder.run("-n2", backends=["Single", "Logging"], suite="s.yaml")
    assert (done.returncode, done.statuses()) == (0, ["passed"] * 80), done.output
    assert (len(take(folder, "Single.setups")), len(take(folder, "Logging.setups"))) == (1, 2)


def test_fifty_backends_share_each_cases_inputs(folder):
    names = [f"B{number}" for number in range(50)]
    folder.add_backends("".join(f"class {name}(Good): pass\n" for name in names))
    done = folder.run("-pspy", backends=names)
    assert (done.returncode, done.statuses()) == (0, ["passed"] * 200), done.output
    assert len(take(folder, "builds.log")) == 4


def test_the_pool_keeps_to_its_bound(pool, folder):
    folder.add_backends("".join(f"class B{number}(Good): pass\n" for number in range(10)))
    workers = [psutil.Process(pool.start(f"{folder.path}/backends.py:B{number}").worker.pid) for number in range(10)]
    assert sum(worker.is_running() for worker in workers) == pool.max_alive < 10


@pytest.fixture
def other_machine(tmp_path_factory):
    """execnet's own server, on loopback, in another folder and with other hardware facts."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    options = {"cwd": tmp_path_factory.mktemp("remote"), "env": {**os.environ, "ACME_GEN": "2"}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as server:
        assert any("Accept" in line for line in server.stdout)
        yield address
        server.kill()


def test_gates_are_judged_on_the_machine_that_runs_the_case(folder, other_machine):
    folder.write("known.yaml", "known_failures: {cases: '*-m7-*', reason: A race., may_pass: true}")
    flags = ["--dist=load", "--tx", f"socket={other_machine}", "--tx", "popen", "--known-failures", "known.yaml"]
    done = folder.run(*flags, backends=["Gated"], suite="s.yaml")
    assert done.returncode == 0 and len(done.cases()) == 40, done.output
    assert {(case["machine"], case["status"]) for case in done.cases()} == {("127.0.0.1", "passed"), ("local", "gated")}
    assert done.results["environment"]["machines"].keys() == {"127.0.0.1", "local"}
