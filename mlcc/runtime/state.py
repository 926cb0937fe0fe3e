"""What a context keeps from one run to the next, if its model was compiled with `--state`."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from mlcc.errors import InputError
from mlcc.runtime.arrays import Array, Shape
from mlcc.runtime.library import Library
from mlcc.runtime.tensors import Tensor


class State:
    """`context.state`. Each method first waits for the context's runs."""

    def __init__(self, library: Library, context: int, lock: threading.RLock, settle: Callable[[], None]) -> None:
        """`settle` checks that the context is open, waits for it, and has it forget the sizes that it has set."""
        self._library, self._context, self._lock, self._settle = library, context, lock, settle
        self._tensors = library.state.tensors

    @property
    def length(self) -> int:
        """That of the axis which grows, and so of the longest row."""
        return self._length_and_rows()[0]

    @property
    def row_lengths(self) -> list[int]:
        """Each row's own. In a mask, a row's ones come last: this many, and one for each new token."""
        lengths = [ctypes.c_int64() for _ in range(self._length_and_rows()[1])]
        for row, length in enumerate(lengths):
            self._call("row_length", row, ctypes.byref(length))
        return [length.value for length in lengths]

    def reset(self) -> None:
        """Makes it empty again, or zeros where its size is fixed."""
        self._call("reset")

    def truncate(self, length: int) -> None:
        """Forgets all past this length, so that another continuation of the same prefix can follow."""
        self._call("state_truncate", _integer(length, "length"))

    def copy_from(self, source: State) -> None:
        with self._with(source):
            self._call("state_copy", source._context)

    def reset_row(self, row: int) -> None:
        """The other rows go on, and the length becomes that of the longest."""
        self._call("row_reset", _integer(row, "row"))

    def copy_row(self, row: int, source: State, source_row: int = 0) -> None:
        """Refills a row, as with a prompt that another context has read. A row past the end enlarges the batch."""
        with self._with(source):
            self._call("row_copy", _integer(row, "row"), source._context, _integer(source_row, "row"))

    def read(self) -> dict[str, Array]:
        """Each tensor by its input's name, in the type that it is stored in."""
        with self._lock:
            arrays = {
                x.name: np.empty(self._shape(index, x), x.dtype) for index, x in enumerate(self._tensors.values())
            }
            for index, array in enumerate(arrays.values()):
                self._call("state_read", index, array.ctypes.data)
            return {name: self._whole(name, array) for name, array in arrays.items()}

    def _whole(self, name: str, array: Array) -> Array:
        """From each rank's share."""
        peers, share = self._library.peers, self._library.state.shares.get(name)
        if not peers or not share:
            return array
        shape = *array.shape[: share.axis], int(self._tensors[name].shape[share.axis]), *array.shape[share.axis + 1 :]
        whole = np.empty(shape, array.dtype)
        for other, part in peers.gather((share, array)):
            whole[other.where] = part
        return whole

    def write(self, arrays: Mapping[str, Array]) -> None:
        """Sets some tensors. Any others that share a size with these are cut to it, or filled up with zeros."""
        checked = {name: self._checked(name, array) for name, array in arrays.items()}
        sizes: dict[str, int] = {}
        for name, array in checked.items():
            tensor = self._tensors[name]
            for dim, extent in zip(tensor.shape, array.shape, strict=True):
                if (sizes.setdefault(dim, extent) if isinstance(dim, str) else dim) != extent:
                    note = f" with {dim} = {sizes[dim]}" if isinstance(dim, str) else ""
                    raise tensor.mismatch("shape", array.dtype, array.shape, note)

        with self._lock:
            for name, whole in checked.items():
                share = self._library.state.shares.get(name)
                array = np.ascontiguousarray(whole[share.where]) if share else whole
                shape = (ctypes.c_int64 * array.ndim)(*array.shape)
                self._call("state_write", list(self._tensors).index(name), shape, array.ctypes.data)

    def _checked(self, name: str, given: Array) -> Array:
        if (tensor := self._tensors.get(name)) is None:
            raise InputError(f"the model has no state named {name!r}", needed=", ".join(map(repr, self._tensors)))
        array = np.asarray(given)
        if array.ndim != len(tensor.shape):
            raise tensor.mismatch("shape", array.dtype, array.shape)
        if ("float" in array.dtype.name) != ("float" in tensor.dtype.name):
            raise tensor.mismatch("type", array.dtype, array.shape)
        return np.asarray(array, tensor.dtype, order="C")

    def _shape(self, index: int, tensor: Tensor) -> Shape:
        extents = (ctypes.c_int64 * len(tensor.shape))()
        self._call("state_shape", index, extents)
        return tuple(extents)

    def _length_and_rows(self) -> tuple[int, int]:
        length, rows = ctypes.c_int64(), ctypes.c_int64()
        self._call("state_length", ctypes.byref(length), ctypes.byref(rows))
        return length.value, rows.value

    @contextmanager
    def _with(self, source: State) -> Iterator[None]:
        """Locks both in a fixed order, so that two threads may copy in opposite directions."""
        if not isinstance(source, State) or source._library is not self._library:
            raise InputError("a state can be copied only from that of another context of the same model")
        first, second = sorted((self, source), key=id)
        with first._lock, second._lock:
            source._settle()
            yield

    def _call(self, function: str, *arguments: Any) -> None:
        with self._lock:
            self._settle()
            self._library.call(function, self._context, *arguments)


def _integer(value: int, what: str) -> int:
    if not isinstance(value, Integral) or not -(2**63) <= value < 2**63:
        raise InputError(f"{value!r} is not a {what}", needed="an integer")
    return int(value)
