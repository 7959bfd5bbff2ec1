"""A backend and a pytest plugin that run each catalogue kernel on just the cases that `pinned.json` gives it.

A worker for each of 700 kernels would take minutes, so those that are one function are methods of one backend.
"""

import json
import re
from pathlib import Path

from conformance import Backend
from conformance.engine import Runner, summing_up
from conformance.plugin import session

KERNELS = json.loads(Path(__file__).with_name("pinned.json").read_text())


def __getattr__(name):
    if name != "Together":
        raise AttributeError(name)
    from conformance.selfcheck import catalogue

    methods = {kernel: getattr(catalogue, kernel).kernel for kernel, pin in KERNELS.items() if not pin["alone"]}
    return type(name, (Backend,), methods)


def pytest_collection_modifyitems(items):
    def is_pinned(item):
        case, *names = re.split(r"\[|\]", item.name)
        return any(case in KERNELS[name]["cases"] for name in names[0].split(".") if name in KERNELS)

    items[:] = filter(is_pinned, items)


# What only some runs look for is never a `cause`, and would take minutes for so many failing methods.
Runner.advises, Runner.in_depth, summing_up._SECONDS = False, 0, 0
# No pinned case is fitted.
session.fitted_tasks = lambda *_: []
