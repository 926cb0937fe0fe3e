"""Moves pairs of inputs and outputs into the context, and gives a language model its sampler."""
