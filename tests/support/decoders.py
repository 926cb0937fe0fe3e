"""Builds the layers of a language model's decoding step."""

import numpy as np

from mlcc.ir import Builder, DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc


class Layers:
    def __init__(self, dtype=DType.FLOAT32):
        self.b, self.dtype, self.random = Builder(), dtype, np.random.default_rng(0)

    def input(self, *shape):
        return self.b.input(f"x{len(self.b.inputs)}", self.dtype, shape)

    def weights(self, *shape):
        return self.b.constant(self.random.normal(0, shape[0] ** -0.5, shape), self.dtype)

    def linear(self, x, columns):
        return self.b.matmul(x, self.weights(x.shape[-1], columns))

    def mean(self, x):
        return self.b.map(lambda total: total / x.shape[-1], self.b.reduce("add", x, [-1]))

    def rms_norm(self, x):
        mean = self.mean(self.b.map(lambda value: value * value, x, dtype=DType.FLOAT32))
        return self.b.map(lambda value, square: value * sc.call("rsqrt", square + 1e-5), x, mean, dtype=x.dtype)

    def layer_norm(self, x):
        normed = self.rms_norm(self.b.map(lambda value, mean: value - mean, x, self.mean(x), dtype=x.dtype))
        return self.b.map(lambda a, b, c: a * b + c, normed, self.weights(x.shape[-1]), self.weights(x.shape[-1]))

    def gated(self, x, columns):
        gate, up = self.linear(x, columns), self.linear(x, columns)
        return self.b.map(lambda a, b: a * sc.call("sigmoid", a) * b, gate, up)

    def rotate(self, x, cos, sin):
        low, high = (self.b.slice(x, -1, start, x.shape[-1] // 2) for start in (0, x.shape[-1] // 2))
        turned = self.b.concat([self.b.call("negate", high), low], -1)
        return self.b.map(lambda a, b, c, d: a * b + c * d, x, cos, turned, sin)

    def attend(self, q, k, v, *masks, zero_nan_weights=False):
        """Operands are `[batch, heads, length, head]`, and several heads of `q` may share one of `k` and `v`."""
        sharing = q.shape[1] // k.shape[1]
        k, v = (
            self.b.view(cache, (*q.shape[:2], *cache.shape[2:]), lambda n, h, i, j: (n, h // sharing, i, j))
            for cache in (k, v)
        )
        score = sum((sc.argument(1 + at, self.dtype) for at in range(len(masks))), sc.argument(0, self.dtype) * 0.125)
        return self.b.add(ops.Attention(score, zero_nan_weights), q, k, v, *masks)

    def decoder(self, layers, width, hidden, heads, kv_heads, past, vocabulary, *, whole_caches=False):
        """The logits, and each layer's new key and value or, with `whole_caches`, its caches with those appended."""
        b, head, outputs = self.b, width // heads, {}
        x, angles = self.input(1, width), self.input(1, 1, 1, head)
        cos, sin = b.call("cos", angles), b.call("sin", angles)
        for layer in range(layers):
            projected = self.linear(self.rms_norm(x), width + 2 * kv_heads * head)
            q, k, v = (
                b.reshape(b.slice(projected, -1, start * head, count * head), (1, count, 1, head))
                for start, count in ((0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads))
            )
            new = self.rotate(k, cos, sin), v
            caches = [b.concat([self.input(1, kv_heads, past, head), entry], 2) for entry in new]
            outputs |= dict(zip((f"key{layer}", f"value{layer}"), caches if whole_caches else new, strict=True))
            mixed = b.reshape(self.attend(self.rotate(q, cos, sin), *caches), (1, width))
            x = b.call("add", x, self.linear(mixed, width))
            x = b.call("add", x, self.linear(self.gated(self.rms_norm(x), hidden), width))
        return b.finish({"logits": self.linear(self.rms_norm(x), vocabulary), **outputs})


def normal_feeds(graph, sizes=None):
    generator = np.random.default_rng(1)
    return {
        name: generator.normal(size=[ix.concrete(dim, sizes) for dim in node.shape]).astype(node.dtype.numpy)
        for name, node in graph.inputs.items()
    }
