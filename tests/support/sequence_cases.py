"""Long scans, sorts, searches, scatters and suppressions, for any backend."""

import numpy as np

from mlcc.ir import DType, ops
from mlcc.ir import index as ix

HALF, BRAIN, SINGLE = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32
LENGTH = ix.size("n", 0, 100, 3000)
SIZES = [{"n": n} for n in (0, 1, 700)]


def scans(b):
    b.keep("sum", b.call("negate", b.add(ops.Scan("add", 1), b.tensor(SINGLE, 3, 1100))))
    b.keep("outer", b.add(ops.Scan("maximum", 1), b.tensor(DType.INT8, 2, 40, 5)))
    b.keep("variable", b.add(ops.Scan("add", 1), b.tensor(DType.INT64, 2, LENGTH)))


def sorts(b, tiny=1e-40):
    specials = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, tiny])
    x = b.tensor(SINGLE, 2, 3000)
    top = b.add(ops.Sort(1, 10, True), x)
    b.keep("top", top, b.take_along(x, top, 1))
    b.keep("rising", b.add(ops.Sort(0, 5, True), b.tensor(DType.INT64, 900, make=lambda _: np.arange(900) - 450)))
    for dtype, descending in ((SINGLE, True), (DType.FLOAT64, False)):
        x = b.tensor(dtype, 70, 2, make=lambda shape: b.random.choice(specials, shape))
        b.keep("specials", b.add(ops.Sort(0, 70, descending), x))
    b.keep("ties", b.add(ops.Sort(0, LENGTH, False), b.tensor(DType.INT8, LENGTH)))


def searches(b):
    def few_values(shape):
        return b.random.choice([np.nan, np.inf, 0.0, -0.0, 1, -1], shape)

    rows = b.tensor(SINGLE, 2, LENGTH, make=lambda shape: np.sort(few_values(shape)))
    b.keep("counts", b.add(ops.Search(), rows, b.tensor(SINGLE, 2, 150, make=few_values)))


def scatters(b):
    for combine, dtype in ((None, DType.FLOAT16), ("add", SINGLE), ("minimum", DType.INT8)):
        operands = b.tensor(dtype, 300, 10), b.tensor(dtype, LENGTH, 10), b.tensor(DType.INT64, LENGTH, 1)
        b.keep(f"rows_{combine}", b.add(ops.Scatter((None, 1), combine), *operands))
    operands = b.tensor(SINGLE, 40, 7), b.tensor(SINGLE, 30, 5), b.tensor(DType.INT32, 30, 5)
    b.keep("elements", b.call("abs", b.add(ops.Scatter((None, 1)), *operands)))
    operands = b.tensor(DType.INT64, 50, 30), b.tensor(DType.INT64, 90), *(b.tensor(DType.INT64, 90) for _ in "ij")
    b.keep("points", b.add(ops.Scatter((None, None), "add"), *operands))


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
