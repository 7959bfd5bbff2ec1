"""One case: an op, its parameters and its input. Its id is its filter, its seed and its key."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from conformance.cases.sample import shortened
from conformance.op import Op
from conformance.op.signature import Signature
from conformance.ops import get_op
from conformance.references import JUDGE

PROFILES = ("quick", "standard", "full")


@dataclass(frozen=True)
class Source:
    """Real tensors in `file`, which lies in the Hub repo `hub` if that is set.

    Attributes:
        tensor: A name or a pattern. The op builds a call around each tensor that it matches.
        arguments: Or else, for each tensor argument of the op, the tensor's name.
    """

    file: str
    hub: str | None = None
    revision: str | None = None
    tensor: str | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)

    @property
    def word(self) -> str:
        """Its part of an id. It leaves out the folder, so that ids do not change when a checkout moves."""
        name = Path(self.file).name
        origin = [self.hub.rpartition("/")[2], name if name != "model.safetensors" else ""] if self.hub else [name]
        parts = [*origin, self.revision, self.tensor, *self.arguments.values()]
        return re.sub(r"[^\w.+:-]", "_", ":".join(part for part in parts if part).replace("*", "all"))


@dataclass(frozen=True)
class Case:
    """`values` holds every parameter of the op; None is unset, or left to the source.

    Attributes:
        optional: It is left out where it would take too long or does not fit, and no certificate needs it.
        fitted: It follows from a method's claims, so nobody had it in mind who wrote a pattern over ids.
        brief: It makes one call, and leaves repeats and relations to other cases. Its id alone gives it those too.
    """

    op_name: str
    values: Mapping[str, Any]
    pattern: str = "normal"
    source: Source | None = None
    reference: str = JUDGE
    tolerances: Mapping[str, float] = field(default_factory=dict)
    requires: str | None = None
    profile: str = PROFILES[0]
    suite: str = ""
    file: str = ""
    line: int = 0
    optional: bool = False
    brief: bool = False
    fitted: bool = False

    @property
    def op(self) -> Op:
        return get_op(self.op_name)

    @property
    def params(self) -> Signature:
        """A fresh copy of the values, as attributes."""
        return self.op.signature(**self.values)

    @cached_property
    def id(self) -> str:
        parameters = self.op.parameters
        words = [param.word(self.values[name]) for name, param in parameters.items() if self.values[name] is not None]
        words.append(self.source.word if self.source else self.pattern)
        words += [f"vs_{self.reference}"] if self.reference != JUDGE else []
        words += [f"{name}{value:g}" for name, value in sorted(self.tolerances.items())]
        return "-".join([self.op_name, *words])

    @property
    def judged(self) -> Signature:
        """The parameters of what the reference computes, which is less for a `sampled` case."""
        return shortened(self.op, self.params, self.pattern)

    def changed(self, **values: Any) -> Case:
        return replace(self, values={**self.values, **values})

    def rng(self, seed: int) -> np.random.Generator:
        """The source of this case's data, whatever else runs and in whatever order."""
        digest = hashlib.sha256(f"{seed}:{self.id}".encode()).digest()
        return np.random.Generator(np.random.PCG64(int.from_bytes(digest[:16], "little")))

    def in_profile(self, profile: str) -> bool:
        return PROFILES.index(self.profile) <= PROFILES.index(profile)
