"""Turns fused groups into a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.graph import merged_origins
from mlcc.ir.index import Index
from mlcc.ir.strided import stride_along
from mlcc.plan.arena import plan_arena
from mlcc.plan.chaining import chain_kernels
from mlcc.plan.groups import Fusion, Group, Kind
from mlcc.plan.inlining import Inliner
from mlcc.plan.kernels import Kernel, Plan
from mlcc.plan.matrices import MatrixLowering
from mlcc.plan.naming import kernel_name
from mlcc.plan.recurrence import recurrence_problem
from mlcc.plan.sequences import sequence_problem
from mlcc.plan.stencils import stencil_problem, windows_of
from mlcc.plan.storage import Memory
from mlcc.problems import Access, CustomProblem, LoopNest, Problem, RowNest, Store


class ExecutionModel(Protocol):
    """What planning asks of a backend."""

    buffer_alignment: int

    def may_be_overlapped(self, kernel: Kernel) -> bool: ...

    def solves(self, problem: Problem) -> bool: ...


def make_plan(fusion: Fusion, model: ExecutionModel, *, extra_outputs: Mapping[str, Node] | None = None) -> Plan:
    """The plan of one block. `extra_outputs` are stored tensors that the caller wants to see."""
    graph = fusion.graph
    memory = Memory(fusion, {**graph.outputs, **(extra_outputs or {})})
    position = {node: number for number, node in enumerate(graph.nodes)}

    by_group: dict[Group, Kernel] = {}
    for group in (*fusion.groups, *_copies(fusion)):
        if 0 in (group.anchor.shape if group.kind is Kind.ROWS else group.shape):
            continue

        inliner = Inliner(fusion, memory, group)
        problem = _problem(inliner)
        nodes = sorted(inliner.computed, key=lambda node: position.get(node, len(position)))
        by_group[group] = Kernel(kernel_name(group, nodes), problem, tuple(inliner.buffers), merged_origins(nodes))

    kernels: list[Kernel] = []
    for kernel in chain_kernels(by_group, fusion, memory, model.solves):
        overlaps = bool(kernels) and not kernel.shares_data_with(kernels[-1]) and model.may_be_overlapped(kernels[-1])
        kernels.append(replace(kernel, overlaps_previous=overlaps))

    arena = plan_arena(tuple(kernels), model.buffer_alignment, {})
    return Plan(memory.inputs, memory.outputs, graph.sizes, tuple(kernels), arena)


def _copies(fusion: Fusion) -> list[Group]:
    """An output that is an input or a constant still has to be written."""
    nodes = [node for node in dict.fromkeys(fusion.graph.outputs.values()) if isinstance(node.op, ops.Stored)]
    return [Group(Kind.LOOP, 0, node, node.shape, places={node: ix.axes_of(node.shape)}) for node in nodes]


def _problem(inliner: Inliner) -> Problem:
    group = inliner.group
    if group.absorption:
        return MatrixLowering(inliner, group.absorption).problem()
    if isinstance(group.anchor.op, ops.Custom) and not inliner.fusion.is_loaded(group.anchor, group):
        return _custom(inliner, group.anchor.op)
    if recurrence := recurrence_problem(inliner):
        return recurrence
    return sequence_problem(inliner) or (_loop_nest(inliner) if group.kind is Kind.LOOP else _row_nest(inliner))


def _custom(inliner: Inliner, op: ops.Custom) -> CustomProblem:
    node, memory = inliner.group.anchor, inliner.memory
    inliner.computed[node] = None
    operands = tuple((inliner.slot(memory.source(x).buffer), x.type.elements) for x in node.inputs)
    (result,), element = memory.destinations(node), ix.variable("element", node.type.elements)
    store = Store(inliner.slot(result.buffer, Access.WRITE), element, sc.argument(0, node.dtype.arithmetic))
    geometry = op.rules.geometry([x.type for x in node.inputs])
    return CustomProblem(inliner.slots, (store,), True, element, op.title, operands, geometry, op.cuda, op.cpp)


def _loop_nest(inliner: Inliner) -> LoopNest:
    stores = inliner.stores(ix.axes_of(inliner.group.shape))
    axes = _unreduced_axes(inliner.group)
    if stores:
        axes = _adjacent_last(axes, stores[0].offset)
    nest = LoopNest(inliner.slots, stores, inliner.is_exact, axes)

    windows = windows_of(inliner.group) if isinstance(inliner.group.anchor.op, ops.Conv) else None
    stencil = stencil_problem(inliner, windows) if windows else None
    return replace(nest, stencil=stencil) if stencil and set(stencil.sizes) <= set(nest.sizes) else nest


def _row_nest(inliner: Inliner) -> RowNest:
    group = inliner.group
    axes = ix.axes_of(group.shape)
    stores = inliner.stores(axes)
    slots, exact = inliner.slots, inliner.is_exact

    rows = _unreduced_axes(group)
    columns = tuple(axes[axis] for axis in group.reduced if axes[axis] != 0)
    offset = _main_offset(inliner.element(group.anchor.inputs[0], axes), columns, stores)
    if offset is None or _is_adjacent(offset, columns[-1]):
        return RowNest(slots, stores, exact, rows, columns, rows_are_adjacent=False)

    rows = _adjacent_last(rows, offset)
    return RowNest(slots, stores, exact, rows, columns, rows_are_adjacent=bool(rows) and _is_adjacent(offset, rows[-1]))


def _unreduced_axes(group: Group) -> tuple[Index, ...]:
    axes = enumerate(ix.axes_of(group.shape))
    return tuple(variable for axis, variable in axes if axis not in group.reduced and variable != 0)


def _main_offset(term: sc.Scalar, columns: Sequence[Index], stores: Sequence[Store]) -> Index | None:
    """Of the addresses that a row's elements come from or go to, the first that depends on the most axes."""

    def count_axes(offset: Index) -> int:
        return sum(isinstance(leaf, ix.Variable) for leaf in ix.leaves(offset))

    loads = [node for node in sc.walk(term) if isinstance(node, sc.Load)]
    offsets = [*(load.offset for load in loads), *(store.offset for store in stores)]
    return max((offset for offset in offsets if ix.depends_on(offset, *columns)), key=count_axes, default=None)


def _is_adjacent(offset: Index, axis: Index) -> bool:
    linear = stride_along(offset, axis)
    return linear is not None and linear[1] == 1


def _adjacent_last(axes: Sequence[Index], offset: Index) -> tuple[Index, ...]:
    return tuple(sorted(axes, key=lambda axis: _is_adjacent(offset, axis)))
