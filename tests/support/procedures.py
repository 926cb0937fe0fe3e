"""Models with branches, loops, sizes from data and assumptions, each with inputs that take different paths."""

from dataclasses import dataclass

import numpy as np

from mlcc.flags import parse_options
from mlcc.options import Options
from tests.importer.models import ints, normal, parse

FOREVER = 2**63 - 1
CONSTANTS = {
    "yes": np.array(True),
    "forever": np.array(FOREVER),
    "zero": np.array(0),
    "one": np.array(1),
    "first": ints(0),
    "second": ints(1),
    "half": np.float32(0.5),
    "unit": np.float32(1),
    "w": normal(4, 4) / 2,
    "v": normal(4, 6),
}


@dataclass(frozen=True)
class Case:
    model: object
    options: Options
    all_feeds: tuple
    reads: int  # How many reads the host needs in the text of the program.


def case(text, all_feeds, reads, constants=None, opset=17, **flags):
    available = CONSTANTS | (constants or {})
    words = set(text.replace(",", " ").replace("(", " ").replace(")", " ").split())
    model = parse(text, opset, **{name: np.asarray(value) for name, value in available.items() if name in words})
    return Case(model, parse_options("fp32", flags), tuple(all_feeds), reads)


def each(name, values, **others):
    return [{name: np.asarray(value), **others} for value in values]


def rows(counts, width=4, name="x", **others):
    return [{name: normal(count, width), **others} for count in counts]


BRANCHES = {
    "products_of_different_widths": case(
        """main (float[2, 4] x, bool flag) => (y, z) {
            y = If(flag) <then_branch = a () => (t) { t = MatMul(x, w) },
                          else_branch = b () => (e) { e = MatMul(x, v) }>
            z = Softmax(y)
        }""",
        each("flag", [True, False, False, True], x=normal(2, 4)),
        reads=1,
    ),
    "a_side_that_needs_a_longer_input": case(
        """main (float[1, 1, n] x) => (y) {
            length = Size(x) long = Greater(length, least)
            y = If(long) <then_branch = a () => (t) { t = Conv(x, taps) }, else_branch = b () => (e) { e = Neg(x) }>
        }""",
        [{"x": normal(1, 1, n)} for n in (1, 9, 6, 7)],
        reads=0,
        constants={"least": 6, "taps": normal(1, 1, 7)},
        dims={"n": (1, 4, 12)},
    ),
    "a_size_from_data_in_one_side": case(
        """main (float[6] x, int64[1] k, bool flag) => (y, z) {
            y = If(flag) <then_branch = a () => (t) { t, places = TopK(x, k) },
                          else_branch = b () => (e) { e = Neg(x) }>
            z = ReduceSum(y)
        }""",
        [{"x": normal(6), "k": ints(k), "flag": np.array(flag)} for k, flag in ((2, True), (99, False), (0, True))],
        reads=2,
    ),
    "a_shape_as_the_result": case(
        """main (float[n, 4] x, bool flag) => (y) {
            shape, h = If(flag) <then_branch = a () => (s, t) { s = Shape(x) t = MatMul(x, w) },
                                 else_branch = b () => (s, e) { s = Identity(square) e = Neg(x) }>
            total = ReduceSum(h)
            y = Expand(total, shape)
        }""",
        [*rows([3], flag=np.array(True)), *rows([2], flag=np.array(False))],
        reads=1,
        constants={"square": ints(5, 5)},
        dims={"n": (1, 2, 3)},
    ),
}

