"""Messages between the harness and a worker. No part of sending or receiving can wait for ever."""

import copyreg
import io
import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from conformance.formats import Array, dtype_name, numpy_dtype

_HEADER = struct.Struct("QQ")  # the size of the pickle, and the number of arrays that follow it
# Larger arrays go straight from their own memory to the socket, and from it into their new memory.
_MOST_BYTES_INLINE = 1 << 16

# Waking a core that has gone idle costs more than a tiny case's work, above all in a virtual machine.
_LINGER_SECONDS = 0.002

Wait = Callable[[bool], None]


def linger(connection: socket.socket) -> None:
    """Stay awake for a moment, until a message comes. Any other process that has work goes first."""
    poll, until = select.poll(), time.monotonic() + _LINGER_SECONDS
    poll.register(connection, select.POLLIN)
    while not poll.poll(0) and time.monotonic() < until:
        os.sched_yield()


def _reduce_array(array: Array) -> Any:
    """numpy's own way takes longer than a tiny case's kernel, and copies the types of ml_dtypes."""
    dtype = array.dtype
    if not (array.flags.c_contiguous and array.flags.writeable and array.size and _is_known_by_name(dtype)):
        return array.__reduce_ex__(5)
    return _array, (pickle.PickleBuffer(array.reshape(-1).view(np.uint8).data), dtype_name(dtype), array.shape)


@cache
def _is_known_by_name(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "iuf" or dtype.type.__module__ == "ml_dtypes") and numpy_dtype(dtype.name) == dtype


def _array(content: bytearray, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, numpy_dtype(dtype), content)


def send(connection: socket.socket, message: Any, wait: Wait | None = None) -> None:
    """On a socket that does not block, `wait(True)` returns once it can be written to, or raises."""
    buffers: list[memoryview] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes > _MOST_BYTES_INLINE:
            buffers.append(buffer.raw())
        return buffer.raw().nbytes <= _MOST_BYTES_INLINE

    pickler = pickle.Pickler(file := io.BytesIO(), 5, buffer_callback=is_inline)
    pickler.dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce_array}
    pickler.dump(message)
    body = file.getvalue()
    head = _HEADER.pack(len(body), len(buffers)) + struct.pack(f"{len(buffers)}Q", *map(len, buffers))
    opening = [head + body] if len(body) <= _MOST_BYTES_INLINE else [head, body]
    for view in [*(memoryview(part) for part in opening), *buffers]:
        while view:
            try:
                view = view[connection.send(view) :]
            except BlockingIOError:
                assert wait is not None
                wait(True)


def receive(connection: socket.socket, wait: Wait | None = None) -> Any:
    """Raises `EOFError` if the other end is closed. `wait(False)` returns once the socket can be read, or raises."""

    def read(size: int) -> bytearray:
        content = bytearray(size)
        view = memoryview(content)
        while view:
            try:
                if not (count := connection.recv_into(view)):
                    raise EOFError
                view = view[count:]
            except BlockingIOError:
                assert wait is not None
                wait(False)
        return content

    size, count = _HEADER.unpack(read(_HEADER.size))
    sizes = struct.unpack(f"{count}Q", read(8 * count))
    return pickle.loads(read(size), buffers=[read(size) for size in sizes])
