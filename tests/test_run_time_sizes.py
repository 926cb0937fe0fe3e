"""What a user of a model with steps sees: refusals, bounds, costs, random numbers and the commands."""

import ctypes
from dataclasses import replace

import numpy as np
import onnx
import pytest

from mlcc.compiler import lower
from mlcc.errors import InputError
from mlcc.flags import parse_options
from mlcc.importer import DataDependentError, import_model
from mlcc.ir import Builder, DType, Procedure, interpret
from mlcc.ir import index as ix
from mlcc.ir.control import Check, walk
from mlcc.problems import RowNest
from mlcc.schedules.database import Database
from tests.importer.models import imported, ints, normal, parse
from tests.support.commands import mlcc, mlcc_json
from tests.support.execution import backend_for, load_executable, load_graph, relative_error, run_model
from tests.support.procedures import CASES, case
from tests.support.tricky_models import run_onnxruntime


def lowered(example, backend=None, **changes):
    options = replace(example.options, **changes)
    return lower(imported(example.model, options), options, Database.load(backend or backend_for()))


def loaded(example, *, emulate=False, **changes):
    backend = backend_for(emulate=emulate)
    return load_executable(lowered(example, backend, **changes), backend, emulate=emulate)


def assert_matches(model, example, feeds, bound=1e-5):
    found = run_model(model, feeds)
    for name, expected in run_onnxruntime(example.model, feeds).items():
        assert relative_error(found[name], expected) < bound


