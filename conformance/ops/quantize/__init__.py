"""Quantizers: a matrix into a block format."""
