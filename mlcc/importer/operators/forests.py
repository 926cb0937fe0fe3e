"""Decision trees as tables, and the gathers that take each sample to a leaf of each tree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering
from mlcc.importer.operators.bits import ordinals, ordinals_of
from mlcc.ir import Array, DType, Node
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Scalar

_DEEPEST_ALWAYS_WALKED = 32
_MOST_EXTRA_WORK = 16  # What jumping may cost, as a multiple of walking, to save its launches.


class Mode(IntEnum):
    """How a branch tests its feature. The numbers are those of TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Branches:
    """The branches of some trees, as a file states them. A child is the number of a branch, or `~leaf`."""

    features: Array
    modes: Array
    thresholds: Array  # Of the type that features are compared in.
    true_children: Array
    false_children: Array
    missing_is_true: Array
    members: Sequence[Array] = ()  # A set for each BRANCH_MEMBER, in order.


@dataclass(frozen=True)
class _Tests:
    """Branches in one form: whether the ordinal of a feature lies from `lows` to `highs`."""

    features: Array
    lows: Array
    highs: Array
    inside: Array
    outside: Array


def reach_leaves(b: Lowering, x: Node, branches: Branches, roots: Array) -> Node:
    """The number of the leaf for each row of `x` in each tree, with the trees in any order.

    Walking takes a step for each level, in all trees at once. Trees that are deep and thin jump instead.
    """
    tests = _as_tests(branches)
    keys = ordinals(b, b.cast(x, DType.of(branches.thresholds.dtype)))
    levels = _levels(tests)
    depths, sizes = _measure(tests, levels, roots)
    rounds = np.ceil(np.log2(np.maximum(depths, 1)))
    jumps = (depths > _DEEPEST_ALWAYS_WALKED) & (sizes * rounds <= _MOST_EXTRA_WORK * depths)

    reached = []
    for chosen, descend in ((~jumps, _walk), (jumps, _jump)):
        if chosen.any():
            states, starts, leaves = _states(tests, levels, roots[chosen])
            ends = descend(b, keys, states, starts, int(depths[chosen].max()))
            reached.append(b.take(b.constant(leaves, DType.INT32), ends, 0))
    return b.concat(reached, 1)


# ---- Tables ----


def _as_tests(branches: Branches) -> _Tests:
    """A NaN has the largest ordinal, so it is outside every range but one that is made for it."""
    modes, thresholds = branches.modes, ordinals_of(branches.thresholds)
    infinity, nan = ordinals_of(np.array([np.inf, np.nan], branches.thresholds.dtype)).tolist()

    # An order splits the numbers in two. The range is the side that a NaN does not go with.
    last_below = thresholds - np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE))
    true_is_below = np.isin(modes, (Mode.BRANCH_LEQ, Mode.BRANCH_LT))
    last_below = np.where(thresholds == nan, np.where(true_is_below, -infinity - 1, infinity), last_below)
    range_is_below = true_is_below != branches.missing_is_true
    lows, highs = np.where(range_is_below, -infinity, last_below + 1), np.where(range_is_below, last_below, infinity)

    is_order = modes < Mode.BRANCH_EQ
    lows, highs = np.where(is_order, lows, thresholds), np.where(is_order, highs, np.minimum(thresholds, infinity))
    inside_is_false = np.where(is_order, branches.missing_is_true, modes == Mode.BRANCH_NEQ)
    tests = _Tests(
        branches.features.copy(),
        lows.astype(thresholds.dtype),
        highs.astype(thresholds.dtype),
        np.where(inside_is_false, branches.false_children, branches.true_children),
        np.where(inside_is_false, branches.true_children, branches.false_children),
    )
    return _with_sets(tests, dict(_sets(branches, nan)))


def _sets(branches: Branches, nan: int) -> Iterator[tuple[int, list[int]]]:
    """The branches that one range cannot express, each with the sorted ordinals for which it is true."""
    members = dict(zip(np.flatnonzero(branches.modes == Mode.BRANCH_MEMBER).tolist(), branches.members, strict=True))
    for branch in np.flatnonzero((branches.modes == Mode.BRANCH_EQ) & branches.missing_is_true).tolist():
        members[branch] = branches.thresholds[branch : branch + 1]
    for branch, values in members.items():
        numbers = set(ordinals_of(values.astype(branches.thresholds.dtype)).tolist()) - {nan}
        yield branch, sorted(numbers | {nan} if branches.missing_is_true[branch] else numbers)


