"""Writes a model's weights to one file, each distinct array once."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from typing import BinaryIO

import numpy as np

from mlcc.errors import InternalError
from mlcc.ir.replaceable import weights_are_replaceable
from mlcc.ir.residency import release_pages
from mlcc.ir.types import Array
from mlcc.plan.kernels import Buffer, Kernel, Plan, Port
from mlcc.targets.template import Packing

ALIGNMENT = 256
DIGEST_BYTES = 64


class WeightFile:
    """Streams arrays to `file`, so that only one packed copy is in memory at a time. Targets share it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._by_content: defaultdict[bytes, list[tuple[range, Kernel | None]]] = defaultdict(list)
        self._digest = hashlib.sha256()
        self.bytes = 0

    def add(self, array: Array, reader: Kernel | None) -> range:
        """The padded bytes that hold the array's elements, in row-major order."""
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(content).digest()
        for stored, first_reader in self._by_content[digest]:
            if not weights_are_replaceable() or _is_same_layer(reader, first_reader):
                return stored

        padding = -len(content) % ALIGNMENT if content else ALIGNMENT  # Even an empty array's address is valid.
        stored = range(self.bytes, self.bytes + len(content) + padding)
        self._by_content[digest].append((stored, reader))
        self._digest.update(digest)
        self._file.write(content)
        self._file.write(bytes(padding))
        self.bytes = stored.stop
        return stored

    def finish(self, code_digest: str) -> str:
        """Ends the file with a digest, and returns that. Its first half is of the code, and its second of the values.

        So a library knows both its own weights, and others that fit it.
        """
        digest = code_digest[: DIGEST_BYTES // 2] + self._digest.hexdigest()[: DIGEST_BYTES // 2]
        self._file.write(digest.encode())
        return digest


def _is_same_layer(first: Kernel | None, second: Kernel | None) -> bool:
    """In another plan, or for another target. Its weights are then equal whatever their values."""
    return first is not None and second is not None and first is not second and first.origins == second.origins


class WeightWriter:
    """One target's part of the file. Its offsets are into a copy of just that part, unless it is read `in_place`."""

    def __init__(self, file: WeightFile, plan: Plan, *, in_place: bool = False) -> None:
        self._file, self._plan, self._in_place = file, plan, in_place
        self._readers = {buffer: kernel for kernel in reversed(plan.kernels) for buffer in kernel.buffers}
        self._offsets: dict[range, int] = {}
        self._by_buffer: dict[tuple[Buffer, Packing | None], int] = {}
        self.bytes = 0
        self.lengths: dict[int, int] = {}  # The padded bytes of the array at each offset.

    def sibling(self) -> WeightWriter:
        """For another part of the same target's."""
        return WeightWriter(self._file, self._plan, in_place=self._in_place)

    def add_buffer(self, buffer: Buffer, packing: Packing | None) -> int:
        """The offset of a weight buffer's values, rearranged as its kernel wants them."""
        if (buffer, packing) not in self._by_buffer:
            if buffer.array is None:
                raise InternalError("a weight buffer has no values")
            array = buffer.array.astype(buffer.dtype.numpy, copy=False)
            self._by_buffer[buffer, packing] = self.add(packing(array) if packing else array, self._readers.get(buffer))
            release_pages()
        return self._by_buffer[buffer, packing]

    def add_default(self, port: Port) -> int:
        return self.add(np.asarray(port.default).astype(port.type.dtype.numpy, copy=False))

    def add(self, array: Array, reader: Kernel | None = None) -> int:
        """The offset of the array's elements, in row-major order."""
        stored = self._file.add(array, reader)
        if stored not in self._offsets:
            offset = self._offsets[stored] = stored.start if self._in_place else self.bytes
            self.lengths[offset] = len(stored)
            self.bytes += len(stored)
        return self._offsets[stored]

    def finish(self) -> None:
        if not self.bytes:
            self.add(np.empty(0, np.uint8))  # The runtime points empty tensors at the weights.

    def pieces(self) -> list[range]:
        """The bytes of the file that make up the copy, in its order."""
        pieces: list[range] = []
        for stored in self._offsets:
            follows = pieces and pieces[-1].stop == stored.start
            pieces.append(range(pieces.pop().start, stored.stop) if follows else stored)
        return pieces
