"""Seeded random graphs over every operator, for property tests.

They are small and numerically tame: values stay near 1, nothing divides by a small number, and no step function
reads a computed float. So any two right ways of running one agree to a few roundings.
"""

import math
import random

import numpy as np

from mlcc.ir import Builder, DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.base import replaced
from mlcc.ir.ops.recurrence import Cell, Stage

F32 = DType.FLOAT32
EXTENTS = (1, 2, 3, 4, 5, 6, 8, 9, 16)
MOST_ELEMENTS = 6000

UNARY = (
    lambda x: x,
    lambda x: -x,
    lambda x: x * 1 + 0,
    lambda x: x / 3,
    lambda x: x * 0.5 * 1.5,
    lambda x: 1 - x,
    lambda x: sc.call("maximum", x, 0),
    lambda x: sc.call("tanh", x),
    lambda x: x * sc.call("sigmoid", x),
    lambda x: x * 0.5 * (sc.call("erf", x / math.sqrt(2)) + 1),
    lambda x: sc.where(x > 0, x, x * 0.1),
    lambda x: sc.call("power", sc.call("sin", x), 3),
    lambda x: x / sc.call("sqrt", sc.call("power", x, 2) + 1),
)
BINARY = (
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * sc.call("tanh", y),
    lambda x, y: x / (sc.call("abs", y) + 1),
    lambda x, y: sc.call("minimum", x, y),
    lambda x, y: sc.where(x < y, y, x),
)


def random_graph(seed, steps=None, variable=None):
    """A graph and its feeds. `steps` is how many layers to try; `variable` whether it has a run-time size."""
    return _Generator(seed, variable).build(steps)


def varying_graph(seed):
    """A graph that also slices, gathers, scatters and sorts along its variable axes, and feeds at three sizes."""
    generator = _VaryingGenerator(seed)
    graph, _ = generator.build(None)
    size = ix.as_atom(generator.size)
    lengths = size.high, generator.random.randint(size.low, size.high), size.low
    return graph, [generator.feeds_at({"n": length}) for length in lengths]


def sprinkled(feeds, values, seed):
    """The feeds with one of the values in place of a random element of each float input, or of two if it is large."""
    rng, result = np.random.default_rng(seed), {name: array.copy() for name, array in feeds.items()}
    for array in result.values():
        if array.dtype.kind == "f" and array.size:
            places = rng.integers(array.size, size=1 + (array.size > 64))
            array.flat[places] = rng.choice(values, len(places))
    return result


