"""What the emulator executed."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from mlcc.runtime.library import Library

_NAMES = ("launches", "tensor_core_macs", "wgmma_macs")


class Counters:
    """Those of the last run of any of a model's contexts. Only the strict emulator sees the bytes that are written."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.last = dict.fromkeys(_NAMES, 0)
        self.written_bytes = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        before = self._totals()
        yield
        *counts, self.written_bytes = (after - earlier for after, earlier in zip(self._totals(), before, strict=True))
        self.last = dict(zip(_NAMES, counts, strict=True))

    def _totals(self) -> list[int]:
        totals = (ctypes.c_uint64 * len(_NAMES))()
        self._library.emulator_function("counters")(totals)
        written_bytes = self._library.emulator_function("written_bytes")
        written_bytes.restype = ctypes.c_uint64
        return [*totals, written_bytes()]
