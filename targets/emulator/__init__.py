"""Runs generated CUDA source on the CPU. docs/emulator.md describes it."""
