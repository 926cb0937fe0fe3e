"""The suppression template against the interpreter."""

import numpy as np
import pytest

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.targets.cuda.templates.sequences import suppress
from tests.support.nests import Bench, preferring

SINGLE = DType.FLOAT32
BOXES = ix.size("n", 0, 100, 1500)


def suppression(b, batches, classes, boxes, count, *, limit=2**63 - 1, threshold=0.25, eligible=1.0):
    """Whole coordinates give empty boxes and overlaps at the very threshold, and rounded scores give ties."""

    def corners(shape):
        low = b.random.integers(0, 40, (*shape[:2], 2))
        return np.concatenate([low, low + b.random.integers(0, 9, low.shape)], -1)

    def scores(shape):
        return np.where(b.random.random(shape) < eligible, b.random.standard_normal(shape).round(1), np.nan)

    operands = (
        b.tensor(SINGLE, batches, boxes, 4, make=corners),
        b.tensor(SINGLE, batches, classes, boxes, make=scores),
        b.tensor(SINGLE, make=lambda _: threshold),
        b.tensor(DType.INT64, make=lambda _: limit),
    )
    return b.add(ops.Suppress(count), *operands)


@pytest.mark.parametrize("choose", [None, preferring(capacity=256, threads=128)])
def test_results(choose, monkeypatch):
    monkeypatch.setattr(suppress, "_MOST_CACHED", 50)
    b = Bench()
    b.keep("sparse", suppression(b, 2, 3, 700, 40, limit=37, eligible=0.06))
    b.keep("with_epilogue", b.call("negate", suppression(b, 1, 1, BOXES, BOXES)))
    b.check(choose, [{"n": n} for n in (0, 1, 33, 1100)])
