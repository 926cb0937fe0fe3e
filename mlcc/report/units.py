"""Numbers and shapes as people read them."""

from __future__ import annotations

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    """`512 B`, `1.5 MiB`."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_flops(count: float) -> str:
    """`8.2 GFLOP`."""
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def format_type(dtype: object, shape: Sequence[object]) -> str:
    """`float32[1, seq, 384]`."""
    return f"{dtype}[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def format_names(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(count: int, noun: str, plural: str = "") -> str:
    """`1 kernel`, `2 kernels`."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def _scaled(count: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while count >= base and power < len(units) - 1:
        count, power = count / base, power + 1
    return f"{count:.{1 if power else 0}f} {units[power]}"
