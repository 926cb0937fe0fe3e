"""Decides how each tensor of the state is kept: its room, its type, and the sizes that go with it."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from mlcc.errors import InputError
from mlcc.ir import DType, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir.control import sizes_in
from mlcc.ir.index import Dim, Size
from mlcc.ir.ops.memory import ROW_ALIGNMENT
from mlcc.ir.state import StateTensor, Writing
from mlcc.options import Options
from mlcc.passes.mixed_precision import HALF_TYPES, only_rounded


def following_sizes(graph: Graph, pairs: Mapping[str, str]) -> dict[Size, Dim]:
    """The sizes that the context keeps, with their values after a run. Others, such as a batch, are the caller's."""
    following: dict[Size, Dim] = {}
    for name, output in pairs.items():
        declared, old, new = graph.declared[name], graph.inputs[name], graph.outputs[output]
        mismatch = InputError(
            f"output {output!r} cannot take the place of input {name!r}",
            found=f"{new.type} in place of {declared}",
            needed="the same type, with each size equal or else a named dimension",
            hint="let the axis that grows vary, with --dim NAME=0:USUAL:MAX",
        )
        if (old.dtype, old.rank) != (new.dtype, new.rank):
            raise mismatch
        for dim, before, after in zip(declared.shape, old.shape, new.shape, strict=True):
            value = dim if after == before else after
            size = ix.as_atom(dim)
            is_plain = isinstance(dim, int) or isinstance(size, Size)
            if not is_plain or (following.setdefault(size, value) if isinstance(size, Size) else dim) != value:
                raise mismatch

    given = {ix.as_atom(dim) for name, port in graph.declared.items() if name not in pairs for dim in port.shape}
    return {size: value for size, value in following.items() if value != size.expression or size not in given}


def plan_tensors(
    graph: Graph, pairs: Mapping[str, str], writings: Mapping[str, Writing], own: Collection[Size], options: Options
) -> list[StateTensor]:
    """A cache that only products read is stored as they round it.

    What is replaced on every run keeps the file's type: it is small, and its rounding errors would add up.
    """
    half = HALF_TYPES.get(options.precision)
    caches = [graph.inputs[name] for name in pairs if writings[name] is not Writing.REPLACED]
    narrow = only_rounded(graph, caches, options.keep_fp32) if half else set()
    tensors = []
    for name, output in pairs.items():
        old, declared = graph.inputs[name], graph.declared[name]
        dtype = half if half and old in narrow else old.dtype
        capacity = _capacity(old, graph.outputs[output], dtype)
        local = ops.Local(dtype, ix.upper(ix.product(capacity)), is_state=True)
        row_axis = _row_axis(declared.shape, own, writings[name])
        tensors.append(StateTensor(name, output, declared, local, capacity, writings[name], row_axis))
    return tensors


def _capacity(old: Node, new: Node, dtype: DType) -> tuple[int, ...]:
    extents = [max(ix.upper(before), ix.upper(after)) for before, after in zip(old.shape, new.shape, strict=True)]
    if extents and not isinstance(old.shape[-1], int):
        extents[-1] += -extents[-1] % (ROW_ALIGNMENT // dtype.bytes)
    return tuple(extents)


def _row_axis(shape: ix.Shape, own: Collection[Size], writing: Writing) -> int | None:
    """The axis whose size the caller sets. If all are fixed, only a cache is known to have its rows first."""
    given = [axis for axis, dim in enumerate(shape) if any(size not in own for size in sizes_in(dim))]
    if given:
        return given[0]
    return 0 if writing is not Writing.REPLACED and shape and isinstance(shape[0], int) else None


def most_length(graph: Graph, following: Mapping[Size, Dim]) -> int | None:
    """A run may start at a size's maximum, and adds at least one. Positions must stay in any table or fixed cache."""
    limits = [size.high + 1 for size, value in following.items() if value != size.expression]
    positions = {node for name, node in graph.inputs.items() if "position" in name}
    for node in graph.nodes:
        if isinstance(node.op, ops.View | ops.Elementwise) and positions.issuperset(node.inputs):
            positions.add(node)
        if isinstance(node.op, ops.Update) or (isinstance(node.op, ops.Gather) and node.inputs[-1] in positions):
            indexed = [dim for dim, axis in zip(node.inputs[0].shape, node.op.axes, strict=True) if axis is None]
            limits += map(ix.upper, indexed if len(indexed) == 1 else ())
    return min(limits, default=None)
