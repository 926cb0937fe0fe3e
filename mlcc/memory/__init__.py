"""Fits a scheduled model into `--memory`, by repeating launches and by swapping to the host.

It works on launches and not on nodes. So no pass can undo it, it needs no new kernel, and no result changes by a bit.
"""

from mlcc.memory.fitting import fit_memory

__all__ = ["fit_memory"]
