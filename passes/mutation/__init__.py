"""Partially equivalent mutants of products, with corrections that make them equivalent."""

from mlcc.passes.mutation.listing import moves

__all__ = ["moves"]
