"""Spells out the parts of kernels that are particular to a problem."""
