"""The smallest error of gain that `generate` names in every layer of a model, in each format.

    python benchmarks/layer_gain.py

The backend is `torch`, with the results of all its products multiplied. Each layer is judged on the reference's inputs,
so that is as hard to see as the same error in that layer alone.
"""

import functools
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.backends.torch import Torch
from conformance.cases.inputs import build_problems
from conformance.cases.suites import make_case
from conformance.engine.foreground import Foreground
from conformance.executors.inspection import declarations
from conformance.models import tiny

_ERRORS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.0125, 0.015, 0.02, 0.03, 0.05)
_PRODUCTS = ("scaled_mm", "mx_matmul", "awq_matmul", "awq_moe", "moe", "gguf_matmul", "gguf_matvec")
_MODELS = {
    "FP8, static scales": ("llama-fp8", None),
    "FP8 on load": ("llama", "fp8"),
    "FP8, experts": ("moe-fp8", None),
    "INT8": ("llama-compressed-int8", None),
    "INT8 on load, experts": ("moe", "int8"),
    "MXFP4 on load": ("llama", "mxfp4"),
    "MXFP4 on load, experts": ("moe", "mxfp4"),
    "4-bit integers": ("llama-compressed-int4", None),
    "AWQ, fused experts": ("moe-awq", None),
    "GGUF": ("llama-gguf", None),
}


class Scaled(Torch):
    gain = 1.0

    def setup(self) -> None:
        super().setup()
        for name in {name for name, declaration in declarations(Torch) if declaration.op in _PRODUCTS}:
            setattr(self, name, self._scaled(getattr(Torch(), name)))

    def _scaled(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(kernel)(lambda **arguments: kernel(**arguments) * self.gain)


def _names_all(backend: Foreground, path: Path, quantization: str | None, gain: float) -> bool:
    vars(backend.host.backend)["gain"] = gain
    case = make_case("generate", "greedy", path=str(path), quantization=quantization, max_new_tokens=1)
    (method,) = backend.info.claiming("generate", case.params)[0]
    layers = backend.examine(case, method, build_problems(case, 0)).verdict.details["layers"]
    is_gguf = any(path.glob("*.gguf"))  # its embedding goes through no product
    return bool(len(layers["wrong"]) >= layers["checked"] - is_gguf)


def _least(backend: Foreground, path: Path, quantization: str | None, start: float) -> str:
    errors = (error for error in _ERRORS if error >= start)
    seen = (error for error in errors if all(_names_all(backend, path, quantization, 1 + e) for e in (error, -error)))
    return next((f"{error:.2%}" for error in seen), f"over {_ERRORS[-1]:.0%}")


def _in_bfloat16(path: Path, folder: Path) -> Path:
    copy = Path(shutil.copytree(path, folder / path.name, dirs_exist_ok=True))
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    return copy


def main() -> None:
    backend = Foreground(f"{__file__}:Scaled")
    print("| Format | float16 | bfloat16 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for title, (name, quantization) in _MODELS.items():
            path, coarse = tiny.checkpoint(name), ""
            if "gguf" not in name:  # no error within bfloat16's unit can be seen
                coarse = _least(backend, _in_bfloat16(path, Path(folder)), quantization, 2**-8)
            print(f"| {title} | {_least(backend, path, quantization, 0)} | {coarse} |", flush=True)


if __name__ == "__main__":
    main()
