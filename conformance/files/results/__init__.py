"""The results of a run: their model, their file, and what they say about the run as a whole."""

from conformance.files.results.model import CaseResult, Results, Status

__all__ = ["CaseResult", "Results", "Status"]
