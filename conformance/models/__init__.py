"""Whole models: find a checkpoint, run it through a backend and through the reference, and compare."""
