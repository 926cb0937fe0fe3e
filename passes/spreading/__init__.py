"""Rewrites the few operators whose plain form leaves most of a device idle, or reads its weights many times."""

from mlcc.passes.spreading.experts import group_by_expert
from mlcc.passes.spreading.rows import spread_long_rows

__all__ = ["group_by_expert", "spread_long_rows"]
