"""The text that identifies a problem in tuning records.

Users keep their records, so this text is a file format, versioned with theirs. Each class spells out its own tag and
parts, and nothing is taken from a Python name. Any change to what is spelled orphans the records of that kind.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from mlcc.ir import scalar as sc


class Keyed(Protocol):
    @property
    def key(self) -> str: ...


Part: TypeAlias = "str | int | sc.Scalar | Keyed | Sequence[Part] | None"


def tagged(tag: str, *parts: Part) -> str:
    """`tag(part,part,...)`."""
    return tag + _spell(parts)


def digest(part: Part) -> str:
    return hashlib.blake2b(_spell(part).encode(), digest_size=8).hexdigest()


def _spell(part: Part) -> str:
    if part is None or isinstance(part, str | int):
        return str(part)
    if isinstance(part, Sequence):
        return f"({','.join(map(_spell, part))})"
    return part.digest if isinstance(part, sc.Scalar) else part.key
