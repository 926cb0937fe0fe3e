"""Groups nodes into kernels."""

from mlcc.passes.fusion.grouping import fuse

__all__ = ["fuse"]
