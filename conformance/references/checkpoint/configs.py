"""What a `quantization_config` says of each layer, whichever tool wrote it, and what the readers of them share."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from conformance.errors import InputError, suggest
from conformance.references.checkpoint.schemes import Scheme, Spec

# Engines fuse these layers, and an ignore list may use the fused name.
FUSED = {
    "q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj", "w1": "w13", "w3": "w13",
}  # fmt: skip
EMBEDDING = re.compile(r"(^|\.)(\w*(embed|embd)\w*|wte|wpe|shared|relative_attention_bias)$")


@dataclass(frozen=True)
class Config:
    """One checkpoint's settings.

    Attributes:
        rules: Patterns with their schemes; the first that matches a layer holds.
        cache: What the KV cache is quantized to. If that is static, the checkpoint must hold its scales.
        reordered: 4-bit columns are packed in AWQ's order.
        zero_bias: What is to be added to a stored zero point.
        queries: Attention takes its queries in the cache's format too.
        rotated: Activations are rotated on their way into or out of layers.
        takes_head: The head is quantized like any layer, unless it is ignored.
        unknown: Each part of it that the harness does not understand.
    """

    method: str = "none"
    rules: tuple[tuple[str, Scheme], ...] = ()
    ignored: tuple[str, ...] = ()
    cache: Spec | None = None
    reordered: bool = True
    zero_bias: int = 0
    queries: bool = False
    rotated: bool = False
    takes_head: bool = False
    unknown: tuple[str, ...] = ()

    def ignores(self, layer: str) -> bool:
        return any(matches(pattern, layer) for pattern in self.ignored)

    def scheme(self, layer: str) -> Scheme:
        found = (scheme for pattern, scheme in self.rules if matches(pattern, layer))
        return Scheme() if self.ignores(layer) else next(found, Scheme())


def fused_name(layer: str) -> str:
    parent, dot, leaf = layer.rpartition(".")
    return parent + dot + FUSED.get(leaf, leaf)


def matches(pattern: str, layer: str) -> bool:
    """A `re:` expression, a glob, or whole parts of the name: `mlp.gate` does not take in `mlp.gate_proj`."""
    fused = fused_name(layer)
    names = (layer, fused) if fused.rpartition(".")[2] in pattern else (layer,)
    if pattern.startswith("re:"):
        return any(re.match(pattern[3:], name) for name in names)
    return any(fnmatch.fnmatchcase(name, pattern) or f".{pattern}." in f".{name}." for name in names)


def unknown_keys(settings: Mapping[str, Any], known: str) -> tuple[str, ...]:
    """Those that are set, and are not among the globs `known`."""
    globs = ["quant_method", *known.split()]
    keys = (key for key, value in settings.items() if value)
    return tuple(f"the key {key!r}" for key in keys if not any(fnmatch.fnmatchcase(key, glob) for glob in globs))


def names(settings: Mapping[str, Any], *keys: str) -> tuple[str, ...]:
    lists = (settings.get(key) or [] for key in keys)
    return tuple(str(name) for names in lists for name in ([names] if isinstance(names, str) else names))


def one_of(what: str, value: Any, known: Iterable[Any]) -> Any:
    if value not in known:
        raise InputError(f"the {what} {value!r} is unknown; {suggest(value, known)}")
    return value


def grouped(format: str, size: Any, symmetric: bool) -> Spec:
    if int(size) == -1:
        return Spec(format, "channel", symmetric=symmetric)
    if int(size) < 1:
        raise InputError(f"the group_size cannot be {size}")
    return Spec(format, "group", int(size), symmetric=symmetric)


def block(sizes: Any) -> int:
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if rows != columns or rows < 1:
        raise InputError(f"blocks of {rows} by {columns} are unknown; they must be square")
    return int(rows)


def integers(bits: Any, size: Any, symmetric: bool) -> Spec:
    """Symmetric codes count from the middle of their range, and others from a zero point."""
    return grouped(f"{'int' if symmetric else 'uint'}{one_of('number of bits', bits, range(2, 9))}", size, symmetric)
