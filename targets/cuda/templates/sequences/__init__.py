"""Scans, sorts and scatters."""
