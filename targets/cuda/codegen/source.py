"""The pieces that generated CUDA is put together from."""

from __future__ import annotations

from collections.abc import Iterable

from mlcc.targets.common.source import C_TYPES, block, braced, constants, namespace, struct

__all__ = ["C_TYPES", "block", "braced", "constants", "entry_point", "method", "namespace", "struct"]


def method(signature: str, lines: Iterable[str]) -> str:
    return block(f"static DEVICE {signature}", lines)


def entry_point(symbol: str, threads: int, resident: int, space: str, statement: str) -> str:
    """The `__global__` function, whose one parameter is `p`: the `Parameters` of the namespace `space`."""
    head = f'extern "C" __global__ __launch_bounds__({threads}, {resident})'
    return block(f"{head}\nvoid {symbol}(const __grid_constant__ {space}::Parameters p)", [statement])
