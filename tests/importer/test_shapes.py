"""Named dimensions, and the values that flow from shapes into shapes."""

import numpy as np
import pytest

from mlcc.errors import InputError, ModelError
from mlcc.importer import DataDependentError, import_model
from mlcc.ir import interpret, ops
from mlcc.options import DimensionRange, Options
from tests.importer.models import agrees, imported, ints, normal, one_node, parse, ranges

TWO_INPUTS = parse("main (float[batch, seq] a, float[batch, seq, ?] b) => (y, z) { y = Neg(a) z = Neg(b) }")
SCALARS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "last": np.int64(-1), "half": np.float32(0.5)}
VECTORS = {"at0": ints(0), "at1": ints(1), "rest": ints(-1), "end": ints(2**63 - 1), "start": ints(-(2**63))}


def fixed(size):
    return DimensionRange(size, size, size)


def shapes(graph):
    return [str(list(node.shape)) for node in graph.outputs.values()]


def test_a_shape_gives_its_sizes_to_the_names_that_it_covers():
    assert shapes(imported(TWO_INPUTS, Options(shapes={"b": (2, 5, 3)}))) == ["[2, 5]", "[2, 5, 3]"]


def test_an_unbound_batch_is_one_with_a_notice():
    model = parse("main (float[n, 3] a, float[?, 4] b) => (y, z) { y = Neg(a) z = Neg(b) }")
    result = import_model(model, Options())
    assert shapes(result.graph) == ["[1, 3]", "[1, 4]"]
    assert ["'n'" in notice for notice in result.notices] == [True, False]


@pytest.mark.parametrize(("options", "message"), [
    (Options(), "add --shape b=NxNxN --dim seq=N"),
    (Options(dims={"sequence": fixed(4)}), r"one of \['batch', 'seq'\]"),
    (Options(shapes={"c": (1,)}), r"one of \['a', 'b'\]"),
    (Options(shapes={"b": (2, 5)}), "does not fit input 'b'"),
    (Options(shapes={"b": (2, 5, 3)}, dims={"seq": fixed(4)}), "--dim says otherwise"),
])  # fmt: skip
def test_flags_that_do_not_settle_the_shapes(options, message):
    with pytest.raises(InputError, match=message):
        imported(TWO_INPUTS, options)


@pytest.mark.parametrize("label", ["past_sequence_length + sequence_length", "total_sequence_length"])
def test_a_cache_that_grows_from_nothing(label):
    model = parse(f"""main (float[2, past_sequence_length] old, float[2, sequence_length] new, float[2, "{label}"] mask)
        => (y) {{ all = Concat<axis = 1>(old, new) y = Mul(all, mask) }}""")
    feeds = (
        {"old": normal(2, past), "new": normal(2, new), "mask": normal(2, past + new)} for past, new in ((0, 3), (4, 1))
    )
    agrees(model, *feeds, options=ranges(past_sequence_length=(0, 8), sequence_length=(1, 4)))


def test_a_variable_size_must_be_a_whole_dimension():
    model = parse('main (float[1, "2*h"] x) => (y) { y = Neg(x) }')
    assert shapes(imported(model, Options(dims={"h": fixed(4)}))) == ["[1, 8]"]
    assert shapes(imported(model, ranges(**{"2*h": (2, 8)}))) == ["[1, 2*h]"]
    with pytest.raises(InputError, match="'h' cannot vary"):
        imported(model, ranges(h=(1, 4)))


def test_sizes_that_can_never_be_equal_do_not_broadcast():
    model = parse("main (float[n] a, float[m] b) => (y) { y = Add(a, b) }")
    with pytest.raises(ModelError, match=r"(?s)Add 'Add_0'.*\[n\] and \[m\].*widen a range"):
        imported(model, ranges(n=(2, 4), m=(5, 9)))


