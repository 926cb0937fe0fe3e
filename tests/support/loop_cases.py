"""Loop nests of every kind, for any backend."""

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from tests.support.nests import Bench

HALF, BRAIN, SINGLE = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32


def depthwise(b, dtype, shape, taps, stride=1, dilation=1):
    window = ops.Window(taps, stride, dilation, taps // 2 * dilation, taps // 2 * dilation)
    weights, bias = b.weights(dtype, shape[-1], taps, taps, 1), b.weights(dtype, shape[-1])
    return b.add(ops.Conv((window, window), shape[-1]), b.tensor(dtype, *shape), weights, bias)


def pool(b, combine, dtype, shape):
    return b.add(ops.Pool(combine, (ops.Window(3, 2, 1, 1, 1),) * 2), b.tensor(dtype, *shape))


def static_cases():
    b = Bench()
    b.keep("ragged_bias", b.call("add", b.tensor(HALF, 3, 11, 7), b.weights(HALF, 7)))
    b.keep("row_scale", b.call("multiply", b.tensor(BRAIN, 13, 40), b.tensor(BRAIN, 13, 1)))
    b.keep("mixed_widths", b.map(sc.where, b.tensor(DType.BOOL, 333), *(b.tensor(DType.INT64, 333) for _ in "ab")))
    b.keep("scalar", b.call("negate", b.tensor(SINGLE)))
    b.keep("channels_last", b.cast(b.transpose(b.tensor(SINGLE, 2, 24, 4, 5), (0, 2, 3, 1)), HALF))
    b.keep("ragged_transpose", b.transpose(b.pad(b.tensor(HALF, 13, 24), [(0, 3), (0, -2)], 1), (1, 0)))
    b.keep("concat", b.concat([b.tensor(HALF, 5, length) for length in (8, 3, 21)], 1))
    b.keep("reversed", b.slice(b.tensor(DType.INT8, 4, 50), 1, 48, 20, -2))
    b.keep("embedding", b.take(b.weights(HALF, 30, 24), b.tensor(DType.INT64, 2, 9), 0))
    b.keep("take_along", b.take_along(b.tensor(SINGLE, 6, 20), b.tensor(DType.INT32, 6, 10), 1))
    b.keep("depthwise3", depthwise(b, HALF, (2, 5, 7, 16), 3), depthwise(b, SINGLE, (1, 9, 8, 6), 3, 2, 2))
    b.keep("depthwise7", depthwise(b, HALF, (1, 6, 8, 8), 7))
    b.keep("pool", pool(b, "maximum", HALF, (1, 9, 12, 8)))
    b.keep("integer_product", b.matmul(b.tensor(DType.INT32, 6, 41), b.tensor(DType.INT32, 41, 10)))
    b.keep("short_scan", b.add(ops.Scan("add", 1), b.tensor(DType.INT64, 5, 9)))
    b.keep("short_sort", b.add(ops.Sort(0, 3, True), b.tensor(DType.INT8, 8, 5)))
    updates, places = b.tensor(SINGLE, 3, 8), b.tensor(DType.INT64, 3, 1)
    b.keep("short_scatter", b.add(ops.Scatter((None, 1)), b.tensor(SINGLE, 60, 8), updates, places))
    return b


def variable_cases():
    b, m, n = Bench(), ix.size("m", 0, 8, 40), ix.size("n", 1, 16, 70)
    b.keep("bias", b.call("add", b.tensor(HALF, m, n), b.tensor(HALF, n)))
    b.keep("transpose", b.transpose(b.tensor(SINGLE, m, n), (1, 0)), b.transpose(b.tensor(HALF, n, 16), (1, 0)))
    b.keep("concat", b.concat([b.tensor(SINGLE, 3, m), b.tensor(SINGLE, 3, n)], 1))
    b.keep("gather", b.take(b.tensor(SINGLE, m, 8), b.tensor(DType.INT64, n), 0))
    b.keep("depthwise", depthwise(b, HALF, (1, m, n, 8), 3))
    b.keep("pool", pool(b, "add", SINGLE, (m, 3, n, 3)))
    b.keep("product", b.matmul(b.tensor(DType.FLOAT64, n, m), b.tensor(DType.FLOAT64, m, 6)))
    return b


VARIABLE_SIZES = [{"m": m, "n": n} for m, n in ((1, 1), (7, 19), (0, 5), (16, 64))]
