"""Arrays and streams, from NumPy, PyCUDA and anything with the CUDA array interface or DLPack."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mlcc.errors import InputError
from mlcc.runtime import dlpack
from mlcc.runtime.gpu import ordinal_of
from mlcc.runtime.library import Library
from mlcc.runtime.memory import Allocation, Lease
from mlcc.runtime.tensors import Tensor

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

LEGACY_STREAM = 1  # The array interface has no 0: it calls the default stream by CUDA's other name for it.


class ArrayView(NamedTuple):
    """An array of the right type whose elements are dense and row-major. `owner` keeps its memory alive."""

    owner: Any
    pointer: int
    shape: Shape
    on_device: bool
    stream: int | None = None  # Work on the array may still be pending there.
    read_only: bool = False


class DeviceArray:
    """GPU memory, released with this object. Any framework's `from_dlpack` shares it, as does `cupy.asarray`."""

    def __init__(
        self, library: Library, memory: Allocation | Lease, shape: Shape, dtype: np.dtype[Any], stream: Any = None
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._library, self._memory, self._stream = library, memory, stream
        self.pointer = memory.pointer

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        stream = None if self._stream is None else stream_handle(self._stream)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer, False),
            "strides": None,
            "stream": stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self._library.is_emulated else (dlpack.CUDA, ordinal_of(self.pointer))

    def __dlpack__(
        self, *, stream: int | None = None, dl_device: Any = None, copy: bool | None = None, **_: Any
    ) -> Any:
        """If the consumer's stream is another than the run's, this waits for the run."""
        if copy or tuple(dl_device or self.__dlpack_device__()) != self.__dlpack_device__():
            raise BufferError("the array can only be shared where it is; get() copies it to the host")
        if self._stream is not None and self.nbytes and stream not in (-1, stream_handle(self._stream)):
            byte = np.empty(1, np.uint8)
            self._library.call("device_copy", byte.ctypes.data, self.pointer, 1, stream_handle(self._stream))
        return dlpack.lend(self, self.pointer, self.dtype, self.shape, self.__dlpack_device__())

    def set(self, array: Array) -> None:
        """Copies a host array of the same shape into this one."""
        if np.shape(array) != self.shape:
            raise InputError(f"an array of shape {np.shape(array)} does not fit one of shape {self.shape}")
        dense = np.asarray(array, self.dtype, order="C")
        self._library.call("device_copy", self.pointer, dense.ctypes.data, self.nbytes, stream_handle(self._stream))

    def get(self) -> Array:
        """A copy on the host, made once the run that writes it has finished."""
        array = np.empty(self.shape, self.dtype)
        self._library.call("device_copy", array.ctypes.data, self.pointer, self.nbytes, stream_handle(self._stream))
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be read by the host without a copy")
        return np.asarray(self.get(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)})"


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a PyCUDA, PyTorch or CuPy stream, or of a number. None is the default stream."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for attribute in ("handle", "cuda_stream", "ptr"):
        stream = getattr(stream, attribute, stream)
    if stream is not None and not (isinstance(stream, int) and stream >= 0):
        raise InputError(f"{stream!r} is not a CUDA stream", needed="a PyCUDA, PyTorch or CuPy stream, or its handle")
    return stream or LEGACY_STREAM


def is_pycuda(value: object) -> bool:
    """PyCUDA is never imported here: whoever has one of its arrays has imported it already."""
    module = sys.modules.get("pycuda.gpuarray")
    return module is not None and isinstance(value, module.GPUArray)


