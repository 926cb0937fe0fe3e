"""Where mlcc keeps what it can rebuild."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$MLCC_CACHE_DIR`, or else `mlcc` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("MLCC_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mlcc"
