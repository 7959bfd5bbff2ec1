"""A model as the steps of a forward pass, each with the ways in which kernels can serve it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

TOKENS = (1, 16, 67, 512, 4099)


@dataclass(frozen=True)
class Options:
    """How the model is to be served."""

    tensor_parallel: int = 1
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    route: str | None = None


@dataclass(frozen=True)
class Free:
    """The values among which an engine may choose, the most usual first. If `open`, so is any that a method claims."""

    values: tuple[Any, ...]
    open: bool = False


@dataclass(frozen=True)
class Call:
    """One call of an op, but for its floating-point types, which are the model's unless `values` has them.

    Attributes:
        batch: The parameters that change with the number of tokens.
        optional: A backend serves the step without it.
    """

    op: str
    values: Mapping[str, Any]
    batch: Mapping[str, Any]
    optional: bool = False

    def variants(self, claimed: Callable[[str], Sequence[Any]]) -> Iterator[dict[str, Any]]:
        """Its parameters, under each choice of the free ones."""
        choices = (
            dict.fromkeys([*value.values, *(claimed(name) if value.open else ())])
            if isinstance(value, Free)
            else [value]
            for name, value in self.values.items()
        )
        for chosen in itertools.product(*choices):
            yield {**dict(zip(self.values, chosen, strict=True)), **self.batch}


Way = tuple[Call, ...]


@dataclass(frozen=True)
class Step:
    """For each number of tokens, the ways to serve it, the most usual first. One is enough."""

    name: str
    ways: Mapping[int, Sequence[Way]]


@dataclass
class Model:
    """What serving a model asks of a backend.

    Attributes:
        uncovered: The parts for which the harness has no op, or which it does not understand.
        notes: What was assumed.
    """

    title: str
    dtype: str
    steps: list[Step] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, ways: Callable[[int], Sequence[Way]], tokens: Sequence[int] = TOKENS) -> None:
        """Layers that make the same calls share a step."""
        if (step := Step(name, {count: ways(count) for count in tokens})) not in self.steps:
            self.steps.append(step)

    def leave_out(self, part: str) -> None:
        if part not in self.uncovered:
            self.uncovered.append(part)


class Uncovered(Exception):
    """The harness has no op for a step. The message says for what."""
