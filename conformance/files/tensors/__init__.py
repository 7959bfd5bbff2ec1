"""One reader for each kind of tensor file. Nothing here unpickles."""

from dataclasses import dataclass

from conformance.formats import Array


@dataclass(frozen=True)
class Stored:
    """A tensor from a user's file. A quantized GGUF tensor has a `qtype`, and its bytes as `array`."""

    name: str
    array: Array
    qtype: str | None = None