LOOPS = {
    "until_the_data_is_small": case(
        """main (float[4] x) => (y, steps, norms) {
            y, steps, norms = Loop(forever, yes, x, zero) <body = f (int64 i, bool go, old, n) => (on, new, m, norm) {
                new = Mul(old, half) m = Add(n, one) norm = ReduceL2<keepdims = 0>(new) on = Greater(norm, unit) }>
        }""",
        each("x", [normal(4) * scale for scale in (1000, 0.1, 30, 1000)]),
        reads=1,
        bounds=20,
    ),
    "a_count_from_data": case(
        """main (float[2, 4] x, int64 trips) => (y) {
            y = Loop(trips, "", x) <body = f (int64 i, bool go, old) => (on, new) {
                on = Identity(go) h = MatMul(old, w) new = Tanh(h) }>
        }""",
        each("trips", [3, 0, -5, 12], x=normal(2, 4)),
        reads=1,
    ),
    "states_that_swap": case(
        """main (float[3] x, float[3] s) => (a, b, c) {
            a, b, c = Loop(many, "", x, s, s) <body = f (int64 i, bool go, p, q, r) => (on, q2, sum, r2) {
                on = Identity(go) q2 = Identity(q) sum = Add(p, q) r2 = Identity(r) }>
        }""",
        [{"x": normal(3), "s": normal(3)[::-1].copy()}],
        reads=0,
        constants={"many": 11},
    ),
    "a_counter_against_a_size": case(
        """main (float[n, 4] x) => (y, all) {
            shape = Shape(x) length = Gather(shape, zero) start = Less(one, length) state = Gather(x, zero)
            last, y, all = Loop(forever, start, one, state) <body = f (int64 i, bool go, k, h) => (on, next, new, out) {
                row = Gather(x, k) fed = MatMul(h, w) new = Add(row, fed) out = Neg(new)
                next = Add(k, two) on = Less(next, length) }>
        }""",
        rows([2, 20, 7]),
        reads=0,
        constants={"two": 2},
        dims={"n": (1, 8, 20)},
    ),
    "a_scan_with_an_invariant_product": case(
        """main (float[n, 4] x, float[4] s) => (a, b) {
            a, b = Scan(s, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
                body = f (old, row) => (new, out) { fixed = MatMul(s, w) h = Mul(old, fixed) new = Sub(row, h)
                                                    out = Slice(new, first, three) }>
        }""",
        rows([1, 30, 9], s=normal(4) / 2),
        reads=0,
        constants={"three": ints(3)},
        dims={"n": (1, 8, 30)},
    ),
    "nested_with_a_branch": case(
        """main (float[2, 4] x, int64 trips) => (y, sums) {
            y, sums = Loop(trips, "", x) <body = f (int64 i, bool go, old) => (on, new, sum) {
                on = Identity(go)
                inner = Loop(i, "", old) <body = g (int64 j, bool go2, p) => (on2, q) {
                    on2 = Identity(go2) h = MatMul(p, w) q = Sin(h) }>
                sum = ReduceSum<keepdims = 0>(inner) large = Greater(sum, half)
                new = If(large) <then_branch = a () => (t) { t = MatMul(inner, w) },
                                 else_branch = b () => (e) { e = Add(inner, x) }>
            }>
        }""",
        each("trips", [5, 1, 12], x=normal(2, 4)),
        reads=2,
        bounds=12,
    ),
    "greedy_decoding_with_a_growing_cache": case(
        """main (int64[1, n] prompt) => (tokens, keys) {
            cache = Gather(table, prompt)
            tokens, keys = Loop(many, yes, prompt, cache) <body = f (int64 i, bool go, ids, past) => (on, more, all) {
                mean = ReduceMean<axes = [1], keepdims = 0>(past) logits = MatMul(mean, v)
                token = ArgMax<axis = 1>(logits) more = Concat<axis = 1>(ids, token)
                new = Gather(table, token) all = Concat<axis = 1>(past, new)
                scalar = Squeeze(token) is_end = Equal(scalar, zero) on = Not(is_end) }>
        }""",
        each("prompt", [[[1, 2, 3]], [[5]], [[4, 4]], [[0, 3]]]),
        reads=1,
        constants={"many": 12, "table": normal(6, 4)},
        dims={"n": (1, 2, 3)},
    ),
    "a_tensor_that_shrinks_by_data": case(
        """main (float[12] x) => (y) {
            y = Loop(forever, yes, x) <body = f (int64 i, bool go, old) => (on, new) {
                top = ArgMax(old) new = Slice(old, first, top) left = Size(new) on = Greater(left, one) }>
        }""",
        each("x", [normal(12), np.arange(12, dtype=np.float32)]),
        reads=1,
    ),
    "a_tensor_that_doubles": case(
        """main (float[1] x, int64 trips) => (y) {
            y = Loop(trips, "", x) <body = f (int64 i, bool go, old) => (on, new) {
                on = Identity(go) other = Add(old, unit) new = Concat<axis = 0>(other, old) }>
        }""",
        each("trips", [0, 5], x=normal(1)),
        reads=1,
        bounds=32,
    ),
    "a_sequence_that_is_stacked_and_indexed": case(
        """main (float[n, 4] x, int64 at) => (y, item, count) {
            shape = Shape(x) length = Gather(shape, zero) none = SequenceEmpty()
            list = Loop(length, "", none) <body = f (int64 i, bool go, old) => (on, new) {
                on = Identity(go) row = Gather(x, i) h = MatMul(row, w) new = SequenceInsert(old, h) }>
            y = ConcatFromSequence<axis = 1, new_axis = 1>(list)
            item = SequenceAt(list, at) count = SequenceLength(list)
        }""",
        [*rows([10], at=np.array(-2)), *rows([1], at=np.array(0))],
        reads=0,
        dims={"n": (1, 4, 10)},
    ),
    "a_ragged_sequence": case(
        """main (float[10, 2] x, int64[10] repeats) => (y, prefixes) {
            none = SequenceEmpty()
            list, heads = Loop(many, "", none, none) <body = f (int64 i, bool go, old, seen) => (on, new, more) {
                on = Identity(go) at = Unsqueeze(i, first) row = Gather(x, at) times = Gather(repeats, at)
                shape = Concat<axis = 0>(times, second) part = Expand(row, shape) new = SequenceInsert(old, part)
                head = Slice(x, first, at) more = SequenceInsert(seen, head) }>
            y = ConcatFromSequence<axis = 0>(list) prefixes = ConcatFromSequence<axis = 0>(heads)
        }""",
        each("repeats", [np.arange(10) % 4, np.full(10, 3)], x=normal(10, 2)),
        reads=1,
        constants={"many": 10},
        bounds=3,
    ),
    "a_sequence_that_grows_on_some_trips": case(
        """main (float[10] x) => (y) {
            none = SequenceEmpty()
            list = Loop(many, "", none) <body = f (int64 i, bool go, old) => (on, new) {
                on = Identity(go) item = Gather(x, i) large = Greater(item, half)
                new = If(large) <then_branch = a () => (t) { t = SequenceInsert(old, item) },
                                 else_branch = b () => (e) { e = Identity(old) }> }>
            y = ConcatFromSequence<axis = 0, new_axis = 1>(list)
        }""",
        each("x", [normal(10) + 0.5, np.ones(10, np.float32)]),
        reads=1,
        constants={"many": 10},
    ),
}

