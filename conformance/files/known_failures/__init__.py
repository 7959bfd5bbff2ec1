"""Known failures: lists of cases that a backend is expected to fail, each with its reason.

They are applied to a runner's results from outside, so that a certificate never sees them.
"""