def empty_like_pycuda(example: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """A new `GPUArray`, from the same memory pool as the example."""
    return sys.modules["pycuda.gpuarray"].GPUArray(shape, dtype, allocator=example.allocator)


def leading_part(array: Any, shape: Shape) -> Any:
    """The dense tensor at the start of an array that has room for its bound."""
    if tuple(array.shape) == shape:
        return array
    if isinstance(array, DeviceArray):
        return DeviceArray(array._library, array._memory, shape, array.dtype, array._stream)
    part = array.ravel()[: math.prod(shape)].reshape(shape)
    return part.copy() if isinstance(part, np.ndarray) else part  # A view would keep the whole bound alive.


def view_of(value: Any, tensor: Tensor) -> ArrayView:
    """Checks that the value has the tensor's type and rank. Only a host array is ever copied."""
    if is_pycuda(value):
        pointer = int(value.gpudata) if value.size else 0
        return _device_view(value, tensor, pointer, value.dtype, tuple(value.shape), value.strides, None)

    interface = None if isinstance(value, np.ndarray) else getattr(value, "__cuda_array_interface__", None)
    if not interface and not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return _borrowed_view(value, tensor)
    if not interface:
        array = _host_array(value, tensor)
        return ArrayView(array, array.ctypes.data, array.shape, on_device=False)

    if interface.get("mask") is not None:
        raise InputError(f"{tensor.name!r} is a masked array")
    dtype = np.dtype(interface["typestr"])
    if dtype == np.dtype("V2") and tensor.dtype.name == "bfloat16":  # The interface has no name for it.
        dtype = tensor.dtype

    shape, strides = tuple(interface["shape"]), interface.get("strides")
    pointer, read_only = interface["data"]
    view = _device_view(value, tensor, pointer or 0, dtype, shape, strides, interface.get("stream"))
    return view._replace(read_only=read_only)


def _borrowed_view(value: Any, tensor: Tensor) -> ArrayView:
    """DLPack's producer orders its work before a stream that it is told of, which the run then follows."""
    kind, _ = value.__dlpack_device__()
    if kind not in (dlpack.CPU, dlpack.PINNED, dlpack.CUDA, dlpack.MANAGED):
        raise InputError(f"{tensor.name!r} is on a device that is neither the CPU nor an NVIDIA GPU")
    on_device = kind in (dlpack.CUDA, dlpack.MANAGED)
    try:
        lent = dlpack.borrow(value, LEGACY_STREAM if on_device else None)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{tensor.name!r} cannot be shared through DLPack", found=str(error)) from error

    if on_device:
        return _device_view(lent.capsule, tensor, lent.pointer, lent.dtype, lent.shape, lent.strides, LEGACY_STREAM)
    array = _host_array(lent.on_host(), tensor)
    return ArrayView(
        array, array.ctypes.data, array.shape, on_device=False, read_only=array.ctypes.data != lent.pointer
    )


def _host_array(value: Any, tensor: Tensor) -> Array:
    try:
        array = np.asarray(value, tensor.dtype if isinstance(value, list | tuple | int | float) else None)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{tensor.name!r} is not an array of {tensor.dtype}", found=str(error)) from error
    _check(tensor, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), array.shape)
    dense = np.asarray(array, tensor.dtype, order="C")
    return dense if dense.flags.aligned else dense.copy()


def _device_view(
    owner: Any,
    tensor: Tensor,
    pointer: int,
    dtype: np.dtype[Any],
    shape: Shape,
    strides: Sequence[int] | None,
    stream: int | None,
) -> ArrayView:
    _check(tensor, dtype, shape)
    if strides is not None and 0 not in shape:
        dense = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if any(extent > 1 and found != needed for extent, found, needed in zip(shape, strides, dense, strict=True)):
            raise InputError(
                f"{tensor.name!r} is on the GPU and not contiguous",
                found=f"strides of {list(strides)} bytes",
                needed=f"strides of {dense} bytes",
                hint="pass a contiguous copy, such as tensor.contiguous()",
            )
    return ArrayView(owner, pointer, shape, True, None if stream is None else stream_handle(stream))


def _check(tensor: Tensor, dtype: np.dtype[Any], shape: Shape) -> None:
    if dtype != tensor.dtype:
        raise tensor.mismatch("type", dtype, shape)
    if len(shape) != len(tensor.shape):
        raise tensor.mismatch("rank", dtype, shape)