SIZES_FROM_DATA = {
    "frames_from_durations": case(
        """main (float[3] durations, float[3, 4] x) => (y) {
            whole = Ceil(durations) ends = CumSum(whole, zero) total = ReduceSum<keepdims = 0>(whole)
            count = Cast<to = 7>(total) frames = Range(zero, count, one)
            column = Unsqueeze(frames, second) time = Cast<to = 1>(column) before = Less(time, ends)
            weights = Cast<to = 1>(before) mixed = MatMul(weights, x)
            length = Unsqueeze(count, first) shape = Concat<axis = 0>(length, second) zeros = ConstantOfShape(shape)
            y = Add(mixed, zeros)
        }""",
        each("durations", np.float32([[1.5, 2, 0.2], [0, 0, 0], [20, 20, 24]]), x=normal(3, 4)),
        reads=1,
        bounds=64,
    ),
    "a_range_of_floats": case(
        "main (float a, float b, float c) => (y) { y = Range(a, b, c) }",
        [
            dict(zip("abc", map(np.asarray, np.float32(row)), strict=True))
            for row in ([1, 5, 0.7], [3, -2, -2], [1, 0, 1])
        ],
        reads=1,
        bounds=8,
    ),
    "slices": case(
        "main (float[n, 4] x, int64[2] a, int64[2] b, int64[2] c) => (y) { y = Slice(x, a, b, both, c) }",
        [
            {"x": normal(n, 4), "a": ints(*a), "b": ints(*b), "c": ints(*c)}
            for n, a, b, c in (
                (5, (1, -3), (FOREVER, -1), (2, 1)),
                (3, (-1, 9), (-FOREVER, 0), (-1, -2)),
                (2, (4, 0), (1, 4), (1, FOREVER)),
            )
        ],
        reads=2,
        constants={"both": ints(0, 1)},
        dims={"n": (1, 3, 5)},
    ),
    "reshapes": case(
        """main (float[2, 3, 4] x, int64[2] shape, int64[1] height) => (y, z) {
            y = Reshape(x, shape) target = Concat<axis = 0>(height, four) z = Reshape(x, target)
        }""",
        each("shape", [[4, 6], [0, -1], [-1, 1]], x=normal(2, 3, 4), height=ints(6)),
        reads=2,
        constants={"four": ints(4)},
    ),
    "tiles_and_splits": case(
        """main (float[5] x, int64[1] times, int64[2] parts) => (y, a, b) {
            y = Tile(x, times) a, b = Split(x, parts)
        }""",
        [{"x": normal(5), "times": ints(times), "parts": ints(part, 5 - part)} for times, part in ((3, 1), (0, 5))],
        reads=3,
        bounds={"y": 4},
    ),
    "pads": case(
        """main (float[2, 5] x, int64[2] pads) => (a, b, c, d) {
            a = Pad(x, pads, half, second) b = Pad<mode = "reflect">(x, pads, "", second)
            c = Pad<mode = "edge">(x, pads, "", second) d = Pad<mode = "wrap">(x, pads, "", second)
        }""",
        each("pads", [[2, 4], [0, 0], [-1, 2]], x=normal(2, 5)),
        reads=1,
        opset=19,
        bounds=11,
    ),
    "a_length_that_caps_itself": case(
        """main (float[6] x) => (y) {
            large = Greater(x, half) flags = Cast<to = 7>(large) count = ReduceSum(flags)
            y = ConstantOfShape<value = float[1] {2}>(count)
        }""",
        each("x", [normal(6), np.ones(6, np.float32)]),
        reads=1,
    ),
}

