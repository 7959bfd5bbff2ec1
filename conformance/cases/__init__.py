"""From suites and claims to cases, their gate and their inputs."""

from .case import PROFILES, Case, Source
from .claims import KERNELS_KEY, LAYOUTS, BackendInfo, Declined, Method
from .inputs import build_problems
from .shipped import data_root, is_shipped, load_cases, read_suites
from .suites import load_suite, make_case
from .tasks import Task, each_once, fitted_tasks, tasks_of
