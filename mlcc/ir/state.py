"""State: pairs of an input and an output that live in a context, from one run to the next."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from mlcc.errors import InputError
from mlcc.ir.index import Dim, Size
from mlcc.ir.ops import Local
from mlcc.ir.ops.base import replaced
from mlcc.ir.types import TensorType

# How exporters name a cache, from the most particular.
_CONVENTIONS = ("past_key_values*=present_key_values*", "past_key_values*=present*", "*past*=*present*")
_WILDCARD = re.compile(r"([*?])")


class Writing(Enum):
    """What a run does to a tensor of the state."""

    KEPT = "kept"  # It only reads it.
    APPENDED = "appended"  # It writes past the end, alike for all rows.
    INDEXED = "indexed"  # It writes where its data says, so each row can have its own end.
    REPLACED = "replaced"  # It writes all of it, once nothing needs the old value.


class Share(NamedTuple):
    """What one rank holds of a tensor: from `first` on along an axis, whose whole extent is `extent`."""

    axis: int
    first: int
    extent: int


@dataclass(frozen=True)
class StateTensor:
    """It lies in a corner of the dense array `capacity`, so it grows without moving. The rest of that is zeros."""

    input: str
    output: str
    type: TensorType  # The file's. It is stored in the type of `local`.
    local: Local
    capacity: tuple[int, ...]
    writing: Writing
    row_axis: int | None  # That of the batch.
    share: Share | None = None  # If the type and the capacity are of just a part.

    @property
    def whole_type(self) -> TensorType:
        shape = replaced(self.type.shape, self.share.axis, self.share.extent) if self.share else self.type.shape
        return TensorType(self.type.dtype, shape)


@dataclass(frozen=True)
class Sampler:
    """How a run is asked for the next tokens, in place of the output `logits`. See `passes/state/sampling.py`."""

    logits: str
    mode: Size
    settings: Local
    tokens: Local
    positions: Size | None = None  # How many of the last positions have their logits computed: all, or one.


@dataclass(frozen=True)
class State:
    tensors: tuple[StateTensor, ...]
    following: Mapping[Size, Dim]  # The sizes that the context keeps, each with its value after a run.
    most_length: int | None  # The longest sequence that is sure to fit, if there is a limit.
    sampler: Sampler | None = None

    @property
    def length(self) -> Size | None:
        """The size that runs change, if there is just one."""
        changed = [size for size, value in self.following.items() if value != size.expression]
        return changed[0] if len(changed) == 1 else None

    @property
    def sizes(self) -> tuple[Size, ...]:
        """All that the context sets for itself."""
        return *self.following, *([self.sampler.mode] if self.sampler else [])

    @property
    def locals(self) -> list[Local]:
        own = [self.sampler.settings, self.sampler.tokens] if self.sampler else []
        return [*(tensor.local for tensor in self.tensors), *own]


def find_pairs(patterns: Iterable[str], inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """The output of each input that an `INPUT=OUTPUT` names. Wildcards stand for the same text on both sides."""
    pairs: dict[str, str] = {}
    for pattern in patterns:
        matched = _matches(pattern, inputs)
        if not matched:
            raise InputError(
                f"--state {pattern!r} matches no input",
                found=_some(inputs),
                hint=" ".join(f"--state {usual!r}" for usual in usual_patterns(inputs, outputs)),
            )
        for name, output in matched.items():
            if output not in outputs:
                message = f"--state {pattern!r} pairs input {name!r} with {output!r}, which is not an output"
                raise InputError(message, found=_some(outputs))
            if pairs.setdefault(name, output) != output:
                raise InputError(f"--state pairs input {name!r} with both {pairs[name]!r} and {output!r}")
    return {name: pairs[name] for name in inputs if name in pairs}


def usual_patterns(inputs: Collection[str], outputs: Collection[str]) -> list[str]:
    """The flag that pairs each `past` with its `present`, if the model has such names."""
    found = ((pattern, _matches(pattern, inputs)) for pattern in _CONVENTIONS)
    return [pattern for pattern, matched in found if matched and set(outputs).issuperset(matched.values())][:1]


def _matches(pattern: str, inputs: Iterable[str]) -> dict[str, str]:
    source, target = (_WILDCARD.split(side) for side in pattern.split("=", 1))
    expression = "".join({"*": "(.*?)", "?": "(.)"}.get(part) or re.escape(part) for part in source)
    matches = filter(None, (re.fullmatch(expression, name, re.DOTALL) for name in inputs))
    return {
        match[0]: "".join(text + filled for text, filled in zip(target[::2], (*match.groups(), ""), strict=True))
        for match in matches
    }


def _some(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:6]))
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown
