"""Certificates: what an edition of the suites asks of a backend, the bundle that shows it, and its verifier."""
