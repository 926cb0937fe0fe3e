"""GPU memory for arrays, and a pool that spares runs on a stream from allocating it.

`cudaMalloc` and `cudaFree` may wait for the whole device, so a run that called them would not be asynchronous.
"""

from __future__ import annotations

import weakref
from collections import deque

from mlcc.errors import DeviceError
from mlcc.runtime.library import Library

_SMALLEST_BLOCK_BYTES = 512
_MOST_SHELVES = 256


class Block:
    """One allocation, freed with this object."""

    def __init__(self, library: Library, context: int, size: int) -> None:
        self.pointer = library.create("device_allocate", context, size) if size else 0
        if self.pointer:
            library.release_with(self, library.call, "device_free", self.pointer)


class Lease:
    """A block of a pool, which goes back to its shelf with this object. If the shelf is gone, the block is freed."""

    def __init__(self, block: Block, shelf: deque[Block]) -> None:
        self.pointer = block.pointer
        Library.release_with(self, _put_back, block, weakref.ref(shelf))


def _put_back(block: Block, shelf: weakref.ref[deque[Block]]) -> None:
    """The garbage collector may call this in any thread at any time, so it takes no lock."""
    if (blocks := shelf()) is not None:
        blocks.append(block)


class Pool:
    """Idle blocks, by stream and size. One is reused only on its own stream, so after all that was enqueued for it."""

    def __init__(self, library: Library, context: int) -> None:
        self._library, self._context = library, context
        self._shelves: dict[tuple[int, int], deque[Block]] = {}  # The most recently used last.

    def lease(self, size: int, stream: int) -> Lease | Block:
        """At least `size` bytes. Sizes are rounded to powers of two, so that a growing tensor seldom allocates."""
        if not size:
            return Block(self._library, self._context, 0)

        rounded = max(1 << (size - 1).bit_length(), _SMALLEST_BLOCK_BYTES)
        shelf = self._shelves[stream, rounded] = self._shelves.pop((stream, rounded), deque())
        if len(self._shelves) > _MOST_SHELVES:
            del self._shelves[next(iter(self._shelves))]

        try:
            return Lease(shelf.pop() if shelf else Block(self._library, self._context, rounded), shelf)
        except DeviceError:  # Memory is short, so none may stay idle or be rounded up.
            self.clear()
            return Block(self._library, self._context, size)

    def clear(self) -> None:
        """Frees the idle blocks now, and the leased ones when they come back."""
        self._shelves.clear()
