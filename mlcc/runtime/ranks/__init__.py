"""Runs a model that several devices share. Only this package needs MPI."""
