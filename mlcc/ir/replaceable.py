"""Whether the compiler may rely on the values of constants.

Under `--refittable` it may not drop a bias for being zero, merge two weights for being equal, or write one into a
kernel's code. Few places do those, but they lie in the importer, the passes and the writer alike, and are reached
through the search. So this is ambient, as NumPy's error state is.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mlcc.ir.types import Array, DType

_are_replaceable = ContextVar("are_replaceable", default=False)


@contextmanager
def replaceable_weights(enabled: bool) -> Iterator[None]:
    token = _are_replaceable.set(enabled)
    try:
        yield
    finally:
        _are_replaceable.reset(token)


def weights_are_replaceable() -> bool:
    return _are_replaceable.get()


def may_change(array: Array) -> bool:
    """Only floats are taken to be weights. Integers are shapes, indices and zero points."""
    return weights_are_replaceable() and DType.of(array.dtype).is_float
