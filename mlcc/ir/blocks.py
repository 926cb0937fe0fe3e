"""A procedure once it is cut into blocks: plain graphs, which pass tensors to each other through locals."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlcc.ir.control import Steps, expand, work_in
from mlcc.ir.graph import Graph
from mlcc.ir.index import Dim
from mlcc.ir.mesh import Rank
from mlcc.ir.ops import Local
from mlcc.ir.state import State
from mlcc.ir.types import Array, TensorType


class Place(NamedTuple):
    local: Local
    offset: Dim = 0  # In elements.


@dataclass(frozen=True, eq=False)
class Block:
    """Straight-line work, with the place of each of its graph's inputs and outputs."""

    graph: Graph
    inputs: Mapping[str, Place]
    outputs: Mapping[str, Place]


class Parameter(NamedTuple):
    """An input or an output of the model, whose local is the caller's memory."""

    type: TensorType
    local: Local
    default: Array | None = None


@dataclass(frozen=True)
class Partition:
    inputs: Mapping[str, Parameter]
    outputs: Mapping[str, Parameter]
    steps: Steps[Block]
    random_state: Local | None = None
    state: State | None = None
    rank: Rank | None = None

    @property
    def blocks(self) -> list[Block]:
        return work_in(self.steps)

    def with_blocks(self, replacements: Mapping[Block, Block]) -> Partition:
        return replace(self, steps=expand(self.steps, lambda block: [replacements[block]]))
