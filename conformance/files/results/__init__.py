"""The results of a run: their model, their file, and what they say about the run as a whole."""

from .files import dump_results, parse_results, read_results, write_atomically, write_results
from .model import (
    API_CHECK,
    BACKEND_FAULTS,
    DECLARATION_CHECK,
    FAILING,
    FORMAT,
    SETUP_CHECK,
    SIZE_CHECK,
    SKIPPED,
    STATUSES,
    Brief,
    CaseResult,
    Diagnosis,
    Key,
    Results,
    Status,
)
from .outcome import is_inconclusive, is_required_skip, objections
