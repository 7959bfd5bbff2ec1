"""From suites and claims to cases, their gate and their inputs."""

from conformance.cases.case import PROFILES, Case
from conformance.cases.claims import BackendInfo, Declined, Method
from conformance.cases.inputs import build_problems
from conformance.cases.shipped import data_root, load_cases
from conformance.cases.suites import make_case
from conformance.cases.tasks import Task, tasks_of

__all__ = [
    "PROFILES", "BackendInfo", "Case", "Declined", "Method", "Task", "build_problems", "data_root", "load_cases",
    "make_case", "tasks_of",
]  # fmt: skip
