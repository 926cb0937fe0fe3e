"""Spells out what `model.cpp` says of a model's state. `tables.h` defines the words."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from mlcc.ir import index as ix
from mlcc.ir.ops import Local
from mlcc.ir.state import State, StateTensor, Writing
from mlcc.ir.types import TensorType
from mlcc.plan.kernels import Plan
from mlcc.targets.common.source import braced
from mlcc.targets.host.tables import size_row, table, tensor_tables


class StateTables:
    def __init__(self, plan: Plan, spell: Callable[[ix.Dim], str]) -> None:
        self._plan, self._state = plan, plan.state or State((), {}, None)
        self.following: Sequence[str] = [f"*kept++ = {spell(value)};" for value in self._state.following.values()]

    def tables(self) -> Iterator[str]:
        state = self._state
        stored = [(x.input, TensorType(x.local.dtype, x.type.shape), False) for x in state.tensors]
        yield from tensor_tables("state", stored)
        yield table("mlcc_dimension_info", "state_sizes", list(map(size_row, state.following)))
        for number, tensor in enumerate(state.tensors):
            axes = zip(tensor.capacity, map(self._index, map(ix.as_atom, tensor.type.shape)), strict=True)
            yield table("StateAxis", f"state{number}_room", list(map(braced, axes)))
        yield table("StateTensor", "state_layouts", [self._layout(*pair) for pair in enumerate(state.tensors)])
        yield table("mlcc_share", "state_shares", [braced(x.share or (-1, 0, 0)) for x in state.tensors])
        yield table("SamplerTables", "sampler", list(self._sampler()))

    def initialiser(self) -> str:
        state = self._state
        counts = len(state.tensors), len(state.following)
        is_padded = any(tensor.writing is Writing.APPENDED for tensor in state.tensors)
        info = [*counts, "states", "state_sizes", state.most_length or -1, int(is_padded), int(bool(state.sampler))]
        return braced([braced(info), "state_layouts", self._index(state.length), "following", "sampler"])

    def _layout(self, number: int, tensor: StateTensor) -> str:
        writing = f"Writing::{tensor.writing.name.title()}"
        row_axis = -1 if tensor.row_axis is None else tensor.row_axis
        return braced([self._offset(tensor.local), writing, row_axis, f"state{number}_room"])

    def _sampler(self) -> Iterator[str]:
        if sampler := self._state.sampler:
            port = len(self._plan.inputs) + [port.name for port in self._plan.outputs].index(sampler.logits)
            yield braced([port, self._index(sampler.mode), *map(self._offset, (sampler.settings, sampler.tokens))])

    def _index(self, size: ix.Atom | None) -> int:
        return self._plan.given_sizes.index(size) if size else -1

    def _offset(self, local: Local) -> int:
        return self._plan.arena.offsets[self._plan.state_buffers[local]]
