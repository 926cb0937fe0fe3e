"""The loop transformations that the templates of loop nests and row nests share. Each rewrites a tuple of stores."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import TypeAlias

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.problems import Store, extent_of
from mlcc.targets.common.emitter import split_into_lanes

Stores: TypeAlias = tuple[Store, ...]
Axes: TypeAlias = tuple[Index, ...]

_LARGEST_EXPANSION = 250  # Operations.
_NEVER = (-1,)  # A mask.


def values_of(stores: Stores) -> list[sc.Scalar]:
    return [store.value for store in stores]


def loads_of(stores: Stores) -> list[sc.Load]:
    return [node for node in sc.walk(*values_of(stores)) if isinstance(node, sc.Load)]


def operation_count(stores: Stores) -> int:
    return sum(1 for _ in sc.walk(*values_of(stores)))


def substitute(stores: Stores, bindings: ix.Bindings, mask: sc.Conditions = (), beyond: Axes = ()) -> Stores:
    """Replaces variables. Nothing is stored where `mask` fails, which only the variables `beyond` can make it do.

    A load that depends on none of those is in bounds anyway. It stays unmasked, so that it can be shared.
    """

    def restrict(node: sc.Scalar) -> sc.Scalar:
        if isinstance(node, sc.Load) and node.depends_on(*beyond):
            return sc.load(node.dtype, node.buffer, node.offset, node.mask + mask)
        return node

    def rewrite(store: Store) -> Store:
        value = sc.substitute(store.value, bindings)
        remaining = sc.open_conditions([*(ix.substitute(condition, bindings) for condition in store.mask), *mask])
        return replace(
            store,
            offset=ix.substitute(store.offset, bindings),
            value=sc.transform(value, restrict) if sc.open_conditions(mask) != () else value,
            mask=_NEVER if remaining is None else remaining,
        )

    return tuple(map(rewrite, stores))


def merge_axes(stores: Stores, axes: Axes, name: str) -> tuple[Stores, Index]:
    """One axis in place of several."""
    shape = [extent_of(axis) for axis in axes]
    merged = ix.variable(name, ix.product(shape))
    return substitute(stores, ix.bind(axes, ix.unflatten(merged, shape))), merged


def coalesce(stores: Stores, axes: Axes, stem: str) -> tuple[Stores, Axes]:
    """Merges neighbouring axes wherever no address needs them apart. At least one axis is left."""
    kept: list[Index] = []
    for position, axis in enumerate(axis for axis in axes if axis != 0):
        if kept:
            merged_stores, merged = merge_axes(stores, (kept[-1], axis), f"{stem}{position}")
            if _divisions(merged_stores) <= _divisions(stores):
                stores, kept[-1] = merged_stores, merged
                continue
        kept.append(axis)
    return stores, tuple(kept) or (0,)


def _divisions(stores: Stores) -> int:
    def count(index: Index) -> int:
        atoms = (atom for atoms in ix.terms_of(index) for atom in atoms if isinstance(atom, ix.Binary))
        return sum(1 + count(atom.left) + count(atom.right) for atom in atoms if not ix.is_dim(atom.expression))

    indices = [index for node in sc.walk(*values_of(stores)) for index in node.indices]
    indices += [index for store in stores for index in (store.offset, *store.mask)]
    return sum(map(count, indices))


def vectorise(stores: Stores, axis: Index, width: int) -> tuple[Stores, Index, Index]:
    """Splits the axis into chunks of `width` lanes. Returns the stores and those two variables."""
    chunk, lane, in_bounds = split_into_lanes(axis, width)
    return substitute(stores, ix.bind([axis], [chunk * width + lane]), in_bounds, (lane,)), chunk, lane


def unroll(stores: Stores, step: Index) -> Stores:
    """The stores for each value of `step`, without those that are known not to happen."""
    copies = (substitute(stores, ix.bind([step], [number])) for number in range(ix.concrete(extent_of(step))))
    return tuple(store for copy in copies for store in copy if store.mask != _NEVER)


def expand_windows(stores: Stores, most_taps: int = 27) -> Stores:
    """Writes out short reductions, or the inner loops of longer ones, so that neighbouring windows share loads."""

    def expand(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Reduction):
            return node
        inside = [part for part in sc.walk(node.body) if part.depends_on(*node.variables)]
        if any(isinstance(part, sc.Reduction) for part in inside):
            return node

        most = min(most_taps, _LARGEST_EXPANSION // max(len(inside), 1))
        for first in range(len(node.variables)):
            count = ix.product(node.extents[first:])
            if isinstance(count, int) and count <= most:
                taps = itertools.product(*(range(ix.concrete(extent)) for extent in node.extents[first:]))
                terms = (sc.substitute(node.body, ix.bind(node.variables[first:], tap)) for tap in taps)
                total = functools.reduce(functools.partial(sc.call, node.combine), terms)
                return sc.Reduction(node.dtype, node.combine, node.variables[:first], total) if first else total
        return node

    return tuple(replace(store, value=sc.transform(store.value, expand)) for store in stores)
