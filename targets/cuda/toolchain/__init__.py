"""Finds and runs nvcc and g++, and caches what they make."""
