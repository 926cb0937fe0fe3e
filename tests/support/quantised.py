"""Graphs of many small quantised products, spelled as the importer spells them.

Scales are powers of two and activations are small, so every format computes them exactly.
"""

import io

import numpy as np

from mlcc.ir import DType, ops
from mlcc.ir.ops import Window
from mlcc.ir.quantisation import Dequantised
from mlcc.targets.weights import WeightFile
from tests.support.products import LENGTH, SIDE, Products, same

U8, S8, E4M3 = DType.UINT8, DType.INT8, DType.FLOAT8_E4M3
CODEBOOK = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


class QuantisedProducts(Products):
    def centred(self, codes, zero=0):
        """As the operands of MatMulInteger and ConvInteger are."""
        zero = self.b.constant(zero, codes.dtype) if isinstance(zero, int | np.ndarray) else zero
        return Dequantised(codes, self.b.constant(1, DType.INT32), zero, DType.INT32).build(self.b)

    def bytes(self, *shape, dtype=S8, zero=0):
        """Constant codes over the type's whole range."""
        limits = np.iinfo(dtype.numpy)
        return self.centred(self.b.constant(self.random.integers(limits.min, limits.max + 1, shape), dtype), zero)

    def fed(self, *shape, dtype=U8, zero=0):
        return self.centred(self.input(*shape, dtype=dtype), zero)

    def integer_conv(self, name, x, filters, windows, groups=1, **codes):
        weights = self.bytes(filters, *(window.taps for window in windows), x.shape[-1] // groups, **codes)
        self.outputs[name] = self.b.add(ops.Conv(tuple(windows), groups), x, weights)

    def packed(self, levels, shape, axis=0, group=None, has_zero=False, dtype=None):
        """Weights of these levels, with a scale for each `group` along the axis that is summed."""
        b, length = self.b, shape[axis]
        codes = b.constant(self.random.choice(np.array(levels), shape), dtype or (S8 if min(levels) < 0 else U8))

        def parameter(values, dtype):
            groups = [-(-length // (group or length)) if at == axis else n for at, n in enumerate(shape)]
            spread = np.repeat(self.random.choice(values, groups), group or 1, axis)
            return b.constant(spread.take(range(length if group else 1), axis), dtype)

        zero = parameter(np.array(levels), codes.dtype) if has_zero else b.constant(0, codes.dtype)
        return Dequantised(codes, parameter([0.5, 1, 2], DType.FLOAT32), zero, self.dtype).build(b)

    def wide_matmul(self, name, x, weights):
        self.outputs[name] = self.b.add(ops.MatMul(), x, weights, dtype=DType.FLOAT32)


def integer_kinds():
    p = QuantisedProducts(U8)
    p.matmul("weights", p.fed(LENGTH, 328, zero=7), p.bytes(328, 200))
    p.matmul("past float32", p.fed(40, 4096), p.centred(p.b.constant(np.full((4096, 64), 127), S8)))
    p.matmul("odd", p.fed(37, 203, dtype=S8, zero=-5), p.bytes(203, 75, dtype=U8, zero=128))
    p.matmul("weights' zero points", p.fed(20, 96, zero=200), p.bytes(96, 40, zero=np.arange(40) - 20))
    p.matmul("zero points of rows", p.fed(24, 64, zero=p.input(24, 1)), p.bytes(64, 48))
    p.matmul("vector", p.fed(1, 520, zero=p.input(1, 1)), p.bytes(520, 44))
    p.matmul("activations", p.fed(2, 40, LENGTH, zero=3), p.fed(2, LENGTH, 21, zero=250))
    p.matmul("keys", p.fed(2, 40, 64), p.centred(p.b.move_axis(p.input(2, LENGTH, 64, dtype=S8), -1, -2)))
    p.integer_conv("image", p.fed(2, SIDE, 11, 64, zero=99), 72, [same(3), same(3, 2)])
    p.integer_conv("wider than its input", p.fed(1, SIDE, 4, 16, zero=9), 32, [same(5, 1, 2), Window(7, 2, 1, 5, 2)])
    p.integer_conv("line", p.fed(2, LENGTH, 144, dtype=S8), 40, [same(5, 1, 2)], zero=3)
    p.integer_conv("groups", p.fed(1, 7, SIDE, 18, zero=1), 24, [same(3), same(3)], groups=3, dtype=U8, zero=17)
    p.integer_conv("depthwise", p.fed(1, 7, SIDE, 24, zero=31), 24, [same(3), same(3, 2)], groups=24)
    planar = p.centred(p.b.move_axis(p.input(2, 3, SIDE, 21), 1, -1), 114)
    p.integer_conv("stem", planar, 32, [same(7, 2), same(7, 2)])
    p.integer_conv("deep and odd", p.fed(1, 5, 6, 67, zero=2), 16, [same(3), same(3)])
    return p.finish()


def float8_kinds():
    """Small whole numbers, which even truncated sums hold."""
    p = QuantisedProducts(DType.FLOAT32)

    def rounded(*shape):
        codes = p.b.map(lambda x: x + 0, p.input(*shape), dtype=E4M3)
        return Dequantised(codes, p.b.constant(0.5, DType.FLOAT32), p.b.constant(0, E4M3), DType.FLOAT32).build(p.b)

    levels = [-3, -2, 0, 1, 6]
    p.matmul("weights", rounded(LENGTH, 328), p.packed(levels, (328, 200), dtype=E4M3))
    p.matmul("vector", rounded(3, 520), p.packed(levels, (520, 44), dtype=E4M3))
    for name, channels in {"image": 32, "stem": 3, "deep and odd": 67}.items():
        weights = p.b.reshape(p.packed(levels, (40, 9 * channels), 1, dtype=E4M3), (40, 3, 3, channels))
        p.outputs[name] = p.b.add(ops.Conv((same(3), same(3))), rounded(2, SIDE, 6, channels), weights)
    return p.finish()


ENCODINGS = {
    "4 bits": {"levels": range(-8, 8), "group": 32},
    "4 bits and zero points": {"levels": range(16), "group": 16, "has_zero": True},
    "8 bits": {"levels": range(-128, 128)},
    "8 bits and zero points": {"levels": range(256), "group": 96, "has_zero": True},
    "codebook": {"levels": CODEBOOK, "group": 128},
    "e4m3": {"levels": [-448, -2.5, 0, 0.125, 1, 15], "dtype": E4M3},
    "e5m2": {"levels": [-96, -2.5, 0, 0.125, 1, 14], "dtype": DType.FLOAT8_E5M2, "group": 64},
}


def packed_kinds(dtype, rows):
    """Each encoding, at depths and widths that fill no tile."""
    p = QuantisedProducts(dtype)
    for number, (name, encoding) in enumerate(ENCODINGS.items()):
        depth, columns = (328, 203, 1100)[number % 3], (44, 75)[number % 2]
        p.wide_matmul(name, p.input(rows, depth), p.packed(shape=(depth, columns), **encoding))

    x, (gate, gated) = p.input(rows, 256), (p.packed(CODEBOOK, (256, 24), group=64) for _ in range(2))
    p.outputs["siblings"] = p.b.call(
        "subtract", *(p.b.add(ops.MatMul(), x, w, dtype=DType.FLOAT32) for w in (gate, gated))
    )
    return p.finish()


def tied_embeddings(dtype, rows):
    """A table that is also the weights of the last product, in a model with quantised weights."""
    p = QuantisedProducts(dtype)
    table = p.weights(1000, 248)
    embedded = p.b.take(table, p.b.map(lambda ids: ids * 333 + 500, p.input(rows, dtype=DType.INT64)), 0)
    p.outputs["negated"] = p.b.map(lambda x: -x, p.b.take(table, p.input(5, dtype=DType.INT64), 0))
    p.wide_matmul("hidden", p.input(rows, 64), p.packed(range(-8, 8), (64, 16)))
    p.outputs["residual"] = p.b.call("add", p.b.matmul(embedded, p.packed(range(-1, 2), (248, 248))), embedded)
    p.wide_matmul("logits", p.input(rows, 248), p.b.move_axis(table, 0, 1))
    return p.finish()


def stored_bytes(program, backend):
    weights = io.BytesIO()
    backend.emit("model", program, WeightFile(weights))
    return weights.tell()


def other_packed_readers(dtype):
    p = QuantisedProducts(dtype)
    p.wide_matmul("batched", p.input(3, 20, 72), p.packed(range(-8, 8), (3, 72, 20), 1, 24))
    weights = p.b.reshape(p.packed(range(-128, 128), (40, 9 * 16), 1), (40, 3, 3, 16))
    conv = ops.Conv((same(3), same(3, 2)), groups=2)
    p.outputs["image"] = p.b.add(conv, p.input(2, SIDE, 11, 32), weights, dtype=DType.FLOAT32)

    ids = p.input(2, LENGTH, dtype=DType.INT64)
    p.outputs["table"] = p.b.take(p.packed(range(16), (5, 75), 1, 16, has_zero=True), ids, 0)
    p.outputs["table of levels"] = p.b.take(p.packed(CODEBOOK, (6, 40), 0), ids, 0)
    return p.finish()
