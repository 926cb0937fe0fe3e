"""Operators whose results have lengths that depend on data, against onnxruntime."""

import numpy as np
import pytest

from mlcc.errors import InputError, ModelError
from mlcc.ir import interpret
from mlcc.ir.control import Read
from mlcc.options import Options
from tests.importer.models import agrees, imported, ints, node_agrees, normal, one_node, parse, ranges

RANDOM = np.random.default_rng(0)


def reads_in(graph):
    return sum(isinstance(step, Read) for step in getattr(graph, "steps", ()))


def floats(*values):
    return np.array(values, np.float32)


# ---- NonZero and Compress ----


def test_non_zero_and_compress_at_variable_sizes():
    model = parse("""g (float[n, 5] x, bool[m] keep) => (int64[] places, float[] rows, float[] elements) {
        places = NonZero(x)
        rows = Compress<axis = -2>(x, keep)
        elements = Compress(x, keep)
    }""")
    all_feeds = [
        {"x": RANDOM.choice(floats(0, -0.0, *others), (n, 5)), "keep": RANDOM.random(m) < share}
        for n, m, share, others in ((0, 0, 1, ()), (9, 9, 0, ()), (1, 1, 1, (1,)), (7, 4, 0.5, (np.nan, 2, -1e-30)))
    ]
    agrees(model, *all_feeds, options=ranges(n=(0, 9), m=(0, 9)))


def test_constant_operands_need_no_read():
    graphs = [
        node_agrees("NonZero", ints(0, 3, 0, 1), fed=0),
        node_agrees("Compress", normal(3, 2), ints(0, 1, 1, dtype=bool), axis=0),
        node_agrees("Unique", ints(2, 1, 2), fed=0, outputs=4),
        node_agrees("NonMaxSuppression", normal(1, 9, 4), normal(1, 2, 9), ints(3), fed=0),
    ]
    assert not any(map(reads_in, graphs))


def test_a_bound_lowers_the_cap():
    model, _ = one_node("NonZero", normal(9))
    graph = agrees(model, {"in0": floats(1, 0, 1, 0, 0, 0, 1, 0, 0)}, options=Options(bounds={"out0": 3}))
    with pytest.raises(InputError, match="is 9, but must be 0 to 3"):
        interpret(graph, {"in0": normal(9)})


# ---- Assignment through a mask ----

# How each of PyTorch's exporters spells `x[mask] = values`, given `places` and a `wide` mask with the shape of x.
SPELLINGS = {
    "traced": """
        found = NonZero(wide)  targets = Transpose(found)  shape = Shape(targets)  count = Gather(shape, zero)
        flat = Reshape(values, last)  updates = Slice(flat, zero, count)""",
    "dynamo": """
        found = NonZero(wide)  targets = Transpose(found)  line = Reshape(mask, last)  ones = Cast<to = 7>(line)
        count = ReduceSum(ones)  width = Shape<start = 2>(x)  shape = Concat<axis = 0>(count, width)
        spread = Expand(values, shape)  updates = Reshape(spread, last)""",
}
ROW_BY_ROW = {
    "function": "values = Exp(own)",
    "sum": "again = Greater(key, half)  found2 = NonZero(again)  places2 = Transpose(found2)"
    "  other = GatherND(y, places2)  values = Add(own, other)",
    "softmax": "values = Softmax(own)",
    "rearranged": "a, b = Split<axis = 1>(own, parts)  values = Concat<axis = 1>(b, a)",
}
ACROSS_ROWS = {
    "running": "values = CumSum(own, zero)",
    "reversed": "values = Slice(own, last, far, zero, last)",
    "centred": "mean = ReduceMean<axes = [0]>(own)  values = Sub(own, mean)",
    "consecutive": "all = Flatten<axis = 2>(y)  rows = Shape<end = 1>(own)  values = Slice(all, zero, rows)",
}


def assignment(spelling, values, reduction="none"):
    text = f"""g (float[n, 4, 5] x, float[n, 4, 5] y, float[n, 4] key) => (float[] z) <float half = {{0.5}}> {{
        mask = Greater(key, half)  selected = NonZero(mask)  places = Transpose(selected)  own = GatherND(x, places)
        {values}
        column = Unsqueeze(mask, last)  whole = Shape(x)  wide = Expand(column, whole)
        {SPELLINGS[spelling]}
        z = ScatterND<reduction = "{reduction}">(x, targets, updates)
    }}"""
    model = parse(text, zero=ints(0), last=ints(-1), far=ints(-99), parts=ints(2, 3))
    all_feeds = [
        {"x": normal(n, 4, 5), "y": -normal(n, 4, 5) / 3, "key": normal(n, 4) + shift}
        for n, shift in ((3, 0), (1, -9), (2, 9))
    ]
    return agrees(model, *all_feeds, options=ranges(n=(0, 3)))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("values", ROW_BY_ROW)
def test_assignment_through_a_mask_needs_no_read(spelling, values):
    assert reads_in(assignment(spelling, ROW_BY_ROW[values])) == 0


def test_a_constant_is_accumulated_through_a_mask_with_no_read():
    assert reads_in(assignment("dynamo", "values = Identity(half)", "add")) == 0


@pytest.mark.parametrize("values", ACROSS_ROWS)
def test_updates_that_depend_on_other_rows_take_one_read(values):
    assert reads_in(assignment("traced", ACROSS_ROWS[values])) == 1


