"""Backends run in worker processes, so that a fault or a global setting of one costs no other."""
