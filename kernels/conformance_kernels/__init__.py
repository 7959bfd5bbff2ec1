"""Compiled quantization kernels for the CPU and CUDA."""
