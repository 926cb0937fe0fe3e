"""Attention nodes with every kind of score, many to a graph."""

import math

import numpy as np

from mlcc.ir import Builder, DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc

LOWEST = float(np.finfo(np.float32).min)


def _normal(random, shape):
    """Values that TF32 holds exactly, so that a sharp softmax does not magnify their rounding."""
    return random.standard_normal(shape).astype(np.float16)


class AttentionGraph:
    """Collects independent attentions, each with inputs of its own."""

    def __init__(self, dtype):
        self.builder, self.dtype = Builder(), dtype
        self.outputs, self.makers = {}, {}

    def input(self, shape, dtype=None, make=_normal):
        name = f"input{len(self.makers)}"
        self.makers[name] = make
        return self.builder.input(name, dtype or self.dtype, shape)

    def add(self, name, kind, *, queries=70, keys=150, head=64, value_head=None, heads=1, key_heads=None):
        """Two sequences, laid out [sequence, token, head, column] as a projection leaves them."""
        builder, key_heads = self.builder, key_heads or heads

        def split(tokens, stored_heads, columns):
            stored = self.input((2, tokens, stored_heads, columns))
            group = heads // stored_heads
            return builder.view(stored, (2, heads, tokens, columns), lambda b, h, t, c: (b, t, h // group, c))

        matrices = split(queries, heads, head), split(keys, key_heads, head), split(keys, key_heads, value_head or head)
        formula, extras, zero_nan_weights = KINDS[kind](Masks(self, heads, queries, keys))
        arguments = [sc.argument(1 + position, extra.dtype) for position, extra in enumerate(extras)]
        score = formula(sc.argument(0, DType.FLOAT32) * head**-0.5, *arguments)
        result = builder.add(ops.Attention(score, zero_nan_weights), *matrices, *extras)
        self.outputs[name] = builder.transpose(result, (0, 2, 1, 3))

    def finish(self):
        return self.builder.finish(self.outputs)

    def feeds(self, sizes=None):
        random, feeds = np.random.default_rng(0), {}
        for name, node in self.builder.inputs.items():
            shape = tuple(ix.concrete(extent, sizes) for extent in node.shape)
            feeds[name] = np.asarray(self.makers[name](random, shape)).astype(node.dtype.numpy)
        return feeds


class Masks:
    """The extras of one attention."""

    def __init__(self, graph, heads, queries, keys):
        self.graph, self.heads, self.queries, self.keys = graph, heads, queries, keys

    def formula(self, function):
        return self.graph.builder.generate((1, 1, self.queries, self.keys), lambda b, h, q, k: function(q, k))

    def band(self, lowest, highest):
        def inside(query, key):
            above = [] if lowest is None else [key - query - lowest]
            return sc.holds([*above, query + highest - key])

        return self.formula(inside)

    def causal(self):
        """The last query sees the last key."""
        return self.band(None, self.keys - self.queries)

    def padding(self, first, second):
        """The fraction of each sequence's keys that is padding on the left."""

        def make(random, shape):
            return np.arange(shape[-1]) >= np.reshape([first, second], (2, 1, 1, 1)) * shape[-1]

        return self.graph.input((2, 1, 1, self.keys), DType.INT64, make)

    def bias(self, dtype):
        return self.graph.input((1, self.heads, self.queries, self.keys), dtype)

    def scattered(self):
        """Any mask, in which every fifth query has no key."""

        def make(random, shape):
            return (random.random(shape) < 0.7) & (np.arange(shape[2]) % 5 != 0)[:, None]

        return self.graph.input((2, 1, self.queries, self.keys), DType.BOOL, make)

    def per_query(self):
        return self.graph.input((2, 1, self.queries, 1), DType.FLOAT32)


def penalty(allowed, value):
    return sc.where(sc.cast(allowed, DType.BOOL), sc.literal(0, DType.FLOAT32), value)


def _masked(value):
    return lambda x, allowed: x + penalty(allowed, value)


def _both_masked(value):
    return lambda x, inside, present: x + penalty(inside & sc.cast(present, DType.BOOL), value)


def _slopes(x, distance, slope):
    return x - sc.cast(distance, DType.FLOAT32) * sc.call("abs", slope) * 0.05


# Each gives the score's formula, its extras, and whether NaN weights become 0.
KINDS = {
    "plain": lambda m: (lambda x: x, [], False),
    "sharp": lambda m: (lambda x: x * 600.0 - 9000.0, [], False),
    "capped": lambda m: (lambda x: sc.call("tanh", x * -0.5) * 3.0, [], False),
    "padding": lambda m: (_masked(LOWEST), [m.padding(0.6, 1)], False),
    "padding_nan": lambda m: (_masked(-math.inf), [m.padding(0.9, 1)], False),
    "padding_zeros": lambda m: (_masked(-math.inf), [m.padding(0.9, 1)], True),
    "scattered": lambda m: (_masked(LOWEST), [m.scattered()], False),
    "scattered_zeros": lambda m: (lambda x, allowed: sc.where(allowed, x, -math.inf), [m.scattered()], True),
    "causal": lambda m: (_masked(LOWEST), [m.causal()], False),
    "causal_soft": lambda m: (_masked(-1e4), [m.causal()], False),
    "causal_unpadded": lambda m: (_both_masked(LOWEST), [m.causal(), m.padding(0, 0)], False),
    "causal_padded": lambda m: (_both_masked(LOWEST), [m.causal(), m.padding(0, 0.7)], False),
    "causal_padded_zeros": lambda m: (_both_masked(-math.inf), [m.causal(), m.padding(0, 0.7)], True),
    "causal_masked_twice": lambda m: (
        lambda x, inside, present: sc.where(inside, x, LOWEST) + (1.0 - sc.cast(present, DType.FLOAT32)) * LOWEST,
        [m.causal(), m.padding(0, 0.7)],
        False,
    ),
    "strictly_past": lambda m: (_masked(LOWEST), [m.band(None, -70)], False),
    "window": lambda m: (_masked(LOWEST), [m.band(-20, 5)], False),
    "window_padded": lambda m: (_both_masked(LOWEST), [m.band(-20, 5), m.padding(0, 0.7)], False),
    "bias": lambda m: (lambda x, bias: x + bias, [m.bias(DType.FLOAT16)], False),
    "causal_bias": lambda m: (
        lambda x, inside, bias: x + sc.where(inside, bias, LOWEST),
        [m.causal(), m.bias(DType.FLOAT32)],
        False,
    ),
    "slopes": lambda m: (_slopes, [m.formula(lambda q, k: sc.index_value(q - k)), m.per_query()], False),
}