@pytest.mark.parametrize(("targets", "reads"), [
    ("targets = Slice(places, last, far, last, last)", 0),
    ("shifted = Add(places, last)  targets = Mod(shifted, four)", 1),
])  # fmt: skip
def test_updates_that_land_elsewhere(targets, reads):
    text = f"""g (float[4, 4] x) => (float[] y) <int64 four = {{4}}> {{
        found = NonZero(x)  places = Transpose(found)  own = GatherND(x, places)  {targets}
        y = ScatterND(x, targets, own)
    }}"""
    graph = agrees(parse(text, last=ints(-1), far=ints(-99)), {"x": np.maximum(normal(4, 4), 0)})
    assert reads_in(graph) == reads


# ---- Unique ----


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", ["", ", axis = 0", ", axis = -1"])
def test_unique(is_sorted, axis):
    text = f"""g (int64[n, m] x) => (int64[] y, int64[] first, int64[] inverse, int64[] counts) {{
        y, first, inverse, counts = Unique<sorted = {is_sorted}{axis}>(x)
    }}"""
    values = ints(-(2**63), 2**63 - 1)
    all_feeds = [{"x": RANDOM.choice(values, shape)} for shape in ((1, 1), (21, 3), (2, 11), (16, 5))]
    all_feeds.append({"x": RANDOM.integers(0, 50, (21, 11))})
    agrees(parse(text), *all_feeds, options=ranges(n=(0, 21), m=(0, 11)))


@pytest.mark.parametrize("length", [0, 37])
def test_unique_takes_all_zeros_and_all_nans_as_equal(length):
    x = RANDOM.choice(floats(np.nan, 0, -0.0, np.inf, -np.inf, 1), length)
    results = interpret(imported(one_node("Unique", x, outputs=4)[0]), {"in0": x})
    for actual, expected in zip(results.values(), np.unique(x, True, True, True), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


# ---- NonMaxSuppression ----


def detections(batches, classes, count):
    """Flipped corners, empty boxes, negative sizes, tied scores, and overlaps at the very threshold."""
    boxes = RANDOM.integers(-2, 7, (batches, count, 4)).astype(np.float32)
    return boxes, RANDOM.integers(0, 8, (batches, classes, count)).astype(np.float32) / 8


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_suppression_with_settings_given_at_run_time(center_point_box):
    model = parse(f"""g (float[b, n, 4] boxes, float[b, 3, n] scores, int64[1] limit, float[1] iou, float least)
        => (int64[] y) {{
        y = NonMaxSuppression<center_point_box = {center_point_box}>(boxes, scores, limit, iou, least)
    }}""")
    cases = (2, 60, 2**63 - 1, 0.25, 0.25), (1, 60, 4, 0, -1), (2, 0, 5, 0.5, 0), (2, 9, -1, 0.5, 0), (1, 9, 9, 1, 1)
    all_feeds = []
    for batches, count, limit, iou, least in cases:
        boxes, scores = detections(batches, 3, count)
        settings = {"limit": ints(limit), "iou": floats(iou), "least": np.array(least, np.float32)}
        all_feeds.append({"boxes": boxes, "scores": scores, **settings})
    agrees(model, *all_feeds, options=ranges(b=(1, 2), n=(0, 60)))


@pytest.mark.parametrize("settings", [(), (ints(2**63 - 1),), (ints(7), None, floats(0.5)), (ints(9), floats(0.5))])
@pytest.mark.parametrize("classes", [1, 2])
def test_suppression_with_settings_left_out(settings, classes):
    node_agrees("NonMaxSuppression", *detections(1, classes, 40), *settings, fed=2)


def test_the_end_of_a_detector_reads_two_sizes():
    text = """g (float[60, 4] boxes, float[60] scores) => (float[] kept) <int64 two = {2}> {
        good = Greater(scores, least)
        found = NonZero(good)  places = Transpose(found)  good_boxes = GatherND(boxes, places)
        good_scores = Compress(scores, good)
        count = Shape(good_scores)  k = Min(count, most)  best_scores, best = TopK(good_scores, k)
        best_boxes = Gather(good_boxes, best)
        batch = Unsqueeze(best_boxes, zero)  row = Unsqueeze(best_scores, both)
        chosen = NonMaxSuppression(batch, row, most, least)
        numbers = Gather<axis = 1>(chosen, two)  kept = Gather(best_boxes, numbers)
    }"""
    model = parse(text, least=floats(0.3), most=ints(25), zero=ints(0), both=ints(0, 1))
    boxes = detections(1, 1, 60)[0][0]
    graph = agrees(model, *({"boxes": boxes, "scores": normal(60) + shift} for shift in (-9, -1, 9)))
    assert reads_in(graph) == 2


@pytest.mark.parametrize(("operands", "words"), [
    ((normal(1, 5, 3), normal(1, 1, 5)), "boxes must have the shape"),
    ((normal(1, 5, 4), normal(1, 1, 6)), "6 and 5 must be equal"),
    ((normal(1, 5, 4), normal(1, 1, 5), ints(1, 2)), "max_output_boxes_per_class must have one element"),
    ((normal(1, 5, 4), normal(1, 1, 5), ints(1), floats(1.5)), "iou_threshold must be from 0 to 1"),
])  # fmt: skip
def test_suppression_explains_bad_operands(operands, words):
    with pytest.raises(ModelError, match=words):
        imported(one_node("NonMaxSuppression", *operands, fed=2)[0])
