"""Chooses the C type of each index from its bounds.

Wider arithmetic takes a GPU several instructions, and a CPU longer to divide. So an index is an `int` unless it might
not fit in one: usually just the offsets into a tensor of over 2^31 elements.
"""

from __future__ import annotations

from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir.index import Index

INT_MAX = 2**31 - 1


def summands(index: Index) -> list[Index]:
    """The terms that add up to the index, each with its factor."""
    return [ix.product([factor, *(atom.expression for atom in atoms)]) for atoms, factor in ix.terms_of(index).items()]


@lru_cache(maxsize=1 << 16)
def is_wide(*parts: Index) -> bool:
    """Whether adding up the terms of the parts, in any order, might overflow an `int`."""
    least = greatest = 0
    for part in parts:
        for low, high in map(ix.bounds, summands(part)):
            least += min(low, 0)
            greatest += max(high, 0)
    return max(-least, greatest) > INT_MAX


def index_type(*parts: Index) -> str:
    """The C type in which the parts can be added up."""
    return "int64_t" if is_wide(*parts) else "int"