ASSUMPTIONS = {
    "two_levels_of_skips": case(
        """main (float[1, 1, n] x) => (y) {
            half_way = MaxPool<kernel_shape = [2], strides = [2]>(x)
            coarse = MaxPool<kernel_shape = [2], strides = [2]>(half_way)
            up = Resize(coarse, "", doubling) joined = Add(up, half_way)
            top = Resize(joined, "", doubling) y = Concat<axis = 1>(top, x)
        }""",
        [{"x": normal(1, 1, n)} for n in (4, 36, 20)],
        reads=0,
        constants={"doubling": np.float32([1, 1, 2])},
        dims={"n": (4, 18, 38)},
    ),
    "patches": case(
        "main (float[n] x) => (y) { patches = Reshape(x, shape) y = MatMul(patches, w) }",
        [{"x": normal(n)} for n in (4, 28)],
        reads=0,
        constants={"shape": ints(-1, 4)},
        dims={"n": (1, 8, 30)},
    ),
    "a_mask_of_its_own_length": case(
        """main (float[a] past, float[b] new, float[c] mask) => (y) {
            all = Concat<axis = 0>(past, new) y = Mul(all, mask)
        }""",
        [{"past": normal(a), "new": normal(b), "mask": normal(a + b)} for a, b in ((0, 3), (5, 1))],
        reads=0,
        dims={"a": (0, 2, 5), "b": (1, 1, 3), "c": (1, 4, 8)},
    ),
    "sizes_in_floats": case(
        """main (float[n] x, float[m] other) => (y, z) {
            a = Size(x) b = Size(other) height = Cast<to = 1>(a) width = Cast<to = 1>(b)
            scale = Div(target, width) scaled = Mul(height, scale) count = Cast<to = 7>(scaled)
            y = Range(zero, count, one) z = Resize(x, "", factor)
        }""",
        [{"x": normal(n), "other": normal(m)} for n, m in ((90, 90), (49, 49), (10, 3), (47, 47))],
        reads=0,
        constants={"target": np.float32(7), "factor": np.float32([0.7])},
        dims={"n": (2, 8, 100), "m": (1, 8, 100)},
    ),
}

CASES = BRANCHES | LOOPS | SIZES_FROM_DATA | ASSUMPTIONS
