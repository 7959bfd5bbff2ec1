"""The executor that gives each backend a long-lived worker process."""

import contextlib
import os
import sys
from collections.abc import Mapping

from conformance.api import Backend
from conformance.executors.executor import MAX_ALIVE, START_SECONDS, Executor
from conformance.executors.process import ForkServer, Worker
from conformance.ops import registry

# What the loader, Python, numpy and torch read as they load. A backend that sets one gets its own fork server.
_READ_AT_IMPORT = (
    "LD_", "DYLD_", "GLIBC_", "MALLOC_", "PYTHON", "OMP_", "KMP_", "GOMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_",
    "TORCH", "PYTORCH", "ATEN_", "DNNL_", "ONEDNN_", "FBGEMM_", "CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_", "NCCL_",
    "HIP", "ROC", "HSA_", "AMD_",
)  # fmt: skip


class Unsendable(Exception):
    """A class holds something that no worker can be sent, such as a loaded library."""


class Pool(Executor):
    """A crash, a hang or a global setting stays in the worker.

    Attributes:
        keeps_freed_memory: Workers use it again. That spares them page faults, which a benchmark is to count.
    """

    keeps_freed_memory = False

    def __init__(
        self,
        threads: int | None = None,
        max_alive: int = MAX_ALIVE,
        rank: int = 0,
        start_seconds: float = START_SECONDS,
    ) -> None:
        super().__init__(threads, max_alive, rank, start_seconds)
        self._server = self._new_server()
        self._own_servers: dict[str, ForkServer] = {}

    def _new_server(self, env: Mapping[str, str] = {}) -> ForkServer:
        return ForkServer(env)

    def _new_worker(self, spec: str = "", env: Mapping[str, str] = {}) -> Worker:
        worker = self._server_for(spec, env).fork()
        worker.lingers = bool(spec) and (self.threads or 1) > 1
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(worker.close)
            if spec and self.keeps_freed_memory:
                worker.request("keep_freed_memory", timeout=self.start_seconds)
            if extensions := registry.loaded():
                worker.request("extend", *extensions, timeout=self.start_seconds)
            if self._adopted and (reason := worker.request("adopt", self._pickled(), timeout=self.start_seconds)):
                raise Unsendable(reason)
            unless_ready.pop_all()
        return worker

    def _pickled(self) -> bytes:
        """The classes by value, since a worker cannot import a notebook, and must not run a script again."""
        import cloudpickle

        names = {
            base.__module__
            for backend in self._adopted.values()
            for base in backend.__mro__
            if issubclass(base, Backend)
        }
        modules = [sys.modules[name] for name in names & sys.modules.keys() if name.partition(".")[0] != "conformance"]
        with contextlib.ExitStack() as by_value:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
                by_value.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                return bytes(cloudpickle.dumps(self._adopted))
            except Exception as error:
                raise Unsendable(str(error)) from None

    def _server_for(self, spec: str, env: Mapping[str, str]) -> ForkServer:
        """Own servers outlive their worker's crash, and are closed when others need the room."""
        if not any(name.startswith(_READ_AT_IMPORT) and os.environ.get(name) != env[name] for name in env):
            return self._server
        if spec not in self._own_servers:
            for idle in self._own_servers.keys() - self._started.keys():
                self._own_servers.pop(idle).close()
            self._own_servers[spec] = self._new_server(env)
        return self._own_servers[spec]

    def close(self) -> None:
        with contextlib.ExitStack() as servers:
            for server in (self._server, *self._own_servers.values()):
                servers.callback(server.close)
            super().close()


class TimedPool(Pool):
    """Its workers get their memory as the user's own programs do, without huge pages that they did not ask for."""

    def _new_server(self, env: Mapping[str, str] = {}) -> ForkServer:
        return ForkServer({"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", ""), **env})
