"""Builds and times the tuner's candidates on this machine."""
