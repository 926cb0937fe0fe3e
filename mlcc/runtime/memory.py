"""GPU memory for arrays, and a pool that spares runs on a stream from allocating it.

`cudaMalloc` and `cudaFree` may wait for the whole device, so a run that called them would not be asynchronous.
"""

from __future__ import annotations

import weakref
from collections import deque

from mlcc.errors import DeviceError
from mlcc.runtime.library import Library

_SMALLEST_BYTES = 512
_MOST_FREE_LISTS = 256


class Allocation:
    """Device memory that is freed with this object."""

    def __init__(self, library: Library, context: int, size: int) -> None:
        self.pointer = library.create("device_allocate", context, size) if size else 0
        if self.pointer:
            library.release_with(self, library.call, "device_free", self.pointer)


class Lease:
    """An allocation that goes back to a pool's free list with this object. If the list is gone, it is freed."""

    def __init__(self, allocation: Allocation, free_list: deque[Allocation]) -> None:
        self.pointer = allocation.pointer
        Library.release_with(self, _put_back, allocation, weakref.ref(free_list))


def _put_back(allocation: Allocation, free_list: weakref.ref[deque[Allocation]]) -> None:
    """The garbage collector may call this in any thread at any time, so it takes no lock."""
    if (allocations := free_list()) is not None:
        allocations.append(allocation)


class MemoryPool:
    """Free lists, by stream and size. Memory is reused only on its own stream, so after the work enqueued on it."""

    def __init__(self, library: Library, context: int) -> None:
        self._library, self._context = library, context
        self._free_lists: dict[tuple[int, int], deque[Allocation]] = {}  # The most recently used last.

    def lease(self, size: int, stream: int) -> Lease | Allocation:
        """At least `size` bytes. Sizes are rounded to powers of two, so that a growing tensor seldom allocates."""
        if not size:
            return Allocation(self._library, self._context, 0)

        rounded = max(1 << (size - 1).bit_length(), _SMALLEST_BYTES)
        free_list = self._free_lists.pop((stream, rounded), deque())
        self._free_lists[stream, rounded] = free_list
        if len(self._free_lists) > _MOST_FREE_LISTS:
            del self._free_lists[next(iter(self._free_lists))]

        try:
            allocation = free_list.pop() if free_list else Allocation(self._library, self._context, rounded)
        except DeviceError:  # Memory is short, so none may stay idle or be rounded up.
            self.clear()
            return Allocation(self._library, self._context, size)
        return Lease(allocation, free_list)

    def clear(self) -> None:
        """Frees the idle allocations now, and the leased ones when they come back."""
        self._free_lists.clear()
