"""The harness, tried on kernels whose verdict is known."""
