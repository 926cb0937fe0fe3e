"""Graphs for the rewrites that spread work, and for fusion across layers."""

import numpy as np

from mlcc.ir import DType, ops
from mlcc.ir import scalar as sc
from mlcc.ir.ops import Window
from tests.support.nests import Bench

HALF, SINGLE = DType.FLOAT16, DType.FLOAT32


class Layers(Bench):
    """Its weights keep values near 1, and each node has an origin of its own."""

    def __init__(self, dtype=HALF):
        super().__init__()
        self.dtype = dtype

    def add(self, op, *inputs, dtype=None):
        self.origins = (f"node{len(self.nodes)}",)
        return super().add(op, *inputs, dtype=dtype)

    def x(self, *shape):
        return self.tensor(self.dtype, *shape)

    def scaled(self, *shape, depth=1):
        return self.constant(self.random.standard_normal(shape) / np.sqrt(depth), self.dtype)

    def relu(self, x):
        return self.map(lambda value: sc.call("maximum", value, 0), x)

    def linear(self, x, width):
        product = self.matmul(x, self.scaled(x.shape[-1], width, depth=x.shape[-1]))
        return self.call("add", product, self.scaled(width))

    def conv(self, x, filters, taps=1, stride=1, dilation=1, groups=1):
        reach = (taps - 1) * dilation
        windows = (Window(taps, stride, dilation, reach // 2, reach - reach // 2),) * (x.rank - 2)
        shape = filters, *[taps] * len(windows), x.shape[-1] // groups
        return self.add(
            ops.Conv(windows, groups), x, self.scaled(*shape, depth=np.prod(shape[1:])), self.scaled(filters)
        )

    def depthwise(self, x, taps, **settings):
        return self.conv(x, x.shape[-1], taps, groups=x.shape[-1], **settings)

    def inverted_residual(self, x, hidden, filters, taps=3, stride=1):
        inner = self.relu(self.depthwise(self.relu(self.conv(x, hidden)), taps, stride=stride))
        y = self.conv(inner, filters)
        return self.call("add", y, x) if y.shape == x.shape else y

    def mean(self, x, axes):
        count = np.prod([x.shape[axis] for axis in axes]).item()
        return self.map(lambda value: value * (1 / count), self.reduce("add", x, axes), dtype=x.dtype)

    def norm(self, x, axes=(-1,), centres=True):
        count = np.prod([x.shape[axis] for axis in axes]).item()
        centred = (
            self.map(lambda value, total: value - total * (1 / count), x, self.reduce("add", x, axes), dtype=SINGLE)
            if centres
            else x
        )
        squares = self.reduce("add", self.map(lambda value: value * value, centred, dtype=SINGLE), axes)
        inverse = self.map(lambda total: sc.call("rsqrt", total * (1 / count) + 1e-5), squares)
        operands = centred, inverse, self.scaled(x.shape[-1]), self.scaled(x.shape[-1])
        return self.map(lambda value, factor, scale, shift: value * factor * scale + shift, *operands, dtype=x.dtype)

    def picks(self, experts, *shape):
        """Uneven, with some counted from the end."""
        return self.tensor(DType.INT64, *shape, make=lambda sizes: self.random.geometric(0.4, sizes) % experts - 2)

    def expert(self, rows, picks, experts, width):
        """`rows` is `[tokens, 1 or picks, depth]`."""
        weights = self.take(self.scaled(experts, rows.shape[-1], width, depth=rows.shape[-1]), picks, 0)
        product = self.squeeze(self.matmul(self.unsqueeze(rows, [2]), weights), [2])
        return self.call("add", product, self.take(self.scaled(experts, width), picks, 0))

    def mixture(self, tokens, width, hidden, experts, chosen):
        picks = self.picks(experts, tokens, chosen)
        both = self.expert(self.x(tokens, 1, width), picks, experts, 2 * hidden)
        gated = self.call("multiply", self.relu(self.slice(both, 2, 0, hidden)), self.slice(both, 2, hidden, hidden))
        return self.matmul(self.x(tokens, 1, chosen), self.expert(gated, picks, experts, width))
