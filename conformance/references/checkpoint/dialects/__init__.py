"""A reader for each tool's `quantization_config`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from conformance.errors import InputError, suggest
from conformance.references.checkpoint.configs import Config, matches
from conformance.references.checkpoint.dialects import compressed, floats, quark, weight_only

_READERS: dict[str, Callable[[Mapping[str, Any]], Config]] = {
    "fp8": floats.fp8,
    "mxfp4": floats.mxfp4,
    "modelopt": floats.modelopt,
    "quark": quark.quark,
    "compressed-tensors": compressed.compressed_tensors,
    "awq": weight_only.awq,
    "gptq": weight_only.gptq,
    "auto-round": weight_only.auto_round,
    "bitsandbytes": weight_only.bitsandbytes,
    "mlx": weight_only.mlx,
}


def read_config(settings: Any) -> Config:
    """Raises `InputError`, to which the caller adds the file."""
    if not settings:
        return Config()
    try:
        method = str(settings.get("quant_method")).lower().replace("_", "-")
        if method not in _READERS:
            raise InputError(f"the quant_method {method!r} is unknown; {suggest(method, _READERS)}")
        config = _READERS[method](settings)
        for pattern in (*config.ignored, *(pattern for pattern, _ in config.rules)):
            matches(pattern, "")
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"quantization_config lacks {error}") from None
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise InputError(f"quantization_config is malformed ({error})") from None
    return config
