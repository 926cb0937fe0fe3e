"""Reductions of every kind, for any backend."""

import numpy as np

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from tests.support.nests import Bench

HALF, BRAIN, SINGLE = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32


def norm(b, x, axes):
    share = 1 / ix.concrete(ix.product(x.shape[axis] for axis in axes))
    centred = b.map(lambda value, total: value - total * share, x, b.reduce("add", x, axes), dtype=SINGLE)
    squares = b.reduce("add", b.call("multiply", centred, centred), axes)
    scale, shift = b.weights(x.dtype, x.shape[-1]), b.weights(x.dtype, x.shape[-1])

    def finish(value, total, scale, shift):
        return value * sc.call("rsqrt", total * share + 1e-5) * scale + shift

    return b.map(finish, centred, squares, scale, shift, dtype=x.dtype)


def argmax(b, x, axis):
    positions = b.generate(x.shape, lambda *index: sc.index_value(index[axis]))
    tops = b.map(lambda value, top, at: sc.where(value < top, 2**40, at), x, b.reduce("maximum", x, [axis]), positions)
    return b.reduce("minimum", tops, [axis])


def with_specials(b, shape):
    values = b.values(SINGLE, shape)
    values[0, -1], values[1, 0], values[2] = np.nan, np.inf, -np.inf
    return values


def static_cases():
    b = Bench()
    residual = b.call("add", b.tensor(HALF, 5, 768), b.tensor(HALF, 5, 768))
    b.keep("layer_norm", norm(b, residual, [1]), residual)
    b.keep("group_norm", norm(b, b.tensor(SINGLE, 2, 35, 3, 4), [1, 3]))
    b.keep("instance_norm", norm(b, b.tensor(HALF, 2, 90, 12), [1]))
    b.keep("softmax", b.softmax(b.tensor(SINGLE, 9, 77, make=lambda shape: with_specials(b, shape))))
    b.keep("tiny_rows", b.softmax(b.tensor(DType.BFLOAT16, 70, 3)))
    b.keep("global_pool", b.reduce("add", b.tensor(HALF, 3, 7, 7, 72), [1, 2]))
    b.keep("argmax", argmax(b, b.tensor(DType.INT8, 4, 300), 1), argmax(b, b.tensor(HALF, 50, 11), 0))
    x = b.tensor(DType.FLOAT64, 3, 130)
    b.keep("siblings", b.call("subtract", b.reduce("multiply", x, [1]), b.reduce("minimum", x, [1])))
    b.keep("any", b.reduce("maximum", b.map(lambda value: value > 2, b.tensor(SINGLE, 6, 45)), [1]))
    b.keep("looked_up", norm(b, b.take(b.weights(HALF, 20, 64), b.tensor(DType.INT64, 7), 0), [1]))
    return b


def long_cases():
    b = Bench()
    b.keep("softmax", b.softmax(b.tensor(SINGLE, 2, 20011)))
    b.keep("argmax", argmax(b, b.tensor(HALF, 1, 17001), 1))
    b.keep("instance_norm", norm(b, b.tensor(SINGLE, 1, 2100, 10), [1]))
    return b


def variable_cases():
    b, m, n = Bench(), ix.size("m", 0, 8, 40), ix.size("n", 0, 100, 5000)
    b.keep("softmax", b.softmax(b.tensor(SINGLE, m, n)), b.softmax(b.tensor(HALF, 3, m)))
    b.keep("mean_pool", b.reduce("add", b.tensor(HALF, 2, n, 24), [1]))
    b.keep("columns", b.reduce("maximum", b.tensor(DType.INT16, n, m), [0]))
    b.keep("everything", b.reduce("add", b.tensor(DType.INT64, m, n), [0, 1]))
    b.keep("layer_norm", norm(b, b.tensor(HALF, m, 96), [1]))
    return b


VARIABLE_SIZES = [{"m": m, "n": n} for m, n in ((1, 1), (5, 333), (0, 4), (3, 0), (2, 2049))]
