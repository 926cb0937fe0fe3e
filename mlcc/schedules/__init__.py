"""Picks each kernel's schedule."""
