"""DLPack, by which frameworks lend each other arrays. The structures are those of its `dlpack.h`."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # Kinds of device.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_BFLOAT = 4


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p), ("device_kind", c_int32), ("device_number", c_int32), ("rank", c_int32),
        ("kind", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64),
    )  # fmt: skip


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Borrowed(NamedTuple):
    """`capsule` gives the array back when it is collected. `strides` are in bytes."""

    capsule: Any
    pointer: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None

    def on_host(self) -> np.ndarray[Any, Any]:
        return _array_at(self.pointer, self.dtype, self.shape, self.strides, self.capsule)


def borrow(value: Any, stream: int | None) -> Borrowed:
    """Whatever still writes the array is ordered before the later work of `stream`."""
    capsule = value.__dlpack__() if stream is None else value.__dlpack__(stream=stream)
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.kind not in _KINDS or tensor.lanes != 1:
        raise TypeError(f"its elements are of DLPack's kind {tensor.kind}")
    if tensor.kind == _BFLOAT:
        import ml_dtypes  # noqa: F401  It teaches NumPy the name.
    name = _KINDS[tensor.kind]
    dtype = np.dtype(name if name == "bool" else f"{name}{tensor.bits}")
    strides = tuple(dtype.itemsize * stride for stride in tensor.strides[: tensor.rank]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    return Borrowed(capsule, (tensor.data or 0) + tensor.byte_offset, dtype, shape, strides)


def lend(owner: Any, pointer: int, dtype: np.dtype[Any], shape: tuple[int, ...], device: tuple[int, int]) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it, from an array that is never read, and so has the deleter."""
    is_bfloat = dtype.name == "bfloat16"
    capsule = _array_at(pointer, np.dtype(np.uint16) if is_bfloat else dtype, shape, None, owner).__dlpack__()
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.device_kind, tensor.device_number = device
    tensor.kind = _BFLOAT if is_bfloat else tensor.kind
    return capsule


def _array_at(
    pointer: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...] | None, owner: Any
) -> np.ndarray[Any, Any]:
    if 0 in shape:
        return np.empty(shape, dtype)
    layout = {
        "version": 3,
        "shape": shape,
        "strides": strides,
        "typestr": f"<u{dtype.itemsize}",
        "data": (pointer, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner)).view(dtype)
