"""Lowers a plugin's `Kernel` to the IR's `Custom`, and checks each of its answers on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from mlcc import plugin
from mlcc.errors import ModelError
from mlcc.importer.plugins.loading import Definition
from mlcc.ir import Array, DType, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir.ops.custom import Geometry, Rules, SourceFile

_MOST_THREADS = 1024
_MOST_SHARED_BYTES = 48 << 10  # Every GPU has as much.


def custom_op(
    definition: Definition, kernel: plugin.Kernel, inputs: Sequence[TensorType], attributes: Mapping[str, Any]
) -> ops.Custom:
    if any(operand.dtype.is_float8 for operand in inputs):
        raise ModelError("a plugin's kernel cannot take float8")
    cuda, cpp = (definition.call("source", _read, Path(path)) if path else None for path in (kernel.cuda, kernel.cpp))
    settings = repr({name: np.asarray(value).tolist() for name, value in sorted(attributes.items())})
    dtypes = tuple(operand.dtype for operand in inputs)
    return ops.Custom(definition.title, settings, dtypes, cuda, cpp, CheckedRules(definition, kernel, attributes))


def _read(path: Path) -> SourceFile:
    return SourceFile(path.name, path.read_text(encoding="utf-8-sig", errors="replace"))


@dataclass(frozen=True)
class CheckedRules(Rules):
    definition: Definition
    kernel: plugin.Kernel
    attributes: Mapping[str, Any]

    def result(self, inputs: Sequence[TensorType]) -> TensorType:
        def checked() -> TensorType:
            dtype, shape = self.kernel.shape(*map(_described, inputs), **self.attributes)
            return TensorType(DType.of(np.dtype(dtype)), tuple(map(_size, shape)))

        result: TensorType = self.definition.call("shape rule", checked)
        return result

    def geometry(self, inputs: Sequence[TensorType]) -> Geometry:
        def checked() -> Geometry:
            blocks, given, threads, shared_bytes = self.kernel.launch(*map(_described, inputs), **self.attributes)
            if not 1 <= threads <= _MOST_THREADS or not 0 <= shared_bytes <= _MOST_SHARED_BYTES:
                raise ValueError(f"a block has 1 to {_MOST_THREADS} threads, and up to {_MOST_SHARED_BYTES} bytes")
            arguments = (float(x) if isinstance(x, float | np.floating) else _integer(x) for x in given)
            return Geometry(_size(blocks), tuple(arguments), int(threads), int(shared_bytes))

        geometry: Geometry = self.definition.call("launch", checked)
        return geometry

    def reference(self, inputs: Sequence[Array]) -> Array:
        wanted = self.result([TensorType(DType.of(x.dtype), x.shape) for x in inputs])

        def checked() -> Array:
            result = np.asarray(self.kernel.reference(*map(np.array, inputs), **self.attributes))
            if result.shape != wanted.shape:
                raise ValueError(f"it gives the shape {list(result.shape)}, and the shape rule {list(wanted.shape)}")
            return result.astype(wanted.dtype.numpy)

        array: Array = self.definition.call("reference", checked)
        return array


def _described(tensor: TensorType) -> plugin.Tensor:
    return plugin.Tensor(tensor.dtype.numpy, tensor.shape)


def _integer(value: Any) -> ix.Dim:
    if isinstance(value, Real) and value == int(value):  # type: ignore[call-overload]
        value = int(value)  # type: ignore[call-overload]
    if not isinstance(value, int | ix.Expression) or max(map(abs, ix.bounds(value))) >= 2**31:
        raise ValueError(f"{value!r} is not an integer of 32 bits")
    return value


def _size(value: Any) -> ix.Dim:
    if ix.upper(size := _integer(value)) < 0:
        raise ValueError(f"the size {size} is negative")
    return size
