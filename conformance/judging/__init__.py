"""The checks: from a problem and a way to call a backend, to a verdict."""
