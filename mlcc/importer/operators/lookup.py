"""Finds run-time integers in a constant table."""

from __future__ import annotations

import numpy as np

from mlcc.importer.lowering import Lowering
from mlcc.ir import Array, DType, Node
from mlcc.ir import scalar as sc

_FAN_OUT = 64  # The keys that one round of the search compares with. A round is one kernel.


def look_up(b: Lowering, x: Node, keys: Array, values: Array, default: Array | int) -> Node:
    """The value of the first key that equals each element of `x`, or else `default`."""
    distinct, firsts = np.unique(keys, return_index=True)
    table = np.append(values[firsts], np.asarray(default, values.dtype))
    if not len(distinct):
        return b.broadcast(b.constant(table[-1]), x.shape)

    x, sorted_keys = b.cast(x, DType.of(keys.dtype)), b.constant(distinct)
    place = _last_not_above(b, x, sorted_keys, len(distinct))
    found = b.call("equal", b.take(sorted_keys, place, 0), x)
    return b.take(b.constant(table), b.map(lambda is_key, at: sc.where(is_key, at, len(distinct)), found, place), 0)


def _last_not_above(b: Lowering, x: Node, sorted_keys: Node, count: int) -> Node:
    """The place of the last key that is at most `x`, or 0. Each round narrows the range to one stride."""
    strides = [1]
    while strides[0] * _FAN_OUT < count:
        strides.insert(0, strides[0] * _FAN_OUT)

    wanted, start = b.unsqueeze(x, [-1]), b.constant(0, DType.INT32)
    for stride in strides:
        offsets = b.constant(np.arange(0, min(count, stride * _FAN_OUT), stride), DType.INT32)
        places = b.map(lambda first, offset: sc.call("minimum", first + offset, count - 1), start, offsets)
        pivots = b.take(sorted_keys, places, 0)
        passed = b.map(lambda pivot, value, place: sc.where(pivot <= value, place, 0), pivots, wanted, places)
        start = b.reduce("maximum", passed, [-1])
    return b.squeeze(start, [-1])
