"""Spells out the constant tables of `model.cpp`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mlcc.ir.index import Size
from mlcc.ir.types import TensorType
from mlcc.targets.common.source import block, braced
from mlcc.targets.spelling import c_string


def table(type_name: str, name: str, rows: Sequence[str]) -> str:
    """C++ has no empty arrays."""
    if not rows:
        return f"constexpr const {type_name}* {name} = nullptr;"
    return block(f"const {type_name} {name}[] =", (f"{row}," for row in rows), ";")


def initialised(declaration: str, fields: Mapping[str, object]) -> str:
    return block(f"{declaration} =", named(fields), ";")


def named(fields: Mapping[str, object]) -> Iterator[str]:
    """C++17 has no designated initialisers, so the names are comments."""
    return (f"/* {field} */ {value}," for field, value in fields.items())


def size_row(size: Size) -> str:
    return braced([c_string(size.name), size.low, size.usual, size.high])


def tensor_tables(role: str, tensors: Sequence[tuple[str, TensorType, bool]]) -> Iterator[str]:
    """From each one's name, its type, and whether it is optional."""
    rows = []
    for index, (name, tensor, is_optional) in enumerate(tensors):
        dtype, axes = tensor.dtype, f"{role}{index}_axes"
        extents = [(dim, "nullptr") if isinstance(dim, int) else (-1, c_string(str(dim))) for dim in tensor.shape]
        yield table("mlcc_axis_info", axes, [", ".join(map(braced, extents))] if extents else [])
        rows.append(braced([c_string(name), f"MLCC_{dtype.name}", dtype.bytes, len(extents), axes, int(is_optional)]))
    yield table("mlcc_tensor_info", f"{role}s", rows)
