"""Calls that come after another one, as they do in a server."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from conformance.api import Backend
from conformance.cases import Declined
from conformance.executors.graphs import captured
from conformance.executors.tensors import as_integers
from conformance.op import Call, Refuted, Reply, Sequel

if TYPE_CHECKING:
    from conformance.executors.host import Host

# About 20 ms, in which a kernel on another stream runs before its inputs are there.
_DELAY_CYCLES = 40_000_000


def follow(host: Host, key: int, call: Call, sequel: Sequel) -> Reply:
    plain = replace(call, driver=None)
    if sequel.kind == "after_larger":
        try:
            earlier = host.call(key, Call(sequel.earlier, call.poison))
        except Refuted as refuted:
            raise Refuted(refuted.check, refuted.cause, f"in the larger call: {refuted.detail}") from None
        return earlier if earlier.faults else host.call(key, plain)
    if sequel.kind != "same_address":
        if host.device.type != "cuda" or host.backend.staged:
            raise Declined("unsupported", "only a backend that is given CUDA tensors meets streams and graphs")
        if type(host.backend).synchronize is not Backend.synchronize:
            raise Declined("unsupported", "it has work that torch does not know of, which no stream or graph holds")
    # A graph is replayed without `prepare`, so what that reads cannot change.
    fixed = host.prepared_from(key, call.arguments) if sequel.kind == "graph_replay" else ()
    tensors = [name for name, value in sequel.earlier.items() if isinstance(value, np.ndarray)]
    other = {name: sequel.earlier[name] for name in tensors if name not in fixed}
    arena = host.arena(key, call.poison)
    arguments = host.placed(replace(plain, arguments={**call.arguments, **other}), arena)
    wanted = host.placed(plain, host.arena(key, call.poison))

    def refill() -> None:
        for name in tensors:  # the earlier call may have written to a fixed one
            as_integers(arguments[name]).copy_(as_integers(wanted[name]))

    host.run(key, arguments)
    if sequel.kind == "same_address":
        refill()
        arena.remember()
        return host.watched(key, plain, arena, arguments)
    result: Any
    if sequel.kind == "side_stream":
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_DELAY_CYCLES)
            refill()
            result = host.guarded("", host.prepared(key, arguments))
    else:
        run = host.prepared(key, arguments)
        if (found := host.guarded("", lambda: captured(run))) is None:
            raise Declined("unsupported", "it cannot be captured as a graph, as when it waits for the device")
        graph, result = found
        refill()
        graph.replay()
    host.synchronize()
    return Reply(host.outputs(result))
