"""Scans, sorts, scatters and suppression."""
