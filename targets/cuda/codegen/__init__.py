"""Spells out a problem's expressions, and the files around them, as CUDA."""
