"""Decoders: a block format into a matrix."""