REFUSALS = {
    "frames_from_durations": (
        {"durations": np.float32([30, 30, 5])},
        r"Range 'Range_4': a size is 65, but must be 0 to 64\. .* --bound frames=N",
    ),
    "until_the_data_is_small": (
        {"x": np.full(4, np.inf, np.float32)},
        "'Loop_0': the loop has not ended after 20 trips",
    ),
    "a_tensor_that_doubles": ({"trips": np.array(6)}, "a carried size has grown to 64, past 32"),
    "a_size_from_data_in_one_side": ({"k": ints(7)}, r"TopK '.*': a size is 7, but must be 0 to 6$"),
    "tiles_and_splits": ({"parts": ints(4, 4)}, "Split 'Split_1': the sizes 8 and 5 must be equal"),
    "two_levels_of_skips": ({"x": normal(1, 1, 18)}, r"Add 'Add_3': the sizes 9 and 8 .* work: n = 16 or 20$"),
    "a_mask_of_its_own_length": ({"mask": normal(7)}, r"Mul 'Mul_1': .* with a = 0, b = 3, c = 7\. .* work: c = 3$"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_node_and_leaves_the_context_usable(name):
    example, (changes, message) = CASES[name], REFUSALS[name]
    with loaded(example) as model:
        with pytest.raises(InputError, match=message):
            model.run(None, example.all_feeds[0] | changes)
        assert_matches(model, example, example.all_feeds[0])


@pytest.mark.parametrize(
    ("name", "tensor"), [("frames_from_durations", "frames"), ("until_the_data_is_small", "y"), ("pads", "a")]
)
def test_a_missing_bound_shows_the_flag(name, tensor):
    model = CASES[name].model
    with pytest.raises(DataDependentError, match=f"add --bound {tensor}=N"):
        imported(model)
    with pytest.raises(InputError, match=f"(?s)--bound names 'typo'.*'{tensor}'"):
        imported(model, parse_options(None, {"bounds": ["99", "typo=4"]}))


def test_a_loop_with_no_limit_is_stopped_by_default(monkeypatch):
    monkeypatch.setattr("mlcc.importer.loops.DEFAULT_BOUND", 100)
    model = parse("""main (float x, bool yes) => (y) {
        y = Loop("", yes, x) <body = f (int64 i, bool go, old) => (on, new) { on = Identity(go) new = Neg(old) }>
    }""")
    with pytest.raises(InputError, match=r"not ended after 100 trips.*--bound y=N"):
        interpret(imported(model), {"x": np.float32(1), "yes": np.array(True)})


def test_a_side_that_cannot_fit_is_refused_only_when_it_is_taken():
    text = """main (float[2, 3] x, bool flag) => (y) {
        y = If(flag) <then_branch = a () => (t) { t = MatMul(x, x) }, else_branch = b () => (e) { e = Neg(x) }>
    }"""
    result = import_model(parse(text), parse_options(None, {}))
    assert "a run that takes its then branch is refused" in result.notices[0]
    np.testing.assert_array_equal(
        interpret(result.graph, {"x": normal(2, 3), "flag": np.array(False)})["y"], -normal(2, 3)
    )
    with pytest.raises(InputError, match=r"If 'If_0': its then branch cannot be taken.*MatMul"):
        interpret(result.graph, {"x": normal(2, 3), "flag": np.array(True)})


# ---- What is assumed, and what is proved ----


def test_an_assumed_multiple_simplifies_the_sizes_after_it():
    example = CASES["two_levels_of_skips"]
    result = import_model(example.model, example.options)
    assert str(result.graph.outputs["y"].type) == "float32[1, 2, (n // 4) * 4]"
    assert "the usual 'n' is taken as 16" in result.notices[0]
    assert sum(isinstance(step, Check) for step in walk(result.graph.steps)) == 2


@pytest.mark.parametrize("dims", [{"past": (0, 2, 4), "new": (1, 1, 3)}, {"past": 2, "new": 3}])
def test_a_wrong_formula_in_a_name_gives_way_to_the_graph(dims):
    model = parse(
        "main (float[past] a, float[new] b, float[m] mask) => (y) { c = Concat<axis = 0>(a, b) y = Mul(c, mask) }"
    )
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past + 1"
    graph = imported(model, parse_options(None, {"dims": dims}))
    assert not isinstance(graph, Procedure)
    assert graph.inputs["mask"].shape == graph.outputs["y"].shape


def test_two_halvings_are_one_quartering():
    text = """main (float[1, 1, n] x) => (y) {
        once = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(x)
        twice = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(once)
        other = MaxPool<kernel_shape = [1], strides = [4]>(x)
        y = Add(twice, other)
    }"""
    graph = imported(parse(text), parse_options(None, {"dims": {"n": (1, 8, 2**30)}}))
    assert not isinstance(graph, Procedure)
    assert str(graph.outputs["y"].type) == "float32[1, 1, ((n + 3) // 4)]"


# ---- What it costs ----

WIDE = {"wide": normal(64, 64) / 8}


def test_work_follows_the_true_size_and_the_side_that_is_taken():
    text = """main (float[1, 64] x, int64[2] shape, bool flag) => (y) {
        frames = Expand(x, shape) mixed = Sin(frames)
        y = If(flag) <then_branch = a () => (t) { t = MatMul(mixed, wide) },
                      else_branch = b () => (e) { e = Neg(mixed) }>
    }"""
    example = case(text, [], 2, WIDE, bounds=4000)
    with loaded(example, emulate=True, precision=parse_options("fp16", {}).precision) as model:

        def multiply_adds(frames, flag):
            feeds = {"x": normal(1, 64), "shape": ints(frames, 64), "flag": np.array(flag)}
            assert_matches(model, example, feeds, 1e-2)
            return model.counters()["tensor_core_macs"]

        assert 100 * 64 * 64 <= multiply_adds(100, True) <= 256 * 64 * 64
        assert multiply_adds(100, False) == 0


def counted_loop(trips):
    text = """main (float[2, 64] x) => (y) {
        y = Loop(trips, "", x) <body = f (int64 i, bool go, old) => (on, new) {
            on = Identity(go) shift = MatMul(x, wide) h = MatMul(old, wide) sum = Add(h, shift) new = Tanh(sum) }>
    }"""
    return case(text, [{"x": normal(2, 64)}], 0, {**WIDE, "trips": trips})


def test_a_loop_is_compiled_once_and_its_invariants_run_once():
    short, long = (lowered(counted_loop(trips)).plan for trips in (20, 10**9 // 100))
    assert (len(short.kernels), short.arena.bytes) == (len(long.kernels), long.arena.bytes)
    with loaded(counted_loop(20), emulate=True) as model:
        assert_matches(model, counted_loop(20), {"x": normal(2, 64)}, 1e-4)
        assert model.counters()["launches"] <= 20 + 3


def test_a_cache_that_is_only_appended_to_is_not_copied():
    plan = lowered(CASES["greedy_decoding_with_a_growing_cache"]).plan
    windows = {buffer.whole for kernel in plan.kernels for buffer in kernel.buffers if buffer.window}
    cache = next(whole for whole in windows if whole.dtype.is_float)
    assert cache.elements == 64  # One copy of (3 + 12) rows of 4, rounded up.


def test_layers_that_read_slices_of_one_tensor_share_a_kernel():
    b = Builder()
    x = b.input("x", DType.FLOAT32, (ix.size("n", 1, 4, 64), 32))
    gains = b.matmul(b.input("style", DType.FLOAT32, (1, 64)), b.constant(normal(64, 128)))
    for part in range(4):
        x = b.call("multiply", b.softmax(x), b.slice(gains, 1, 32 * part, 32))
        x = b.matmul(x, b.constant(normal(32, 32)))
    graph, feeds = b.finish({"y": x}), {"x": normal(5, 32), "style": normal(1, 64) / 8}

    model, program = load_graph(graph, precision="fp32")
    _first, *scaled = [kernel.problem for kernel in program.plan.kernels if isinstance(kernel.problem, RowNest)]
    assert (len(scaled), len(set(scaled))) == (3, 1)
    with model:
        found = run_model(model, feeds)
    assert all(relative_error(found[name], expected) < 1e-5 for name, expected in interpret(graph, feeds).items())


def test_only_the_costliest_kernels_of_a_large_model_get_variants(monkeypatch):
    monkeypatch.setattr("mlcc.schedules.buckets.MOST_BUCKETED", 1)
    b = Builder()
    x = b.input("x", DType.FLOAT32, (ix.size("n", 1, 64, 8192), 256))
    graph = b.finish({"y": b.softmax(b.matmul(x, b.constant(normal(256, 1024))))})
    product, softmax = lower(graph, parse_options("fp32", {}), Database.load(backend_for())).launches
    assert (len(product.variants) > 1, len(softmax.variants)) == (True, 1)


def test_a_megakernel_flattens_what_it_can_and_refuses_the_rest():
    options = replace(counted_loop(20).options, megakernel=True)
    assert not isinstance(imported(counted_loop(20).model, options), Procedure)
    with pytest.raises(InputError, match="cannot branch, loop or take a size from data"):
        lowered(CASES["frames_from_durations"], megakernel=True)


def test_an_angle_keeps_its_precision_from_one_block_to_the_next():
    text = """main (int64[32, 1] positions, bool flag) => (y) {
        real = Cast<to = 1>(positions) angles = MatMul(real, rates)
        y = If(flag) <then_branch = a () => (t) { s = Sin(angles) t = MatMul(s, wide) },
                      else_branch = b () => (e) { e = Cos(angles) }>
    }"""
    example = case(text, [], 1, {**WIDE, "rates": np.linspace(0.1, 1, 64, dtype=np.float32)[None]})
    with loaded(example, precision=parse_options("fp16", {}).precision) as model:
        assert_matches(model, example, {"positions": np.arange(4000, 4032)[:, None], "flag": np.array(True)}, 2e-3)


# ---- Random numbers ----

NOISE = """main (float[64] x) => (free, seeded, rows) {
    free = RandomNormalLike(x) seeded = RandomUniformLike<seed = 3.0>(x)
    rows = Loop(many, "") <body = f (int64 i, bool go) => (on, row) {
        on = Identity(go) row = RandomUniform<shape = [64]>() }>
}"""


@pytest.mark.parametrize("megakernel", [False, True])
def test_each_run_draws_afresh_and_a_seed_repeats_them(megakernel):
    example, feeds = case(NOISE, [], 0, {"many": 9}), {"x": normal(64)}
    with loaded(example, megakernel=megakernel) as model, model.context() as first, model.context() as second:
        (free, seeded, _), (other_free, other_seeded, _) = (context.run(None, feeds) for context in (first, second))
        assert not np.array_equal(free, other_free)
        np.testing.assert_array_equal(seeded, other_seeded)

        def draws(context, seed):
            context.seed(seed)
            return np.concatenate([np.vstack(context.run(None, feeds)) for _ in range(4)])

        found = draws(first, 7)
        np.testing.assert_array_equal(found, draws(second, 7))
        assert not np.array_equal(found, draws(second, 8))
        assert np.abs(np.corrcoef(found) - np.eye(len(found))).max() < 0.6

        with pytest.raises(InputError, match="not a seed"):
            first.seed(0.5)


# ---- The interfaces ----


def test_the_c_interface_gives_the_bound_before_a_run_and_the_true_shape_after():
    example = CASES["frames_from_durations"]
    with loaded(example) as model, model.context() as context:
        native = context._library._native

        def shapes():
            found = (ctypes.c_int64 * 2)(), (ctypes.c_int64 * 2)()
            for function, extents in zip((native.model_output_shape, native.model_output_bound), found, strict=True):
                assert function(ctypes.c_void_p(context._handle), 0, extents, None) == 0
            return [tuple(extents) for extents in found]

        assert native.model_waits() == native.model_has_bounded_outputs() == 1
        assert shapes() == [(64, 4), (64, 4)]

        feeds = {name: context.to_device(array) for name, array in example.all_feeds[0].items()}
        room = context.to_device(np.zeros(context.output_shapes(feeds)["y"], np.float32))
        assert context.enqueue(feeds, {"y": room}) == {"y": (5, 4)}
        assert shapes() == [(5, 4), (64, 4)]
        np.testing.assert_array_equal(room.get()[:5], context.run(None, feeds)[0].get())


@pytest.mark.slow
def test_the_commands_take_a_model_that_waits(tmp_path):
    example, path, folder = CASES["nested_with_a_branch"], tmp_path / "model.onnx", tmp_path / "build"
    onnx.save(example.model, path)
    mlcc("compile", path, "--bound", "12", "--precision", "fp32", "-o", folder)

    manifest = mlcc_json("inspect", folder)
    assert manifest["waits"]
    assert manifest["outputs"][1]["bound"] == [12]
    assert {tuple(kernel.get("within", ())) for kernel in manifest["kernels"]} >= {
        (),
        ("loop", "loop"),
        ("loop", "then"),
    }
    assert "Read from the data during a run" in mlcc("inspect", folder).stdout
    assert "while " in mlcc("inspect", folder, "--ir").stdout

    assert "Every kernel agrees" in mlcc("verify", path, folder, "--per-kernel").stdout
    mlcc("tune", path, "--bound", "12", "--budget", "2", "--records", tmp_path / "records.jsonl")
