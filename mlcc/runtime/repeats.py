"""Runs again on NumPy arrays like the last run's, for a few microseconds of Python. A small model takes no more."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlcc.runtime.arrays import Array, Shape
from mlcc.runtime.library import Library

# Several times quicker than `array.ctypes.data`. It raises for an array that is empty, read-only or not contiguous.
_first_byte, _address_of = ctypes.c_char.from_buffer, ctypes.addressof


class RepeatedRun:
    """It holds for as long as the context's sizes do."""

    def __init__(
        self,
        library: Library,
        context: int,
        asked: Sequence[str] | None,
        fed: Mapping[str, Shape],
        results: Mapping[str, Shape],
    ) -> None:
        inputs, outputs = library.interface.inputs, library.interface.outputs
        names = library.interface.select_outputs(asked)
        self._asked = None if asked is None else list(asked)
        self._inputs = [(list(inputs).index(name), name, shape, inputs[name].dtype) for name, shape in fed.items()]
        self._outputs = [(list(outputs).index(name), results[name], outputs[name].dtype) for name in names]
        self._pointers = (ctypes.c_void_p * len(inputs))(), (ctypes.c_void_p * len(outputs))()
        self._library, self._context = library, context

    def run(self, asked: Sequence[str] | None, feeds: Any) -> list[Array] | None:
        """None if anything differs, which leaves the checks and their errors to the general path."""
        is_same_call = (asked is None or type(asked) is list) and asked == self._asked
        if not is_same_call or type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None

        sources, destinations = self._pointers
        results = []
        try:
            for position, name, shape, dtype in self._inputs:
                array = feeds[name]
                if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                    return None
                address = sources[position] = _address_of(_first_byte(array))  # type: ignore[arg-type]
                if address % dtype.itemsize:
                    return None
            for position, shape, dtype in self._outputs:
                results.append(np.empty(shape, dtype))
                destinations[position] = _address_of(_first_byte(results[-1]))  # type: ignore[arg-type]
        except (KeyError, TypeError, ValueError):
            return None

        self._library.call("run", self._context, sources, destinations)
        return results