class _Generator:
    """Each `step_` method builds on `x` and returns a float node, or None if it does not suit `x`."""

    def __init__(self, seed, variable):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.b, self.feeds, self.values = Builder(), {}, []
        self.inputs = {}  # The shape of each, and the range of its integers if it has them.
        variable = self.random.random() < 0.25 if variable is None else variable
        self.size = ix.size("n", 1, 4, 9) if variable else None
        self.sizes = {"n": self.random.randint(1, 9)}

    def build(self, steps):
        shape = [self.random.choice(EXTENTS[:7]) for _ in range(self.random.randint(2, 4))]
        if self.size is not None:
            shape[self.random.randrange(len(shape))] = self.size
        self.values.append(self.fed(shape))
        kinds = [name for name in dir(self) if name.startswith("step_")]
        kinds += [
            f"step_{name}" for name in ("unary", "binary", "transpose", "reshape", "conv", "linear", "attention")
        ] * 2
        for number in range(steps or self.random.randint(3, 12)):
            kind = self.random.choice(kinds)
            self.b.origins = (f"{kind[5:]}_{number}",)
            x = self.values[-1] if self.chance(0.8) else self.random.choice(self.values)
            result = getattr(self, kind)(x)
            if result is not None and result.rank <= 5 and ix.upper(result.type.elements) <= MOST_ELEMENTS:
                self.values.append(result)
        outputs = [self.values[-1], *self.random.choices(self.values, k=self.random.choice((0, 0, 1, 2)))]
        return self.b.finish({f"y{number}": node for number, node in enumerate(outputs)}), self.feeds

    # ---- Operands ----

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def axis(self, x, static=False):
        axes = [axis for axis, extent in enumerate(x.shape) if not static or isinstance(extent, int)]
        return self.random.choice(axes) if axes else None

    def fed(self, shape, integers=None):
        """An input of normal floats, or of integers in a range."""
        name = f"x{len(self.feeds)}"
        self.inputs[name] = shape, integers
        self.feeds[name] = self.drawn(name, self.sizes)
        return self.b.input(name, F32 if integers is None else DType.INT64, shape)

    def drawn(self, name, sizes):
        shape, integers = self.inputs[name]
        concrete = [ix.concrete(extent, sizes) for extent in shape]
        return self.normal(concrete) if integers is None else np.asarray(self.rng.integers(*integers, concrete))

    def feeds_at(self, sizes):
        return {name: self.drawn(name, sizes) for name in self.inputs}

    def normal(self, shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def weight(self, shape, fan_in=1):
        return self.b.constant(self.normal(shape, fan_in**-0.5))

    def partner(self, x):
        """Something that broadcasts to `x`: an earlier value, an input, a constant or a formula."""
        earlier = [value for value in self.values if value.shape == x.shape and value is not x]
        if earlier and self.chance(0.7):
            return self.random.choice(earlier)
        shape = [extent if self.chance(0.6) and self.can_feed(extent) else 1 for extent in x.shape]
        match self.random.randrange(4):
            case 0:
                return self.fed(shape)
            case 1:
                return self.b.generate(shape, lambda *at: sc.index_value(ix.total(at) % 3, F32) * 0.5)
            case 2:
                return self.b.broadcast(self.b.constant(self.normal(())), shape)
        return self.weight([extent if isinstance(extent, int) else 1 for extent in shape])

    def can_feed(self, extent):
        return isinstance(extent, int) or extent == self.size

    # ---- Elementwise ----

    def step_unary(self, x):
        return self.b.map(self.random.choice(UNARY), x)

    def step_binary(self, x):
        return self.b.map(self.random.choice(BINARY), *self.random.sample([x, self.partner(x)], 2))

    def step_masked(self, x):
        flags = self.fed([extent if self.can_feed(extent) and self.chance() else 1 for extent in x.shape], (0, 2))
        return self.b.call("where", self.b.cast(flags, DType.BOOL), x, self.partner(x))

    # ---- Views and other movement ----

    def step_transpose(self, x):
        return self.b.transpose(x, self.random.sample(range(x.rank), x.rank))

    def step_reshape(self, x):
        if (axis := self.axis(x)) is None or self.chance(0.2):
            return self.b.unsqueeze(x, [self.random.randint(0, x.rank)])
        extent = x.shape[axis]
        factors = [factor for factor in (2, 3, 4) if extent != factor and ix.divides(factor, extent)]
        if factors and self.chance():
            factor = self.random.choice(factors)
            return self.b.reshape(x, (*x.shape[:axis], factor, extent // factor, *x.shape[axis + 1 :]))
        return self.b.reshape(x, (*x.shape[:axis], ix.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))

    def step_slice(self, x):
        if (axis := self.axis(x, static=True)) is None:
            return None
        start, step = self.random.randrange(x.shape[axis]), self.random.choice((1, 1, 2, -1))
        most = len(range(start, x.shape[axis] if step > 0 else -1, step))
        return self.b.slice(x, axis, start, self.random.randint(1, most), step)

    def step_pad(self, x):
        pads = [(self.random.randrange(3), self.random.randrange(2)) if self.chance() else (0, 0) for _ in x.shape]
        return self.b.pad(x, pads, self.random.choice((0, 0, 0.5)))

    def step_repeat(self, x):
        if (axis := self.axis(x)) is None:
            return None
        shape = replaced(x.shape, axis, x.shape[axis] * 2)
        return self.b.view(x, shape, lambda *at: replaced(at, axis, at[axis] // 2))

    def step_concat(self, x):
        if (axis := self.axis(x)) is None:
            return None
        parts = [x, self.b.broadcast(self.partner(x), x.shape), self.step_unary(x)]
        return self.b.concat(self.random.sample(parts, self.random.randint(2, 3)), axis)

    def step_gather(self, x):
        if (axis := self.axis(x, static=True)) is None:
            return None
        extent, count = x.shape[axis], self.random.randint(1, 5)
        match self.random.randrange(3):
            case 0:
                indices = self.fed([count], (-extent, extent))
            case 1:
                indices = self.b.constant(self.rng.integers(-extent, extent, count))
            case _:
                indices = self.b.generate([count], lambda at: sc.index_value(at % extent))
        return self.b.take(x, indices, axis)

    def step_scatter(self, x):
        if (axis := self.axis(x, static=True)) is None:
            return None
        count = self.random.randint(1, x.shape[axis])
        indices = self.rng.permutation(x.shape[axis])[:count].reshape(replaced([1] * x.rank, axis, count))
        axes = tuple(None if other == axis else other for other in range(x.rank))
        updates = self.step_unary(self.b.slice(x, axis, 0, count))
        return self.b.add(ops.Scatter(axes, self.random.choice((None, "add"))), x, updates, self.b.constant(indices))

    # ---- Reductions ----

    def axes(self, x):
        return [x.rank - 1] if self.chance() else self.random.sample(range(x.rank), self.random.randint(1, x.rank))

    def mean(self, x, axes):
        count = sc.index_value(ix.product(x.shape[axis] for axis in axes), F32)
        return self.b.map(lambda total: total / count, self.b.reduce("add", x, axes))

    def step_reduce(self, x):
        x = self.b.map(lambda value: value + 0.5, x)  # The mean of a norm would be nothing but rounding.
        if x.rank == 0:
            return None
        axes = self.axes(x)[:2]
        result = (
            self.mean(x, axes) if self.chance() else self.b.reduce(self.random.choice(("maximum", "minimum")), x, axes)
        )
        return self.b.squeeze(result, axes) if self.chance(0.3) else result

    def step_softmax(self, x):
        return self.b.softmax(x, self.axes(x)) if x.rank else None

    def step_norm(self, x):
        if x.rank == 0:
            return None
        axes = self.axes(x)
        centred = self.b.call("subtract", x, self.mean(x, axes)) if self.chance() else x
        variance = self.mean(self.b.map(lambda value: sc.call("power", value, 2), centred), axes)
        return self.b.call("divide", centred, self.b.map(lambda value: sc.call("sqrt", value + 0.1), variance))

    def step_scan(self, x):
        if (axis := self.axis(x)) is None:
            return None
        return self.b.call("tanh", self.b.add(ops.Scan(self.random.choice(("add", "maximum")), axis), x))

    def step_top(self, x):
        """Returns the values: unlike the positions, they do not jump when two are nearly equal."""
        if (axis := self.axis(x, static=True)) is None or x.shape[axis] > 16:
            return None
        order = self.b.add(ops.Sort(axis, self.random.randint(1, x.shape[axis]), self.chance()), x)
        return self.b.take_along(x, order, axis)

    def step_search(self, x):
        """Among whole numbers, so that no rounding can move a count."""
        if not x.rank or not all(map(self.can_feed, x.shape)):
            return None
        rows = self.b.generate((*x.shape[:-1], self.random.choice((3, 40))), lambda *index: sc.index_value(index[-1]))
        counts = self.b.add(ops.Search(), rows, self.fed(x.shape, (-2, 45)))
        return self.b.map(lambda value, count: value + sc.cast(count, F32) / 40, x, counts)

    def step_suppress(self, x):
        """Picks rows by constant boxes and whole scores."""
        if not x.rank or not isinstance(count := x.shape[0], int):
            return None
        corners = np.round(self.normal((1, count, 2), 2))
        boxes = self.b.constant(np.concatenate([corners, corners + 3], -1))
        scores = self.b.cast(self.fed((1, 1, count), (0, 9)), F32)
        limits = self.b.constant(np.float32(0.3)), self.b.constant(np.int64(count))
        return self.b.take(x, self.b.reshape(self.b.add(ops.Suppress(count), boxes, scores, *limits), (count,)), 0)

    def step_recurrence(self, x):
        """A plain RNN along the first axis."""
        if x.rank != 3 or not self.has_channels(x):
            return None
        steps, rows, units = x.shape
        total, state, term = (sc.argument(position, F32) for position in range(3))
        op = ops.Recurrence(Cell((Stage(state, 0, 1),), (sc.call("tanh", total + term),)), (self.chance(),))
        lengths = self.b.generate((rows,), lambda _: sc.index_value(steps))
        operands = self.weight((1, 1, units, units), 4 * units), lengths, self.b.full((rows, 1, units), 0, F32)
        states = self.b.add(op, *operands, self.b.unsqueeze(x, [2]))
        return self.b.squeeze(self.b.slice(states, 0, 0, steps), [2])

    # ---- Products and windows ----

    def linear(self, x, width):
        result = self.b.matmul(x, self.weight([x.shape[-1], width], x.shape[-1]))
        return self.b.call("add", result, self.weight([width])) if self.chance(0.7) else result

    def batch_norm(self, x):
        gain, shift, mean = (self.weight([x.shape[-1]], 2) for _ in range(3))
        variance = self.b.constant(self.rng.uniform(0.5, 2, x.shape[-1]), F32)
        return self.b.add(ops.BatchNorm(1e-3), x, gain, shift, mean, variance)

    def has_channels(self, x, least_rank=1):
        return x.rank >= least_rank and isinstance(x.shape[-1], int) and x.shape[-1] <= 64

    def packed_linear(self, x, columns):
        depth = x.shape[-1]
        codes = self.b.constant(self.rng.integers(256, size=(columns, -(-depth // 2))), DType.UINT8)
        scales = self.weight((columns, -(-depth // 8), 1), 20 * depth)
        return self.b.matmul(x, self.b.move_axis(self.b.add(ops.Unpack(depth, 4, 8), codes, scales), 0, 1))

    def step_linear(self, x):
        if not self.has_channels(x):
            return None
        columns = self.random.choice(EXTENTS)
        result = self.packed_linear(x, columns) if columns % 3 == 0 else self.linear(x, columns)
        return self.batch_norm(result) if self.chance(0.2) else result

    def step_matmul(self, x):
        if x.rank < 2 or ix.upper(x.shape[-1]) > 64:
            return None
        product = self.b.matmul(self.b.call("tanh", x), self.b.move_axis(self.step_unary(x), -1, -2))
        return self.b.map(lambda value: value * ix.upper(x.shape[-1]) ** -0.75, product)

    def window(self, extent):
        taps, dilation = self.random.choice((1, 2, 3)), self.random.choice((1, 1, 2))
        before, after = (self.random.randrange(taps), self.random.randrange(taps)) if dilation == 1 else (0, 0)
        window = ops.Window(taps, self.random.choice((1, 1, 2)), dilation, before, after)
        return window if ix.never_negative(extent + before + after - window.reach - 1) else ops.Window(1)

    def step_conv(self, x):
        """Takes channels first, as the importer's do."""
        if not 3 <= x.rank <= 4 or not self.has_channels(image := self.b.move_axis(x, 1, -1)):
            return None
        channels, windows = image.shape[-1], tuple(map(self.window, image.shape[1:-1]))
        groups = self.random.choice([count for count in (1, 1, 1, 2, channels) if channels % count == 0])
        shape = [groups * self.random.choice((1, 3, 8)), *(window.taps for window in windows), channels // groups]
        bias = [self.weight(shape[:1])] if self.chance() else []
        result = self.b.add(ops.Conv(windows, groups), image, self.weight(shape, math.prod(shape[1:])), *bias)
        return self.b.move_axis(self.batch_norm(result) if self.chance(0.4) else result, -1, 1)

    def step_pool(self, x):
        if not 3 <= x.rank <= 4:
            return None
        op = ops.Pool(self.random.choice(("add", "maximum")), tuple(map(self.window, x.shape[2:])))
        return self.b.map(lambda value: value / 2, self.b.move_axis(self.b.add(op, self.b.move_axis(x, 1, -1)), -1, 1))

    def step_attention(self, x):
        """Spelled out, as a file has it, or as the operator."""
        if not self.has_channels(x, 2) or x.rank > 3 or ix.upper(x.shape[-2]) > 40:
            return None
        heads, head, length = self.random.choice((1, 2, 3)), self.random.choice((3, 8, 32)), x.shape[-2]
        split = (self.b.reshape(self.linear(x, heads * head), (*x.shape[:-1], heads, head)) for _ in range(3))
        q, k, v = (self.b.move_axis(heads, -2, -3) for heads in split)
        causal = self.b.generate([length, length], lambda row, column: sc.holds([row - column]))
        lowest = self.random.choice((-math.inf, -1e9))
        mask, score = self.random.choice(
            (
                ([], lambda dot: dot / head),
                ([causal], lambda dot, seen: sc.where(seen, dot / head, lowest)),
                ([causal], lambda dot, seen: dot / head + sc.where(seen, sc.literal(0, F32), lowest)),
            )
        )
        mask = [self.b.with_rank(tensor, q.rank) for tensor in mask]
        if self.chance(0.4):
            op = ops.Attention(score(sc.argument(0, F32), *(sc.argument(1, tensor.dtype) for tensor in mask)))
            mixed = self.b.add(op, q, k, v, *mask)
        else:
            scores = self.b.map(score, self.b.matmul(q, self.b.move_axis(k, -1, -2)), *mask)
            mixed = self.b.matmul(self.b.softmax(scores), v)
        return self.b.reshape(self.b.move_axis(mixed, -3, -2), (*x.shape[:-1], heads * head))


class _VaryingGenerator(_Generator):
    """Its size may be short enough for an operator's own formula, or long enough for a template, or both in turn."""

    def __init__(self, seed):
        super().__init__(seed, variable=True)
        self.size = ix.size("n", *self.random.choice(((1, 2, 4), (1, 4, 9), (2, 3, 16), (1, 20, 37))))
        self.sizes = {}

    def axis(self, x, static=False):
        varying = [axis for axis, extent in enumerate(x.shape) if not isinstance(extent, int)]
        return self.random.choice(varying) if varying and not static and self.chance(0.7) else super().axis(x, static)

    def positions(self, extent):
        """Indices along an axis, from data, with repeats and with some that count from the end or are out of range."""
        return self.fed([self.size if self.chance() else self.random.randint(1, 5)], (-3, ix.upper(extent)))

    def step_varying_slice(self, x):
        if (axis := self.axis(x)) is None:
            return None
        extent = x.shape[axis]
        half, few = ix.ceil_divide(extent, 2), ix.minimum(extent, 3)
        start, length, step = self.random.choice(
            ((0, half, 2), (extent - 1, extent, -1), (extent // 2, half, 1), (0, few, 1), (extent - few, few, 1))
        )
        return self.b.slice(x, axis, start, length, step)

    def step_varying_gather(self, x):
        return None if (axis := self.axis(x)) is None else self.b.take(x, self.positions(x.shape[axis]), axis)

    def step_varying_scatter(self, x):
        if (axis := self.axis(x)) is None:
            return None
        indices = self.positions(x.shape[axis])
        updates = self.step_unary(self.b.take(x, self.fed(indices.shape, (0, 9)), axis))
        most = ix.upper(indices.shape[0])  # All may land in one place, whose sum must stay near 1.
        updates = self.b.map(lambda update: update / most, updates)
        indices = self.b.reshape(indices, replaced([1] * x.rank, axis, indices.shape[0]))
        axes = tuple(None if other == axis else other for other in range(x.rank))
        return self.b.add(ops.Scatter(axes, self.random.choice((None, None, "add", "maximum"))), x, updates, indices)

    def step_varying_top(self, x):
        if (axis := self.axis(x)) is None:
            return None
        count = self.random.choice((x.shape[axis], ix.minimum(x.shape[axis], 2)))
        return self.b.take_along(x, self.b.add(ops.Sort(axis, count, self.chance()), x), axis)

    def step_same_pool(self, x):
        """The padding depends on the size."""
        if not 3 <= x.rank <= 4:
            return None

        def window(extent):
            total = 2 - (extent - 1) % 2
            return ops.Window(3, 2, 1, total // 2, total - total // 2)

        op = ops.Pool(self.random.choice(("add", "maximum")), tuple(map(window, x.shape[2:])))
        return self.b.map(lambda x: x / 2, self.b.move_axis(self.b.add(op, self.b.move_axis(x, 1, -1)), -1, 1))
