"""Runs compilers, and caches what they make."""
