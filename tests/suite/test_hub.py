"""A Hub that is offline, slow or refusing, played by a server on loopback."""

import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

FILE = safetensors.numpy.save({"w": np.ones((2, 32), np.float32), "padding": np.zeros(400_000, np.uint8)})

# The library reads its environment once, so each Hub is met in a process of its own.
CLIENT = """
import json, sys
from conformance.api import Unavailable
from conformance.files import hub
from conformance.cases.case import Case, Source
from conformance.cases.suites import make_case
from conformance.cases.inputs import build_problems

hub.ANSWER_SECONDS = hub.STALL_SECONDS = float(sys.argv[1])
for repo in sys.argv[2:]:
    if repo == "acme/trickling":  # the client then writes each piece as it comes
        import huggingface_hub.constants
        huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE = 1 << 14
    if repo.endswith("?"):
        print(json.dumps(hub.is_cached(repo[:-1])))
        continue
    if repo == "damage":
        hub.download("acme/good", "m.safetensors").write_bytes(b"half a file")
        continue
    values = {**make_case("fp8_quant").values, "m": None, "k": None}
    try:
        (problem,) = build_problems(Case("fp8_quant", values, "", Source("m.safetensors", repo, tensor="w")), 0)
        print(json.dumps(f"sum {problem.values('x').sum()}"))
    except Unavailable as reason:
        print(json.dumps(str(reason)))
"""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        if "/resolve/" not in self.path:
            self.send_error(404)
            return
        name = self.path.split("/")[2]
        self.server.requests.append((self.command, name))
        if name == "silent":
            self.server.closing.wait()
            return
        self.send_response(int(name) if name.isdigit() else 200)
        self.send_header("Content-Length", str(0 if name.isdigit() else len(FILE)))
        self.send_header("ETag", f'"{hashlib.sha256(FILE).hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("Retry-After", "3600")
        self.end_headers()
        if self.command == "GET" and name == "stalling":
            self.server.closing.wait()
        elif self.command == "GET" and name == "trickling":
            for start in range(0, len(FILE), 1 << 14):
                self.wfile.write(FILE[start : start + (1 << 14)])
                self.server.closing.wait(0.3)
        elif self.command == "GET":
            self.wfile.write(FILE)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def fetch(server, tmp_path):
    def fetch(*repos, seconds=60, port=server.server_port, **extra):
        env = {key: value for key, value in os.environ.items() if not (key.startswith("HF_") or "proxy" in key.lower())}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
        env |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000"}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", **extra}
        command = [sys.executable, "-c", CLIENT, str(seconds), *repos]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return fetch


def test_each_refusal_is_named_and_asked_for_once(fetch, server):
    names = ["401", "403", "404", "404", "503", "429", "good"]
    reasons = fetch(*(f"acme/{name}" for name in names))
    meanings = ["private, gated", "refused", "no such repo", "no such repo", "HTTP 503", "rate-limited", "rate-limited"]
    assert [meaning in reason for meaning, reason in zip(meanings, reasons, strict=True)] == [True] * 7, reasons
    assert [name for _, name in server.requests] == ["401", "403", "404", "503", "429"]


def test_a_slow_hub_is_left_behind(fetch):
    stalling, silent, later = fetch("acme/stalling", "acme/silent", "acme/good", seconds=3)
    assert "the download made no progress" in stalling
    assert "gave no answer" in silent and "gave no answer" in later


def test_a_slow_download_that_makes_progress_is_waited_for(fetch):
    assert fetch("acme/trickling", seconds=3) == ["sum 64.0"]


def test_a_repo_is_cached_once_a_file_of_it_is_whole(fetch):
    assert fetch("acme/good?", "acme/good", "acme/stalling", seconds=3)[:2] == [False, "sum 64.0"]
    assert fetch("acme/good?", "acme/stalling?", "acme/other?", HF_HUB_OFFLINE="1") == [True, False, False]


def test_a_hub_that_cannot_be_reached(fetch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        (reason,) = fetch("acme/good", port=unheard.getsockname()[1])
    assert "cannot be reached" in reason and "refused" in reason


def test_a_damaged_entry_is_fetched_again_and_the_cache_serves_offline(fetch, server):
    assert fetch("acme/good", "acme/good", "damage", "acme/good") == ["sum 64.0"] * 3
    assert server.requests.count(("GET", "good")) == 2
    cached, other = fetch("acme/good", "acme/other", HF_HUB_OFFLINE="1")
    assert cached == "sum 64.0" and "offline mode is on" in other