@pytest.mark.parametrize(("steps", "shape"), [
    ("t = Concat<axis = 0>(ns, rest) y = Reshape(x, t)", "[n, 6]"),
    ("t = ReduceProd(s) y = Reshape(x, t)", "[n * 6]"),
    ("r = Range(zero, n, one) e = Gather(r, last) m = Add(e, two) y = Range(zero, m, one)", "[n + 1]"),
    ("t = Concat<axis = 0>(ns, rest) q = Equal(t, rest) w = Where(q, one, t) y = Expand(x, w)", "[n, 6]"),
    ("f = Cast<to = 1>(ns) g = Mul(f, half) h = Ceil(g) t = Cast<to = 7>(h) y = Slice(x, at0, t)", None),
    ("t = Div(ns, two) y = Slice(x, t, end)", None),
    ("t = Mod(ns, two) u = Sub(t, one) y = Slice(x, u, end)", None),
    ("y = Slice(x, rest, start, at0, rest)", "[n, 6]"),
    ("y = Slice(x, rest, end)", "[1, 6]"),
    ("y = Gather(x, last)", "[6]"),
    ("y = Range(n, zero, last)", "[n]"),
    ("f = Cast<to = 1>(n) g = Sqrt(f) y = Div(x, g)", "[n, 6]"),
    ("t = Concat<axis = 0>(ns, ns) o = ConstantOfShape<value = float[1] {1}>(t) y = Trilu<upper = 0>(o)", "[n, n]"),
    ("o = ConstantOfShape<value = float[1] {1}>(ns) y = NonZero(o)", "[1, n]"),
    ("t = Concat<axis = 0>(ns, at1) y = Tile(x, t)", "[n * n, 6]"),
    ("t = Concat<axis = 0>(ns, at0, at1, at1) y = Pad<mode = \"edge\">(x, t)", "[n * 2 + 1, 7]"),
    ("m = Min(s, two) y = Greater(m, one)", "[2]"),
    ("y = ReduceMean<axes = [0]>(x)", "[1, 6]"),
])  # fmt: skip
def test_values_flow_through_shape_arithmetic(steps, shape):
    text = f"main (float[n, 6] x) => (y) {{ s = Shape(x) n = Gather(s, zero) ns = Unsqueeze(n, at0) {steps} }}"
    model = parse(text, **{name: np.asarray(value) for name, value in (SCALARS | VECTORS).items()})
    graph = agrees(model, *({"x": normal(n, 6)} for n in (1, 4, 7)), options=ranges(n=(1, 9)))
    assert shape is None or shapes(graph) == [shape]


def test_a_fixed_dimension_of_a_variable_shape_is_a_constant():
    model = parse("main (float[n, 6] x) => (y) { s = Shape(x) y = Gather(s, one) }", one=np.array(1))
    graph = imported(model, ranges(n=(1, 9)))
    assert [type(node.op) for node in graph.nodes] == [ops.Input, ops.Constant]
    assert graph.outputs["y"].array == 6


@pytest.mark.parametrize(("op_type", "operands", "attributes"), [
    ("Conv", [normal(3, 2, 3, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ("ConvTranspose", [normal(2, 3, 4, 3)], {"pads": [1, 1, 1, 0], "strides": [2, 2]}),
    ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    ("AveragePool", [], {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
    ("Resize", [None, np.float32([1, 1, 2, 2])], {}),
    ("Resize", [None, np.float32([1, 1, 1.5, 0.5])], {"mode": "linear"}),
    ("Resize", [None, None, ints(1, 2, 5, 11)], {"mode": "cubic"}),
    ("Pad", [ints(0, 0, 2, 1, 0, 0, 1, 3)], {"mode": "reflect"}),
    ("InstanceNormalization", [normal(2), normal(2)], {}),
    ("ArgMax", [], {"axis": 2}),
])  # fmt: skip
def test_images_of_variable_size(op_type, operands, attributes):
    model, _ = one_node(op_type, normal(1, 2, 4, 4), *operands, opset=19, **attributes)
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dim.dim_param = name
    feeds = ({"in0": normal(1, 2, *size)} for size in ((4, 9), (7, 6)))
    agrees(model, *feeds, options=ranges(h=(4, 16), w=(4, 16)))


def test_a_range_that_goes_below_a_window_is_refused():
    model = parse("main (float[1, 2, n] x) => (y) { y = MaxPool<kernel_shape = [5]>(x) }")
    assert shapes(imported(model, ranges(n=(5, 9)))) == ["[1, 2, n - 4]"]
    with pytest.raises(ModelError, match="raise the minimum"):
        imported(model, ranges(n=(1, 9)))


RESHAPE = "main (float[2, 3] x, int64[2] shape) => (y) { target = Abs(shape) y = Reshape(x, target) }"


def test_axes_from_data_name_the_node_and_the_inputs_to_bind():
    model = parse("main (float[2, 3] x, int64[1] axes) => (y) { y = Unsqueeze(x, axes) }")
    with pytest.raises(DataDependentError, match=r"Unsqueeze 'Unsqueeze_0': .* depends on data") as caught:
        imported(model)
    assert caught.value.inputs == ("axes",)


def test_a_bound_input_is_a_constant():
    graph = import_model(parse(RESHAPE), Options(), constants={"shape": ints(3, -2)}).graph
    assert (list(graph.inputs), shapes(graph)) == (["x"], ["[3, 2]"])


def test_an_optional_input_is_frozen_if_a_shape_needs_it():
    result = import_model(parse(RESHAPE, shape=ints(6, 1), x=normal(2, 3)), Options())
    assert (list(result.graph.inputs), shapes(result.graph)) == (["x"], ["[6, 1]"])
    assert "'shape' is fixed at its default" in result.notices[0]
    np.testing.assert_array_equal(interpret(result.graph, {})["y"], normal(2, 3).reshape(6, 1))


def test_initializers_are_constants_when_frozen_or_in_old_files():
    model = parse("main (float[3] x, float[3] w) => (y) { y = Mul(x, w) }", w=normal(3))
    assert list(imported(model).inputs) == ["x", "w"]
    assert list(imported(model, Options(freeze_initializers=True)).inputs) == ["x"]
    model.ir_version = 3
    assert list(imported(model).inputs) == ["x"]
