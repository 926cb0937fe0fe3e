"""What the search chooses between."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from mlcc.ir import Graph


@dataclass(frozen=True)
class Move:
    """One rewrite at one place in a graph. It keeps the graph's meaning, up to rounding, and may not pay."""

    kind: Literal["substitution", "mutation"]
    name: str  # Of the rule, or of the mutant at this place. The same for the same file and flags.
    origins: tuple[str, ...]  # The ONNX nodes that it rewrites.
    signature: str  # Equal for the same rewrite of equal layers, wherever they are.
    apply: Callable[[], Graph]  # The whole graph after the move: valid, but not yet canonical.
    corrected_fraction: float = 0.0
    regions: tuple[tuple[tuple[int, int], ...], ...] = ()  # The corrected boxes: a (start, stop) for each axis.


MoveSource: TypeAlias = Callable[[Graph], Iterable[Move]]


class Turn(NamedTuple):
    """How to find a move again, on the graph that it was made on."""

    kind: str
    signature: str
    number: int  # Among the moves that have that signature.


Round: TypeAlias = Sequence[tuple[int, Sequence[Turn]]]  # For some windows, by their positions, the moves made in each.


@dataclass(frozen=True)
class Rewrite:
    """A move that was made, as the manifest lists it."""

    kind: Literal["substitution", "mutation"]
    name: str
    nodes: tuple[str, ...]  # The ONNX nodes that it rewrote.
    corrected_fraction: float = 0.0
    gain_us: float | None = None  # The time that it saves, or None if it was made without being costed.
    gain_source: Literal["measured", "predicted"] | None = None

    @staticmethod
    def of(move: Move) -> Rewrite:
        return Rewrite(move.kind, move.name, move.origins, move.corrected_fraction)
