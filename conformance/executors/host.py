"""One backend, loaded and called. This is the inside of a worker."""

import contextlib
import functools
import gc
import importlib
import inspect
import os
import pickle
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from conformance.api import Backend, Unavailable
from conformance.cases import BackendInfo
from conformance.errors import InputError
from conformance.executors import drivers, fences, libc, memory, sanitized, sequences
from conformance.executors.contention import contend
from conformance.executors.copies import cut_back
from conformance.executors.devices import is_out_of_memory
from conformance.executors.discovery import find_backend
from conformance.executors.guards import Arena, poisoned_malloc
from conformance.executors.inspection import declarations, inspect_backend, named_arguments
from conformance.executors.launches import launched_by
from conformance.executors.tensors import array_dtype, as_integers, to_numpy, to_torch, torch_dtype
from conformance.executors.workspaces import EarlierResults
from conformance.files.modules import explain_failure, frames, summary
from conformance.formats import Array
from conformance.op import Arguments, Burst, Call, Copies, Fence, OutOfMemory, Refuted, Reply, Sequel, Sweep, Tiling
from conformance.ops import registry

# Poisoning all that malloc gives out slows a large call, and a small one shows the same faults.
_MOST_BYTES_FOR_MALLOC_POISON = 1 << 21
_JOIN_SECONDS = 0.05
_OVERWRITTEN = ("overwrites the result of an earlier call", "if that is its contract, declare returns_workspace=True")
_signature = functools.lru_cache(maxsize=256)(named_arguments)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A large library takes twice as long to import with the garbage collector on."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Host:
    """Each public method is a request that the harness can send."""

    backend: Backend

    def __init__(self, adopted: Mapping[str, type[Backend]] = {}) -> None:
        self._adopted = adopted

    def adopt(self, pickled: bytes) -> str | None:
        """Take in the classes that the harness's process has sent. Gives what is wrong, if anything is."""
        try:
            self._adopted = pickle.loads(pickled)
        except Exception as error:
            return summary(error)
        return None

    def keep_freed_memory(self) -> None:
        libc.keep_freed_memory()

    def extend(self, *places: str) -> None:
        registry.load(*places)

    @_without_collections()
    def inspect(self, spec: str) -> BackendInfo:
        try:
            self._class = self._adopted.get(spec) or find_backend(spec)
            return inspect_backend(self._class, spec)
        except (InputError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise InputError(explain_failure(error)) from None

    @_without_collections()
    def start(
        self, spec: str, threads: int | None = None, env: Mapping[str, str] | None = None
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Set the backend up, with `env` set before it is imported. Gives its facts and its description."""
        os.environ.update(env or {})
        self._threads = set(threading.enumerate())
        info = self.inspect(spec)
        os.environ.update(info.env)
        if threads and not info.env.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
            torch.set_num_threads(threads)
        self._withheld = [set(registry.get_op(each.op).later_than(info.api)) - each.accepts for each in info.methods]
        self.methods, self._earlier = list(declarations(self._class)), EarlierResults()
        self.device = torch.device("cpu" if self._class.arrays == "numpy" else info.device)
        self.backend = self.guarded("__init__", self._class)
        self.guarded("setup", self.backend.setup)
        facts = self.guarded("facts", lambda: {str(k): _plain(v) for k, v in dict(self.backend.facts() or {}).items()})
        facts |= {f"{info.name}.{name}": value for name, value in facts.items() if "." not in name}
        self.facts = facts
        description = self.guarded("describe", self.backend.describe) or {}
        described = description if isinstance(description, Mapping) else {"library": description}
        return facts, {str(key): str(value) for key, value in described.items()}

    def own_hooks(self) -> frozenset[str]:
        """The hooks around a case that it has, so that the others cost no request."""
        hooks = {name: getattr(self.backend, name) for name in ("before_case", "after_case")}
        return frozenset(
            name for name, hook in hooks.items() if getattr(hook, "__func__", 0) is not vars(Backend)[name]
        )

    def hook(self, name: str) -> None:
        self.guarded(name, getattr(self.backend, name))

    def stop(self) -> None:
        """Tear the backend down, and give the threads that it has left a moment to end, or to end the process."""
        self.hook("teardown")
        for thread in set(threading.enumerate()) - self._threads:
            thread.join(0 if thread.daemon else _JOIN_SECONDS)

    def call(self, key: int, call: Call) -> Reply:
        """Call a method on guarded copies of the arguments, and bring its outputs to the host."""
        step = functools.partial(memory.beside_others, self.device, lambda: self._call(key, call))
        return memory.within_memory(step) if isinstance(call.driver, Copies) else step()

    def _call(self, key: int, call: Call) -> Reply:
        if isinstance(call.driver, Tiling):
            return drivers.tiled(self, key, call, call.driver)
        if isinstance(call.driver, Sweep):
            return drivers.sweep(self, key, call, call.driver)
        if isinstance(call.driver, Sequel):
            return sequences.follow(self, key, call, call.driver)
        if isinstance(call.driver, Burst):
            return drivers.burst(self, key, call, call.driver)
        if isinstance(call.driver, Fence):
            return fences.fenced(self, key, call, call.driver)
        if callable(call.driver):
            return call.driver(self, key, call)

        def step() -> Reply:
            arena = self.arena(key, call.poison)
            return self.watched(key, call, arena, drivers.at_full_size(self, call, arena))

        is_far = "far" in call.layouts.values() and self.device.type != "cpu"
        is_large = call.driver is not None and call.driver.bytes > memory.room_for_one(self.device)
        if not (is_far or is_large):
            return step()
        with memory.alone(self.device):
            return memory.within_memory(step)

    def call_exactly(self, key: int, call: Call) -> None:
        sanitized.call_exactly(self, key, call)

    def mark(self, tool: str) -> None:
        sanitized.mark(tool)

    def arena(self, key: int, poison: str) -> Arena:
        return Arena(poison, self.device, self.in_place(key), self.padding(key))

    def within(
        self, arena: Arena, key: int, arguments: Arguments, *, contended: bool = False
    ) -> tuple[Callable[[], Any], Any]:
        """The prepared method and its result. Both steps allocate from the `arena`."""
        self.backend.conformance_allocate = lambda shape, dtype: self._own_kind(arena.empty(shape, torch_dtype(dtype)))
        try:
            run = self.prepared(key, arguments, arena)
            if contended:
                contend(self.device)
            with arena:
                result = self.guarded("", run)
            self.synchronize()
        finally:
            self.backend.conformance_allocate = None
        return run, result

    def watched(self, key: int, call: Call, arena: Arena, arguments: Arguments) -> Reply:
        """A call on `arguments` that lie in the `arena`."""
        size = sum(value.nbytes for value in arguments.values() if torch.is_tensor(value))
        heap = poisoned_malloc(call.poison) if size <= _MOST_BYTES_FOR_MALLOC_POISON else contextlib.nullcontext()
        with heap:
            run, result = self.within(arena, key, arguments, contended=call.contended)
        faults = tuple(arena.faults())
        results = cut_back(self._tensors(result), call.driver) if isinstance(call.driver, Copies) else [result]
        outputs, *copies = map(self.outputs, results)
        if not (faults or call.driver or self.methods[key][1].returns_workspace):
            other_call = functools.partial(self._run_on_zeros, key, arguments)
            faults = _OVERWRITTEN if self._earlier.is_overwritten(self._tensors(result), other_call) else ()
        del result, results
        kernels = launched_by(lambda: self.guarded("", run)) if call.traced and not faults else ()
        return Reply(outputs, faults, overran=arena.overran, copies=tuple(copies), kernels=kernels)

    def run(self, key: int, arguments: Arguments, *, contended: bool = False) -> list[torch.Tensor]:
        """A plain call on tensors, whose outputs are left where they are."""
        run = self.prepared(key, arguments)
        if contended:
            contend(self.device)
        result = self.guarded("", run)
        self.synchronize()
        return [
            tensor.clone() if self.methods[key][1].returns_workspace else tensor for tensor in self._tensors(result)
        ]

    def _run_on_zeros(self, key: int, arguments: Arguments) -> None:
        """With the first argument zeroed, which every op takes."""
        name = next(name for name, value in arguments.items() if torch.is_tensor(value))
        self.run(key, {**arguments, name: torch.zeros_like(as_integers(arguments[name])).view(arguments[name].dtype)})

    def _tensors(self, result: Any) -> list[torch.Tensor]:
        items = (item if isinstance(item, torch.Tensor | np.ndarray) else self._output(item) for item in _items(result))
        return [to_torch(item) if isinstance(item, np.ndarray) else item for item in items]

    def placed(self, call: Call, arena: Arena) -> dict[str, Any]:
        """The arguments, with a guarded tensor for each array."""
        layouts = {} if self.backend.staged else call.layouts
        return {
            name: arena.place(name, value, layouts.get(name)) if isinstance(value, np.ndarray) else value
            for name, value in call.arguments.items()
        }

    def prepared(self, key: int, given: Arguments, arena: Arena | None = None) -> Callable[[], Any]:
        """A method, bound to its arguments after its `prepare` step. It also gives those that it writes in place."""
        arguments = {name: self._own_kind(value) if torch.is_tensor(value) else value for name, value in given.items()}
        arguments = {name: value for name, value in arguments.items() if name not in self._withheld[key]}
        if (dtype := arguments.get("out_dtype")) is not None:
            dtype = torch_dtype(dtype)
            arguments["out_dtype"] = array_dtype(dtype) if self.backend.arrays == "numpy" else dtype
        written = [arguments[name] for name in self.in_place(key) if arguments.get(name) is not None]
        if prepare := self._prepare(key):
            with arena or contextlib.nullcontext():
                replaced = self.guarded("prepare", _bound(prepare, arguments))
            if not isinstance(replaced, Mapping):
                raise Refuted("contract", "prepare returns no dict of arguments", f"got {type(replaced).__name__}")
            arguments = {**arguments, **replaced}
        method = _bound(getattr(self.backend, self.methods[key][0]), arguments)
        return (lambda: [*(item for item in _items(method()) if item is not None), *written]) if written else method

    def _prepare(self, key: int) -> Callable[..., Any] | None:
        prepare = self.methods[key][1].prepare
        if isinstance(prepare, str):
            return getattr(self.backend, prepare)
        takes_self = prepare is not None and "self" in inspect.signature(prepare).parameters
        return functools.partial(prepare, self.backend) if prepare and takes_self else prepare

    def prepared_from(self, key: int, arguments: Arguments) -> Collection[str]:
        """Those of the `arguments` that a method's `prepare` step is given."""
        return _bound(prepare, arguments).keywords if (prepare := self._prepare(key)) else ()

    def in_place(self, key: int) -> tuple[str, ...]:
        return registry.get_op(self.methods[key][1].op).signature.in_place

    def padding(self, key: int) -> Mapping[str, int]:
        return self.methods[key][1].padding or {}

    def synchronize(self) -> None:
        self.guarded("synchronize", self.backend.synchronize)
        if self.device.type != "cpu":
            # Many libraries do not check their launches, and torch does: a refused one is raised here, in its own case.
            self.guarded("", lambda: torch.zeros(1, device=self.device))
            self.guarded("", torch.get_device_module(self.device).synchronize)

    def outputs(self, result: Any) -> tuple[Array, ...]:
        return tuple(map(self._output, _items(result)))

    def _output(self, item: Any) -> Array:
        if isinstance(item, np.ndarray):
            if item.dtype.hasobject:
                raise Refuted("contract", "returns something that is no tensor", "got an array of Python objects")
            return np.array(item, order="C")
        if isinstance(item, torch.Tensor):
            if item.device.type != self.device.type and not (self.backend.staged or self.backend.arrays == "numpy"):
                raise Refuted(
                    "contract", "returns a tensor on the wrong device", f"got {item.device}, expected {self.device}"
                )
        elif not hasattr(item, "__dlpack__"):
            raise Refuted("contract", "returns something that is no tensor", f"got {type(item).__name__}")
        try:
            return to_numpy(item if isinstance(item, torch.Tensor) else from_dlpack(item)).copy()
        except Exception as error:
            raise Refuted("contract", "returns a tensor that cannot be read", summary(error)) from None

    def _own_kind(self, tensor: torch.Tensor) -> Any:
        return to_numpy(tensor) if self.backend.arrays == "numpy" else tensor

    def guarded(self, hook: str, function: Callable[[], Any]) -> Any:
        """Run the backend's code. Whatever it raises, `SystemExit` and a skip included, is its failure."""
        try:
            return function()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if isinstance(error, Unavailable) and hook in ("__init__", "setup"):
                raise Unavailable(str(error)) from None
            cause = f"{hook} raises {type(error).__name__}".strip()
            kind = OutOfMemory if is_out_of_memory(error) else Refuted
            raise kind("exception", cause, f"{summary(error)}\n{frames(error)}".strip()) from None

    def missing_symbol(self, name: str) -> str | None:
        """Why `module` or `module:attribute` cannot be had, or None if it can."""
        module, _, attribute = name.partition(":")
        try:
            functools.reduce(getattr, filter(None, attribute.split(".")), importlib.import_module(module))
        except BaseException as error:
            return summary(error)
        return None

    def gpus(self) -> list[dict[str, Any]]:
        """What torch reports of each device."""
        fields = ("name", "major", "minor", "total_memory", "gcnArchName")
        devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        return [{"hip": torch.version.hip, **{key: getattr(device, key, "") for key in fields}} for device in devices]

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For work that must be next to the device."""
        return function(self, *arguments)


def _items(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _bound(function: Callable[..., Any], arguments: Arguments) -> functools.partial[Any]:
    plain = getattr(function, "__func__", function)
    named, takes_all = _signature(plain) if inspect.isfunction(plain) else named_arguments(function)
    return functools.partial(function, **{key: value for key, value in arguments.items() if takes_all or key in named})


def _plain(value: Any) -> Any:
    """A fact as a built-in type, which the harness can take in without importing the backend's."""
    value = value.item() if isinstance(value, np.generic) else value
    kind = next((kind for kind in (bool, int, float) if isinstance(value, kind)), str)
    return None if value is None else kind(value)
