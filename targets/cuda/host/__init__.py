"""Writes the host side of a model: its launches, its header, and the library that holds them."""
