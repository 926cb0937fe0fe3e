"""Turns fused groups into a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.graph import merged_origins
from mlcc.ir.groups import Fusion, Group, Kind
from mlcc.ir.index import Index
from mlcc.ir.strided import stride_along
from mlcc.plan.arena import plan_arena
from mlcc.plan.inlining import Inliner
from mlcc.plan.kernels import Kernel, Plan
from mlcc.plan.naming import kernel_name
from mlcc.plan.problems import Access, LoopNest, Problem, RowNest, Store
from mlcc.plan.products import MatrixLowering
from mlcc.plan.sequences import sequence_problem
from mlcc.plan.storage import Memory


def make_plan(fusion: Fusion, *, exact: bool, extra_outputs: Mapping[str, Node] | None = None) -> Plan:
    """`exact` asks for strict float32 everywhere. `extra_outputs` are stored tensors that the caller wants to see."""
    graph = fusion.graph
    memory = Memory(fusion, {**graph.outputs, **(extra_outputs or {})})
    position = {node: number for number, node in enumerate(graph.nodes)}
    kernels = []
    for group in (*fusion.groups, *_copies(fusion)):
        if 0 not in (group.anchor.shape if group.kind is Kind.ROWS else group.shape):
            inliner = Inliner(fusion, memory, group)
            problem = _problem(inliner, exact or not fusion.strict.isdisjoint(group.places))
            if not fusion.exact.isdisjoint(inliner.computed):
                problem = replace(problem, exact=True)
            nodes = sorted(inliner.computed, key=lambda node: position.get(node, len(position)))
            kernels.append(Kernel(kernel_name(group, nodes), problem, tuple(inliner.buffers), merged_origins(nodes)))
    ordered = _mark_overlaps(kernels)
    return Plan(memory.inputs, memory.outputs, graph.sizes, ordered, plan_arena(ordered))


def _copies(fusion: Fusion) -> list[Group]:
    """An output that is an input or a constant still has to be written."""
    nodes = [node for node in dict.fromkeys(fusion.graph.outputs.values()) if isinstance(node.op, ops.Stored)]
    return [Group(Kind.LOOP, 0, node, node.shape, places={node: ix.axes_of(node.shape)}) for node in nodes]


def _problem(inliner: Inliner, exact: bool) -> Problem:
    group = inliner.group
    if group.kind is Kind.MATRIX:
        return MatrixLowering(inliner, exact).problem()
    if (sequence := sequence_problem(inliner, exact)) is not None:
        return sequence
    axes = ix.axes_of(group.shape)
    stores = inliner.stores(axes)
    slots = tuple(inliner.buffers.values())
    rows = [one for axis, one in enumerate(axes) if axis not in group.reduced and one != 0]
    if group.kind is Kind.LOOP:
        return LoopNest(slots, stores, exact, _adjacent_last(rows, [store.offset for store in stores]))
    columns = tuple(axes[axis] for axis in group.reduced if axes[axis] != 0)
    offsets = _reduced_offsets(inliner.element(group.anchor.inputs[0], axes), columns, stores)
    across = not any(_is_adjacent(one, columns[-1]) for one in offsets[:1])
    ordered = _adjacent_last(rows, offsets[:1]) if across else tuple(rows)
    across = across and bool(rows) and any(_is_adjacent(one, ordered[-1]) for one in offsets[:1])
    return RowNest(slots, stores, exact, ordered, columns, across)


def _reduced_offsets(term: sc.Scalar, columns: Sequence[Index], stores: Sequence[Store]) -> list[Index]:
    """The addresses that a row's elements come from or go to, those that depend on the most axes first."""
    loads = [node.offset for node in sc.walk(term) if isinstance(node, sc.Load)]
    offsets = [one for one in (*loads, *(store.offset for store in stores)) if ix.depends_on(one, *columns)]
    return sorted(offsets, key=lambda offset: -sum(isinstance(leaf, ix.Variable) for leaf in ix.leaves(offset)))


def _is_adjacent(offset: Index, axis: Index) -> bool:
    linear = stride_along(offset, axis)
    return linear is not None and linear[1] == 1


def _adjacent_last(axes: Sequence[Index], offsets: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(sorted(axes, key=lambda axis: any(_is_adjacent(offset, axis) for offset in offsets[:1])))


def _mark_overlaps(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """Lets a kernel run beside the one before it if they share no data.

    Only two at a time: a kernel starts once the previous one has waited for all before it, which one that overlaps
    does not do until its end. Nor may the previous one be of a kind that releases the next before it waits.
    """
    marked = list(kernels[:1])
    for kernel in kernels[1:]:
        previous = marked[-1]
        conflicts = any(
            not set(first.accessed(Access.WRITE)).isdisjoint(second.buffers)
            for first, second in ((previous, kernel), (kernel, previous))
        )
        has_waited = not previous.overlaps_previous and not previous.problem.may_release_on_entry
        marked.append(replace(kernel, overlaps_previous=has_waited and not conflicts))
    return tuple(marked)
