"""Correct torch kernels whose steps can be replaced one by one. They share no code with the references."""
