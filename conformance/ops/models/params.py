"""Parameters that only the model ops have. Their values are strings, so that results can hold them."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from conformance.errors import InputError
from conformance.op.signature import Param, choice
from conformance.references.checkpoint.schemes import METHODS, ON_LOAD

_LONGEST_WORD = 72


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class Text(Param):
    """Free text. Its word in an id is safe in a shell, and a long one ends in a digest."""

    @classmethod
    def field(cls, default: str | None = None, **rest: Any) -> Any:
        return cls("", "text", default, **rest)

    def parse(self, raw: object) -> Any:
        if isinstance(raw, Mapping | list):
            raise InputError(f"{self.name} must be text, not {raw!r}")
        return super().parse(raw)

    def word(self, value: Any) -> str:
        word = re.sub(r"[^\w.+:-]+", "_", value, flags=re.ASCII).strip("_")
        return self.label + (word if 0 < len(word) <= _LONGEST_WORD else f"{word[-40:]}_{_digest(value)}")


class Settings(Text):
    """lm_eval's `name=value,...`, which may also be written as a mapping."""

    def parse(self, raw: object) -> Any:
        if raw is None:
            return None
        pairs = [f"{name}={value}" for name, value in raw.items()] if isinstance(raw, Mapping) else str(raw).split(",")
        for pair in pairs:
            if "=" not in pair or "," in pair:
                raise InputError(f"{self.name} holds name=value pairs with commas between them, not {pair!r}")
        return ",".join(sorted(pair.strip() for pair in pairs)) or None


class Expectations(Text):
    """For each pattern of layer names, what those layers must report."""

    def parse(self, raw: object) -> Any:
        if raw is None:
            return None
        if not (isinstance(raw, Mapping) and raw and all(isinstance(facts, Mapping) for facts in raw.values())):
            raise InputError(f'{self.name} maps layer names to facts, as in {{"*.q_proj": {{dtype: int8}}}}')
        plain = {str(name): {str(key): value for key, value in facts.items()} for name, facts in raw.items()}
        return json.dumps(plain, sort_keys=True, default=str)

    def word(self, value: Any) -> str:
        return self.label + _digest(value)


class _CacheType(Param):
    def parse(self, raw: object) -> Any:
        """`auto` is the same as unset, and `fp8_e4m3` as `fp8`."""
        value = super().parse("fp8" if raw == "fp8_e4m3" else raw)
        return None if value == "auto" else value


_QUANTIZATIONS = dict.fromkeys(ON_LOAD, 1) | {
    name: api for name, api in METHODS.items() if name not in ("none", *ON_LOAD)
}
KV_CACHE_DTYPE: Any = _CacheType("", "choice", label="kv_", choices=("auto", "fp8"), claimable=True, argument=True)
QUANTIZATION = choice(_QUANTIZATIONS, None, since=_QUANTIZATIONS)
