"""What mlcc compiles for: GPU descriptions, CUDA code generation, and the emulator."""
