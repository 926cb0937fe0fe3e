"""ONNX element types and stored tensors. External data is mapped into memory, never read."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mlcc.errors import ModelError
from mlcc.importer.limits import MAX_BUILT_ELEMENTS, MAX_ELEMENTS, check_size
from mlcc.ir import Array, DType, TensorType
from mlcc.ir.residency import map_file

_DTYPES = {int(helper.np_dtype_to_tensor_dtype(dtype.numpy)): dtype for dtype in DType if not dtype.is_float8}
# Types that only quantised tensors may have: their bits, and the type that holds them exactly.
NARROW_TYPES = {
    "int2": (2, DType.INT8),
    "uint2": (2, DType.UINT8),
    "int4": (4, DType.INT8),
    "uint4": (4, DType.UINT8),
    "float4e2m1": (4, DType.FLOAT16),
    "float8e4m3fn": (8, DType.FLOAT8_E4M3),
    "float8e4m3fnuz": (8, DType.FLOAT16),
    "float8e5m2": (8, DType.FLOAT8_E5M2),
    "float8e5m2fnuz": (8, DType.FLOAT16),
}


def type_name(code: int) -> str:
    """The name of any ONNX element type, supported or not."""
    if code in _DTYPES:
        return str(_DTYPES[code])
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"type {code}"


def dtype_of(code: int) -> DType:
    """The IR's type for an ONNX element type."""
    if code not in _DTYPES:
        needed = "bool, an integer of 8 to 64 bits, float16, bfloat16, float32 or float64"
        raise ModelError(f"the element type {type_name(code)} is not supported", needed=needed)
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    """The ONNX element type for one of the IR's."""
    return int(helper.np_dtype_to_tensor_dtype(dtype.numpy))


class TensorReader:
    """Turns the tensors of the model at `path` into arrays."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._mapped: dict[str, tuple[Path, Array]] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        """The external data files opened so far."""
        return tuple(dict.fromkeys(path for path, _ in self._mapped.values()))

    def read(self, tensor: TensorProto | onnx.SparseTensorProto) -> Array:
        """The values. Those of a narrow type are widened."""
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._read_sparse(tensor)
        narrow = NARROW_TYPES.get(type_name(tensor.data_type))
        dtype = narrow[1] if narrow else dtype_of(tensor.data_type)
        shape = _checked_shape(dtype, tuple(tensor.dims))
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                bits = narrow[0] if narrow else 8 * dtype.bytes
                raw = self._external_bytes(tensor, (math.prod(shape) * bits + 7) // 8)
                if not narrow:
                    return raw.view(dtype.numpy).reshape(shape)
                tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=raw.tobytes())
            return numpy_helper.to_array(tensor).astype(dtype.numpy, copy=False)
        except ModelError:
            raise
        except (ValueError, TypeError) as error:
            message = f"the data of {tensor.name!r} is corrupt: it does not make a {TensorType(dtype, shape)}"
            raise ModelError(message) from error

    def _read_sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, places = self.read(tensor.values), self.read(tensor.indices)
        dense = np.zeros(_checked_shape(DType.of(values.dtype), tuple(tensor.dims), MAX_BUILT_ELEMENTS), values.dtype)
        try:
            if places.ndim == 1:
                dense.reshape(-1)[places] = values
            else:
                dense[tuple(places.T)] = values
        except (IndexError, ValueError) as error:
            raise ModelError(f"the indices of the sparse tensor {tensor.values.name!r} do not fit it") from error
        return dense

    def _external_bytes(self, tensor: TensorProto, length: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        if offset < 0 or 0 < int(entries.get("length", 0)) < length:
            raise ModelError(f"the offset or length of {tensor.name!r} in {location!r} does not fit its shape")
        if location not in self._mapped:
            path = self._locate(location)
            self._mapped[location] = path, _map(path)
        content = self._mapped[location][1]
        if offset + length > content.size:
            raise ModelError(
                f"the external data file {location!r} is too short",
                found=f"{content.size:,} bytes",
                needed=f"{offset + length:,} bytes for {tensor.name!r}",
                hint="copy or download it again",
            )
        return content[offset : offset + length]

    def _locate(self, location: str) -> Path:
        """The data file, which must really lie in the model's folder.

        In a Hugging Face cache the model is itself a link, and so the folder that it leads to counts as well.
        """
        if self._path is None:
            raise ModelError(f"the weights are in {location!r}", hint="give the model's path, so that they are found")
        folders = (self._path.parent, Path(os.path.realpath(self._path)).parent)
        candidates = [folder / location for folder in folders]
        path = next((candidate for candidate in candidates if os.path.isfile(candidate)), candidates[0])
        real = Path(os.path.realpath(path))
        leaves = Path(location).is_absolute() or os.pardir in Path(os.path.normpath(location)).parts
        if leaves or not any(real.is_relative_to(os.path.realpath(folder)) for folder in folders):
            message = f"the external data file {location!r} is outside the model's folder"
            raise ModelError(message, hint="save the model again, with its data beside it")
        if not os.path.isfile(path):
            raise ModelError(f"the external data file {location!r} is missing", hint="copy it next to the model")
        return path


def _checked_shape(dtype: DType, shape: tuple[int, ...], most_elements: int = MAX_ELEMENTS) -> tuple[int, ...]:
    if min(shape, default=0) < 0:
        raise ModelError(f"a stored tensor has the negative shape {list(shape)}")
    check_size(TensorType(dtype, shape), most_elements)
    return shape


def _map(path: Path) -> Array:
    try:
        return map_file(path)
    except OSError as error:
        raise ModelError(f"the external data file {path.name!r} cannot be read: {error.strerror}") from error
