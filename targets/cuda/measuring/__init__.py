"""Compiles the tuner's candidates, and launches them as a model would."""
