"""What a results file records about the machine and the backends."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from conformance import __version__
from conformance.cases import LAYOUTS, BackendInfo, Method
from conformance.gating.hardware import Machine


def describe_environment(machine: Machine) -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("torch", "numpy", "gguf")}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "system": platform.system(),
        "cpu": machine.cpu,
        "gpus": [asdict(gpu) for gpu in machine.gpus],
        "facts": machine.facts(),
        "versions": {"quant-conformance": __version__, "python": platform.python_version(), **versions},
    }


def describe_backend(info: BackendInfo) -> dict[str, Any]:
    """Its claims. `hardware` and `description` are added by the process that ran it."""
    methods = [_describe_method(method) for method in info.methods]
    return {"spec": info.spec, "device": info.device, "api": info.api, "staged": info.staged, "methods": methods}


def _describe_method(method: Method) -> dict[str, Any]:
    described = {
        "name": method.name,
        "op": method.op,
        "claims": {name: list(values) for name, values in method.claims.items()},
        "accepts": sorted(method.accepts),
        "numerics": method.numerics.declared(),
        "conventions": method.numerics.conventions() or None,
        "requires": method.requires,
        "where": method.where,
        "layouts": list(method.layouts) if method.layouts != LAYOUTS else None,
        "padding": dict(method.padding) or None,
        "returns_workspace": method.returns_workspace or None,
    }
    return {key: value for key, value in described.items() if value is not None}
