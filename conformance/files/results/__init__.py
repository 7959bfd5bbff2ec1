"""The results of a run: their model, their file, and what they say about the run as a whole."""

from conformance.files.results.model import BACKEND_FAULTS, FAILING, SKIPPED, CaseResult, Key, Results, Status

__all__ = ["BACKEND_FAULTS", "FAILING", "SKIPPED", "CaseResult", "Key", "Results", "Status"]
