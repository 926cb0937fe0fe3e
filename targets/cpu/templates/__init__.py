"""The CPU's families of kernels."""
