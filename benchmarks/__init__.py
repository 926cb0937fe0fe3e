"""Measurements of speed. They need a GPU, or data that was measured on one."""