def _with_sets(tests: _Tests, sets: dict[int, list[int]]) -> _Tests:
    """Each set becomes a binary search, whose root takes the place of its branch."""
    columns: list[Array] = [getattr(tests, field.name) for field in fields(tests)]
    added: list[tuple[int, ...]] = []

    def search(branch: int, members: list[int]) -> tuple[int, ...]:
        feature, true, false = (int(column[branch]) for column in (tests.features, tests.inside, tests.outside))
        if len(members) <= 1:
            low, high = members * 2 or (1, 0)
            return feature, low, high, true, false
        middle = len(members) // 2
        halves = search(branch, members[:middle]), search(branch, members[middle:])
        added.extend(halves)
        second = len(tests.features) + len(added) - 1
        return feature, members[0], members[middle - 1], second - 1, second

    for branch, members in sets.items():
        for column, value in zip(columns, search(branch, members), strict=True):
            column[branch] = value
    extra = np.array(added, np.int64).reshape(-1, len(columns)).T
    return _Tests(*(np.append(old, new.astype(old.dtype)) for old, new in zip(columns, extra, strict=True)))


def _branches_below(tests: _Tests, parents: Array) -> Array:
    children = np.concatenate([tests.inside[parents], tests.outside[parents]])
    return np.asarray(children[children >= 0])


def _levels(tests: _Tests) -> list[Array]:
    """The branches in groups, each after those of all its parents. Subtrees may be shared."""
    count = len(tests.features)
    parents_left = np.bincount(_branches_below(tests, np.arange(count)), minlength=count)
    levels, level = [], np.flatnonzero(parents_left == 0)
    while level.size:
        levels.append(level)
        children, edges = np.unique(_branches_below(tests, level), return_counts=True)
        parents_left[children] -= edges
        level = children[parents_left[children] == 0]
    if parents_left.any():
        raise ModelError("the branches of a tree form a cycle", hint="export the model again")
    return levels


def _measure(tests: _Tests, levels: Sequence[Array], roots: Array) -> tuple[Array, Array]:
    """The depth of each tree, and its number of branches, in which a shared one counts for each way to it."""
    count = len(tests.features)
    depths, sizes = np.zeros(count + 1, np.int64), np.zeros(count + 1, np.int64)  # The last stands for every leaf.
    for level in reversed(levels):
        inside, outside = np.maximum(tests.inside[level], -1), np.maximum(tests.outside[level], -1)
        depths[level] = 1 + np.maximum(depths[inside], depths[outside])
        sizes[level] = np.minimum(1 + sizes[inside] + sizes[outside], count)
    return depths[np.maximum(roots, -1)], sizes[np.maximum(roots, -1)]


def _states(tests: _Tests, levels: Sequence[Array], roots: Array) -> tuple[_Tests, Array, Array]:
    """These trees alone, with each leaf as a test that leads to itself. Also their roots, and each state's leaf."""
    is_reached = np.zeros(len(tests.features), bool)
    is_reached[roots[roots >= 0]] = True
    for level in levels:
        is_reached[_branches_below(tests, level[is_reached[level]])] = True

    kept = np.flatnonzero(is_reached)
    nodes = np.unique(np.concatenate([roots, tests.inside[kept], tests.outside[kept]]))  # The leaves come first.
    leaves = nodes[: len(nodes) - len(kept)]

    def column(of_leaves: Array | int, values: Array) -> Array:
        return np.concatenate([np.broadcast_to(of_leaves, leaves.shape).astype(values.dtype), values[kept]])

    lowest = tests.lows.min(initial=0)
    inside, outside = (np.searchsorted(nodes, column(leaves, side)) for side in (tests.inside, tests.outside))
    states = _Tests(column(0, tests.features), column(lowest, tests.lows), column(0, tests.highs), inside, outside)
    return states, np.searchsorted(nodes, roots), ~leaves


# ---- Descending ----


def _constants(b: Lowering, states: _Tests) -> list[Node]:
    """The columns. In most forests every range has the same low end, which is then one number."""
    lows = states.lows[0] if (states.lows == states.lows[0]).all() else states.lows
    features, inside, outside = (b.constant(x, DType.INT32) for x in (states.features, states.inside, states.outside))
    return [features, b.constant(lows), b.constant(states.highs), inside, outside]


def _child(key: Scalar, low: Scalar, high: Scalar, inside: Scalar, outside: Scalar) -> Scalar:
    return sc.where((low <= key) & (key <= high), inside, outside)


def _walk(b: Lowering, keys: Node, states: _Tests, starts: Array, depth: int) -> Node:
    columns = _constants(b, states)
    current = b.broadcast(b.constant(starts, DType.INT32), (keys.shape[0], len(starts)))
    for _ in range(depth):
        features, *rest = (b.take(column, current, 0) if column.rank else column for column in columns)
        current = b.map(_child, b.take_along(keys, features, 1), *rest)
    return current


def _jump(b: Lowering, keys: Node, states: _Tests, starts: Array, depth: int) -> Node:
    """Makes every test at once. Each round then doubles how far a state's pointer leads."""
    features, *rest = _constants(b, states)
    pointers = b.map(_child, b.take(keys, features, 1), *rest)
    for _ in range(math.ceil(math.log2(depth))):
        pointers = b.take_along(pointers, pointers, 1)
    return b.take(pointers, b.constant(starts, DType.INT32), 1)
