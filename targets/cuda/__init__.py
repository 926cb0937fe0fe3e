"""CUDA code generation: kernel templates, the host runtime and nvcc."""
