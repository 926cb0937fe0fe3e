"""Checks training data against a model, and names the array that is wrong."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mlcc.errors import InputError
from mlcc.ir import Array

LABELS = "labels"


def checked_arrays(data: Mapping[str, Any], names: Collection[str]) -> dict[str, Array]:
    """Those of these names, which have one sample in each row, and only finite numbers."""
    if missing := [name for name in names if name not in data]:
        raise InputError(f"the data has no array {missing[0]!r}", found=str(list(data)), needed=str(list(names)))
    arrays = {name: np.asarray(data[name]) for name in names}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not array.ndim or not len(array):
            raise InputError(f"{name!r} has no rows of numbers", found=f"{array.dtype}{list(array.shape)}")
        if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
            raise InputError(f"{name!r} has NaN or infinity, first in row {np.argwhere(~is_finite)[0][0]}")
    if len({len(array) for array in arrays.values()}) > 1:
        found = ", ".join(f"{len(array)} in {name!r}" for name, array in arrays.items())
        raise InputError("the arrays have different numbers of rows", found=found)
    return arrays


def converted(name: str, array: Array, dtype: np.dtype[Any], sample_shape: tuple[Any, ...]) -> Array:
    """Data often comes as float64, or as another integer. Only a conversion that loses the value is refused."""
    if array.shape[1:] != sample_shape:
        raise InputError(f"the rows of {name!r} have the shape {list(array.shape[1:])}", needed=str(list(sample_shape)))
    result = array.astype(dtype, copy=False)
    if dtype.kind in "biu" and result is not array and (result != array).any():
        raise InputError(f"{name!r} has values that are not {dtype}", found=str(array[result != array].flat[0]))
    return result


def check_classes(labels: Array, classes: int) -> None:
    if labels.max() >= classes:
        found = f"{labels.max()} in row {np.unravel_index(labels.argmax(), labels.shape)[0]}"
        raise InputError(f"{LABELS!r} has a class that the model lacks", found=found, needed=f"0 to {classes - 1}")
