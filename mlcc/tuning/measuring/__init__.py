"""Checking and timing candidates, in a process that may crash or hang without harm."""
