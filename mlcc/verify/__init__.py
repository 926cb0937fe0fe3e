"""Checks a build against onnxruntime, and finds the kernel at which it goes wrong."""
