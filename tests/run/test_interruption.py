"""A run that is cut short keeps its finished cases, leaves no process behind, and can be resumed."""

import json
import signal
import time

import psutil
import pytest

STUCK = """
import pathlib, time

class Stuck(Doubled):
    name = "stuck"

    def quantize(self, x, format, granularity):
        case = f"{format} {granularity}" if x.shape == (3, 32) and x.dtype == torch.float16 else "diagnosis"
        with open("calls.log", "a") as log:
            print(case, file=log)
        if case == "e5m2 token" and not pathlib.Path("reached").exists():
            pathlib.Path("reached").touch()
            time.sleep(1e6)
        return super().quantize(x, format, granularity) if granularity == "tensor" else quantize(x, format, granularity)
"""


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def interrupt(project, number, *flags):
    """Signal the run while its last case hangs."""
    project.add_backends(STUCK)
    path = project.path / "results.json"
    arguments = ["run", "tiny.yaml", "--backend=backends.py:Stuck", "--results=results.json", *flags]
    with project.start(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            wait_until(lambda: process.poll() is not None or (project.path / "reached").exists())
            wait_until(lambda: path.read_text().count('"status"') == 3 and path.read_text().endswith("]}\n"))
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            output = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    assert len(children) >= 2
    wait_until(lambda: all(map(is_gone, children)))
    results = json.loads(path.read_text())
    assert [case["status"] for case in results["cases"]] == ["passed", "passed", "failed"]
    assert process.returncode != 0 and not results["complete"]
    return output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_with_its_summary(project, number):
    output = interrupt(project, number)
    assert "1 of 4 cases did not finish; add --resume" in output and "Traceback" not in output


def test_a_killed_run_is_resumed(project):
    interrupt(project, signal.SIGKILL, "-n1")
    (project.path / "calls.log").unlink()
    other_seed = project.run("--resume", "--seed=1", backends=["Stuck"])
    assert other_seed.returncode == 4 and "was run with --seed 0, not --seed 1" in other_seed.output
    other_backend = project.run("--resume")
    assert other_backend.returncode == 4 and "a run of other cases" in other_backend.output
    done = project.run("--resume", backends=["Stuck"])
    calls = (project.path / "calls.log").read_text().splitlines()
    assert calls[0] == "e5m2 token" and not any(call.startswith("e4m3fn ") for call in calls)
    assert done.statuses() == ["passed", "passed", "failed", "passed"] and done.results["complete"]
    assert done.returncode == 1 and "failed before the run was resumed" in done.output
