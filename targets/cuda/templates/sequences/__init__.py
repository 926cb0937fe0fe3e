"""Scans, sorts, searches, scatters and suppression."""
