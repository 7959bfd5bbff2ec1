"""xdist's `ssh=` workers, through an sshd of the test's own."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(not SSHD, reason="needs OpenSSH's server")

SUITE = f"suite: s\ncases: {{op: fp8_quant, grid: {{granularity: token, k: 32, m: {list(range(1, 41))}}}}}"
# The first time that it meets 9 rows, it says which process it is, and waits for the test to cut it off.
BACKENDS = """
import os, pathlib, time

class Stalling(Good):
    def quantize(self, x, format, granularity):
        note = pathlib.Path(__file__).with_name("stalled")
        if len(x) == 9 and not note.exists():
            note.with_suffix(".new").write_text(str(os.getpid()))
            note.with_suffix(".new").rename(note)
            time.sleep(300)
        return quantize(x, format, granularity)
"""


@pytest.fixture
def sshd(tmp_path_factory):
    """The server's process, and the `--tx` that reaches it. It admits only the key that is made here."""
    folder = tmp_path_factory.mktemp("ssh")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "AuthenticationMethods publickey\nStrictModes no\n"
    )
    (folder / "config").write_text(
        f"Host gpu1\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\nUserKnownHostsFile {folder}/known_hosts\n"
    )
    if os.getuid() == 0:  # Debian's service makes it, and root's sshd needs it
        Path("/run/sshd").mkdir(exist_ok=True)
    command = [SSHD, "-D", "-e", "-f", folder / "sshd_config"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert any("listening" in line for line in server.stderr)
        spec = f"ssh=gpu1//ssh_config={folder}/config//python={sys.executable}//chdir={folder}/remote"
        yield psutil.Process(server.pid), spec
        server.kill()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_and_cut_off(project, server, *flags):
    """Ends the connection whose backend has stalled. Gives the run, and the processes that were behind that."""
    arguments = ["s.yaml", "--backend=backends.py:Stalling", "--results=results.json", "--dist=load", *flags]
    with project.start("run", *arguments) as run:
        try:
            note = project.path / "stalled"
            wait_for(lambda: note.exists() or run.poll() is not None)
            assert note.exists(), run.stdout.read()
            line = [backend := psutil.Process(int(note.read_text())), *backend.parents()]
            behind = line[: line.index(server)]
            for process in behind:
                if process.name().startswith("sshd"):
                    process.kill()
            output = run.communicate(timeout=300)[0]
        finally:
            run.kill()
    return run.returncode, output, behind


def test_a_connection_that_is_lost_in_mid_run(project, sshd):
    server, spec = sshd
    project.write("s.yaml", SUITE)
    project.add_backends(BACKENDS)
    status, output, behind = run_and_cut_off(project, server, "--tx", f"2*{spec}")
    results = json.loads((project.path / "results.json").read_bytes())
    assert (status, results["complete"]) == (1, False), output
    assert "crashed while running 's.yaml::fp8_quant-e4m3fn-token-float16-m9-" in output
    assert "1 of 40 cases did not finish; add --resume" in output
    assert [(case["machine"], case["status"]) for case in results["cases"]] == [("gpu1", "passed")] * 39
    wait_for(lambda: all(map(has_ended, behind)))  # nothing is left there to hold a GPU

    done = project.run("--resume", "--dist=load", "--tx", spec, backends=["Stalling"], suite="s.yaml")
    assert (done.returncode, done.results["complete"], done.statuses()) == (0, True, ["passed"] * 40), done.output
    assert "1 passed" in done.output
    assert done.results["environment"]["machines"].keys() == {"gpu1"}
