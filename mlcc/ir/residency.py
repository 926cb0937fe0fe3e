"""Keeps a large model's weights out of the compiler's memory.

External data is mapped from its file. Weights that passes make live on the heap up to a budget, and past it in mapped
scratch files. Mapped pages can be given back at any time, because reading them again merely fetches them again.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from mlcc.cache import cache_folder
from mlcc.ir.types import Array

HEAP_BUDGET = 512 << 20
_LARGE = 64 << 10  # Smaller arrays are not worth the accounting.
_SCRATCH_BYTES = 1 << 30  # Arrays share a file, since each mapping holds a file descriptor.

_lock = threading.Lock()
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_on_heap: dict[int, int] = {}  # The bytes of each large array that is kept there, by its `id`.
_scratch: weakref.WeakSet[_ScratchFile] = weakref.WeakSet()  # At most the one that is being filled.


def map_file(path: Path) -> Array:
    """The bytes of a file, read only when they are used."""
    if not path.stat().st_size:
        return np.zeros(0, np.uint8)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with _lock:
        _mappings.add(mapping)
    return np.frombuffer(mapping, np.uint8)


def release_pages() -> None:
    """Gives back the mapped pages that have been read. Every array stays valid."""
    with _lock:
        for mapping in list(_mappings):
            mapping.madvise(mmap.MADV_DONTNEED)


def keep(array: Array) -> Array:
    """The same values, in a place where they can stay until the compiler is done."""
    owner = _owner(array)
    if not _LARGE <= array.nbytes <= owner.nbytes or id(owner) in _on_heap or _is_mapped(owner):
        return array
    release_pages()  # Those that it was made from.
    if sum(list(_on_heap.values())) + owner.nbytes > HEAP_BUDGET:
        try:
            return _spill(array)
        except OSError:
            pass  # With no room on the disk, memory may yet suffice.
    _on_heap[id(owner)] = owner.nbytes
    weakref.finalize(owner, _on_heap.pop, id(owner))
    return array


def _owner(array: Array) -> Array:
    """The array that this one is a view of. `as_strided` puts an object of another kind between the two."""
    base = array.base
    while base is not None:
        array = base if isinstance(base, np.ndarray) else array
        base = getattr(base, "base", None)
    return array


def _is_mapped(owner: Array) -> bool:
    return isinstance(owner.base, memoryview) and isinstance(owner.base.obj, mmap.mmap)


def _spill(array: Array) -> Array:
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))  # As it lies, to need no copy.
    content = np.ascontiguousarray(array.transpose(order))
    with _lock:
        file = next((scratch for scratch in _scratch if scratch.filled + content.nbytes <= len(scratch)), None)
        if file is None:
            file = _ScratchFile.create(max(_SCRATCH_BYTES, content.nbytes))
            _scratch.clear()
            _scratch.add(file)
            _mappings.add(file)
        return file.append(content).transpose(np.argsort(order))


class _ScratchFile(mmap.mmap):
    """A sparse file with no name, which is gone once no array lies in it."""

    filled = 0
    _descriptor: int

    @staticmethod
    def create(size: int) -> _ScratchFile:
        cache_folder().mkdir(parents=True, exist_ok=True)  # The temporary folder is often memory itself.
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            file.truncate(size)
            scratch = _ScratchFile(file.fileno(), size, access=mmap.ACCESS_READ)
            scratch._descriptor = os.dup(file.fileno())
        weakref.finalize(scratch, os.close, scratch._descriptor)
        return scratch

    def append(self, content: Array) -> Array:
        """Written through the file, so that no page becomes resident and a full disk is an error, not a signal."""
        start = self.filled
        with open(self._descriptor, "wb", closefd=False) as file:
            file.seek(start)
            file.write(content.reshape(-1).view(np.uint8).data)
        self.filled += content.nbytes + -content.nbytes % mmap.PAGESIZE
        return np.frombuffer(self, np.uint8, content.nbytes, start).view(content.dtype).reshape(content.shape)
