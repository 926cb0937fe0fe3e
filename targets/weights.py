"""Writes a model's weights to one file, each distinct array once."""

from __future__ import annotations

import hashlib
from typing import BinaryIO

import numpy as np

from mlcc.errors import InternalError
from mlcc.ir.residency import release_pages
from mlcc.ir.types import Array
from mlcc.plan.kernels import Buffer
from mlcc.targets.template import Packing

ALIGNMENT = 256


class WeightWriter:
    """Streams arrays to `file`, so that only one packed copy is in memory at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._by_content: dict[bytes, int] = {}
        self._by_buffer: dict[tuple[Buffer, Packing | None], int] = {}
        self._digest = hashlib.sha256()
        self.bytes = 0
        self.lengths: dict[int, int] = {}  # The padded bytes of the array at each offset.

    def add_buffer(self, buffer: Buffer, packing: Packing | None) -> int:
        """The offset of a weight buffer's values, rearranged as its kernel wants them."""
        if (buffer, packing) not in self._by_buffer:
            if buffer.array is None:
                raise InternalError("a weight buffer has no values")
            array = buffer.array.astype(buffer.dtype.numpy, copy=False)
            self._by_buffer[buffer, packing] = self.add(packing(array) if packing else array)
            release_pages()
        return self._by_buffer[buffer, packing]

    def add(self, array: Array) -> int:
        """The offset of the array's elements, in row-major order."""
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(content).digest()
        if digest not in self._by_content:
            self._by_content[digest] = self.bytes
            self._digest.update(digest)
            padding = -len(content) % ALIGNMENT if content else ALIGNMENT  # Even an empty array's address is valid.
            self._file.write(content)
            self._file.write(bytes(padding))
            self.lengths[self.bytes] = len(content) + padding
            self.bytes += len(content) + padding
        return self._by_content[digest]

    def finish(self) -> str:
        """Ends the file with a digest of its content, by which a library knows its own weights, and returns that."""
        if not self.bytes:
            self.add(np.empty(0, np.uint8))  # The runtime points empty tensors at the weights.
        digest = self._digest.hexdigest()
        self._file.write(digest.encode())
        return digest
