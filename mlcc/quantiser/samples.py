"""Calibration data, which is checked against the model and read one sample at a time."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Protocol, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper

from mlcc.errors import InputError
from mlcc.files import opened_archive, read_arrays
from mlcc.ir import Array

log = logging.getLogger("mlcc")

Sample: TypeAlias = dict[str, Array]
Item_co = TypeVar("Item_co", covariant=True)

_BAR_LENGTH = 10


class Samples:
    """An .npz file whose arrays have one more leading axis than the inputs, or a folder with a file for each sample."""

    def __init__(self, path: Path, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        """Reads them all once, so that a bad one is found before any work is done."""
        self.path, self._inputs = path, {port.name: port.type.tensor_type for port in inputs}
        self.shapes = [{name: array.shape for name, array in sample.items()} for sample in self]
        if not self.shapes:
            needed = "a folder with an .npz file for each sample" if path.is_dir() else "a leading axis of at least 1"
            raise InputError(f"{path} has no samples of {', '.join(map(repr, self._inputs))}", needed=needed)

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[Sample]:
        if not self.path.is_dir():
            for number, sample in enumerate(self._rows()):
                yield self._checked(sample, f"sample {number} of {self.path}")
            return
        for file in sorted(self.path.iterdir()):
            if file.suffix.lower() == ".npz" and not file.name.startswith("."):
                arrays = read_arrays(file)
                self._check_names(arrays, file)
                yield self._checked(arrays, str(file))

    def _rows(self) -> Iterator[Sample]:
        with opened_archive(self.path) as archive, ExitStack() as stack:
            entries = {name.removesuffix(".npy"): name for name in archive.namelist()}
            self._check_names(entries, self.path)
            arrays = {name: _Rows(stack.enter_context(archive.open(entries[name]))) for name in self._inputs}

            for name, rows in arrays.items():
                if not rows.shape or not self._fits(name, rows.shape[1:]):
                    hint = (
                        "array[:, None], if each sample is a batch of 1"
                        if self._fits(name, (1, *rows.shape[1:]))
                        else ""
                    )
                    needed = f"[samples, {', '.join(map(str, self._declared(name)))}]"
                    message = f"{name!r} in {self.path} has the wrong shape"
                    raise InputError(message, found=str(list(rows.shape)), needed=needed, hint=hint)
            counts = {name: rows.shape[0] for name, rows in arrays.items()}
            if len(set(counts.values())) > 1:
                raise InputError(f"the arrays in {self.path} have different numbers of samples", found=str(counts))

            for _ in range(min(counts.values(), default=0)):
                yield {name: rows.read() for name, rows in arrays.items()}

    def _check_names(self, found: Mapping[str, object], file: Path) -> None:
        if missing := [name for name in self._inputs if name not in found]:
            raise InputError(
                f"{file} has no array named {missing[0]!r}",
                found=", ".join(map(repr, found)) or "no arrays",
                needed=f"one for each input: {', '.join(map(repr, self._inputs))}",
                hint="numpy.savez(path, **{input_name: array})",
            )

    def _declared(self, name: str) -> list[int | str]:
        return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in self._inputs[name].shape.dim]

    def _fits(self, name: str, shape: tuple[int, ...]) -> bool:
        declared = self._declared(name)
        fits = all(isinstance(dim, str) or dim == extent for dim, extent in zip(declared, shape, strict=False))
        return not self._inputs[name].HasField("shape") or (fits and len(shape) == len(declared))

    def _checked(self, arrays: Mapping[str, Array], place: str) -> Sample:
        """The inputs, in their own types. NumPy's defaults of float64 and int64 are taken for narrower ones."""
        sample = {}
        for name, tensor in self._inputs.items():
            array, dtype = arrays[name], helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            if not self._fits(name, array.shape):
                message = f"{name!r} in {place} has the wrong shape"
                raise InputError(message, found=str(list(array.shape)), needed=str(self._declared(name)))

            is_float = array.dtype.kind == dtype.kind == "f"
            is_whole = array.dtype.kind in "biu" and dtype.kind in "biu" and (array.astype(dtype) == array).all()
            if not is_float and not is_whole:
                raise InputError(f"{name!r} in {place} has the wrong type", found=str(array.dtype), needed=str(dtype))
            with np.errstate(over="ignore"):
                sample[name] = np.asarray(array, dtype, order="C")
            if is_float and not (sample[name] < np.inf).all():  # A mask may hold -inf.
                raise InputError(f"{name!r} in {place} holds NaN or infinity", hint="leave that sample out")
        return sample


class _Rows:
    """Reads an .npy stream along its first axis."""

    def __init__(self, stream: IO[bytes]) -> None:
        is_short = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        self.shape, is_fortran, self._dtype = read_header(stream)
        if self._dtype.hasobject:
            raise ValueError("an array holds Python objects: for samples of several shapes, use a folder")

        self._stream = stream
        # In Fortran's order, a sample is spread over the whole array.
        self._whole = (
            iter(np.frombuffer(stream.read(), self._dtype).reshape(self.shape, order="F")) if is_fortran else None
        )

    def read(self) -> Array:
        if self._whole:
            return np.asarray(next(self._whole))
        content = self._stream.read(math.prod(self.shape[1:]) * self._dtype.itemsize)
        return np.frombuffer(content, self._dtype).reshape(self.shape[1:])


class Counted(Protocol[Item_co]):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item_co]: ...


def with_progress(items: Counted[Item_co], doing: str) -> Iterator[Item_co]:
    """Logs a bar, each time that it grows."""
    shown = -1
    for done, item in enumerate(items):
        if (length := done * _BAR_LENGTH // len(items)) > shown:
            log.info("%s [%s] %d of %d", doing, ("#" * length).ljust(_BAR_LENGTH, "."), done, len(items))
            shown = length
        yield item
