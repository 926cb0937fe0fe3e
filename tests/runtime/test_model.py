"""The loader and the host runtime, as a user of `run` sees them."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from mlcc.errors import InputError
from mlcc.ir import Builder, DType
from mlcc.runtime import DeviceArray, Dimension
from tests.support.execution import load_graph
from tests.support.host_cases import affine_feeds, affine_graph, check_affine, product_graph
from tests.support.products import best_of


@pytest.fixture(scope="module", params=[True, False], ids=["strict", "fast"])
def model(request):
    with load_graph(affine_graph(), strict=request.param)[0] as loaded:
        yield loaded


def on_device(context, feeds):
    return {name: context.to_device(array) for name, array in feeds.items()}


class Foreign:
    """Another library's view of a device array."""

    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def test_describes_itself_as_onnxruntime_would(model):
    def listed(tensors):
        return [(tensor.name, tensor.type, tensor.shape) for tensor in tensors]

    assert listed(model.get_inputs()) == [("x", "tensor(float)", ["rows", 8]), ("z", "tensor(int32)", ["rows", 3])]
    assert listed(model.get_overridable_initializers()) == [("shift", "tensor(float)", [8])]
    assert listed(model.get_outputs()) == [("y", "tensor(float)", ["rows", 8]), ("total", "tensor(int32)", [])]
    assert model.get_dimensions() == [Dimension("rows", 0, 4, 100)]


def test_every_size_is_right_when_new_when_repeated_and_once_forgotten(model):
    for seed, rows in enumerate([3, 3, 3, 0, 0, 0, 100, 3, *range(1, 80), 3, 3, 100]):
        feeds = affine_feeds(rows, seed)
        check_affine(model.run(None, feeds), feeds)


def test_an_optional_input_may_come_and_go(model):
    for extra in ({}, {"shift": np.arange(8, dtype=np.float32)}, {}, {"shift": np.zeros(8, np.float32)}):
        feeds = affine_feeds(2) | extra
        check_affine(model.run(None, feeds), feeds)


def test_outputs_come_in_the_order_asked_for(model):
    feeds = affine_feeds(5)
    check_affine(model.run(["total", "y"], feeds)[::-1], feeds)
    assert model.run(["total"], feeds) == [feeds["z"].sum()]


@pytest.mark.parametrize(
    "disguise",
    [np.asfortranarray, lambda x: np.repeat(x, 2, 1)[:, ::2], lambda x: x.astype(">f4"), np.ndarray.tolist],
    ids=["column-major", "strided", "big-endian", "list"],
)
def test_any_layout_of_a_host_array_will_do(model, disguise):
    feeds = affine_feeds(5)
    check_affine(model.run(None, feeds | {"x": disguise(feeds["x"])}), feeds)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"x": np.zeros((2, 8), np.float32)}, "no value was given for input 'z'"),
        (None, affine_feeds(2) | {"w": 0}, r"no input named 'w'\s+needed: 'x', 'z', 'shift'"),
        (["q"], affine_feeds(2), "no output named 'q'"),
        ("y", affine_feeds(2), "must be a list"),
        (None, [np.zeros(1)], "must be a dict"),
        (None, affine_feeds(2) | {"x": np.zeros((2, 8))}, r"wrong type\s+found:  float64\[2, 8\]\s+needed: float32"),
        (None, affine_feeds(2) | {"x": np.zeros(8, np.float32)}, "wrong rank"),
        (None, affine_feeds(2) | {"x": np.zeros((2, 9), np.float32)}, "'x' has the wrong shape"),
        (None, affine_feeds(2) | {"z": np.zeros((3, 3), np.int32)}, r"(?s)'z' has the wrong shape.*with rows = 2"),
        (None, affine_feeds(2) | {"x": [[1], [2, 3]]}, "not an array of float32"),
        (None, affine_feeds(101), "dimension 'rows' is 101, but the model was compiled for 0 to 100"),
    ],
)
def test_bad_input_is_explained_and_harms_nothing(model, names, feeds, message):
    with pytest.raises(InputError, match=message):
        model.run(names, feeds)
    check_affine(model.run(None, affine_feeds(2)), affine_feeds(2))


def test_eight_threads_get_the_single_threaded_answers(model):
    def work(seed):
        with model.context() as own:
            for step in range(12):
                feeds = affine_feeds(1 + (seed + step) % 3, 100 * seed + step)
                check_affine((own if step % 2 else model).run(None, feeds), feeds)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(8)))) == 8


def test_enqueues_with_different_pointers_need_no_synchronisation(model):
    with model.context() as context:
        batches = [affine_feeds(6, seed) for seed in range(5)]
        inputs = [on_device(context, feeds) for feeds in batches]
        empty = {"y": np.zeros((6, 8), np.float32), "total": np.zeros((), np.int32)}
        outputs = [on_device(context, empty) for _ in batches]
        for feeds, results in zip(inputs, outputs, strict=True):
            context.enqueue(feeds, results)
        for feeds, results in zip(batches, outputs, strict=True):
            check_affine(results.values(), feeds)


def test_new_pointers_reach_tensor_maps():
    graph, weights = product_graph()
    model, program = load_graph(graph, choose=best_of("wgmma"))
    assert program.launches[0].usual.code.maps or model.target != "sm_90"
    with model, model.context() as context:
        random = np.random.default_rng(1)
        batches = [random.integers(0, 2, (rows, 64)).astype(np.float16) for rows in (70, 70, 70, 70, 0, 1)]
        inputs = [context.to_device(x) for x in batches]
        results = [context.run(None, {"x": x}, stream=0)[0] for x in inputs]
        for x, y in zip(batches, results, strict=True):
            np.testing.assert_array_equal(y.get(), np.abs(x @ weights[0]) @ weights[1])


def test_device_arrays_give_device_arrays_that_outlive_the_model():
    feeds = affine_feeds(3)
    model, _ = load_graph(affine_graph())
    with model:
        x = Foreign(model.context().to_device(feeds["x"]), strides=(32, 4), stream=2)
        outputs = model.run(None, {"x": x, "z": feeds["z"]})
    assert all(isinstance(output, DeviceArray) for output in outputs)
    assert outputs[0].__cuda_array_interface__["typestr"] == "<f4"
    check_affine(outputs, feeds)


def test_unusable_device_arrays_are_refused(model):
    with model.context() as context:
        feeds, roomy = on_device(context, affine_feeds(2)), context.to_device(np.zeros((3, 8), np.float32))
        with pytest.raises(InputError, match="not aligned to 16 bytes"):
            context.run(None, feeds | {"x": Foreign(roomy, shape=(2, 8), data=(roomy.pointer + 4, False))})
        with pytest.raises(InputError, match="not contiguous"):
            context.run(None, feeds | {"x": Foreign(feeds["x"], strides=(4, 8))})
        with pytest.raises(InputError, match="pointer for input 'x' is null"):
            context.run(None, feeds | {"x": Foreign(feeds["x"], data=(0, False))})
        with pytest.raises(InputError, match="not a CUDA stream"):
            context.run(None, feeds, stream="default")
        with pytest.raises(InputError, match="'y' has the wrong shape"):
            context.enqueue(feeds, {"y": roomy, "total": context.to_device(np.zeros((), np.int32))})
        with pytest.raises(InputError, match="'total' is not on the GPU"):
            context.enqueue(feeds, {"y": feeds["x"], "total": np.zeros((), np.int32)})


def test_gpu_arrays_give_gpu_arrays_from_the_same_allocator(model, monkeypatch):
    """Against a stand-in, since PyCUDA cannot even be imported without a driver."""

    class GPUArray:
        def __init__(self, shape, dtype, allocator):
            self.memory = allocator(np.zeros(shape, dtype))
            self.shape, self.dtype, self.allocator, self.gpudata = shape, dtype, allocator, self.memory.pointer
            self.size, self.strides = np.zeros(shape).size, np.zeros(shape, dtype).strides

    monkeypatch.setitem(sys.modules, "pycuda.gpuarray", types.SimpleNamespace(GPUArray=GPUArray))
    feeds = affine_feeds(3)
    with model.context() as context:
        arrays = {name: GPUArray(array.shape, array.dtype, context.to_device) for name, array in feeds.items()}
        for name, array in feeds.items():
            arrays[name].memory.set(array)
        outputs = model.run(None, arrays, stream=types.SimpleNamespace(handle=0))
        check_affine([output.memory for output in outputs], feeds)


def test_bfloat16_and_bool_keep_their_types():
    builder = Builder()
    x, flag = builder.input("x", DType.BFLOAT16, (3,)), builder.input("flag", DType.BOOL, ())
    model, _ = load_graph(
        builder.finish({"negated": builder.cast(builder.call("negate", x), DType.BFLOAT16), "same": flag})
    )
    values = np.array([1, -2, 0.5], ml_dtypes.bfloat16)
    with model:
        negated, same = model.run(None, {"x": values, "flag": True})
    np.testing.assert_array_equal(negated, -values, strict=True)
    np.testing.assert_array_equal(same, np.array(True), strict=True)


def test_a_closed_model_refuses_to_run():
    model, _ = load_graph(affine_graph())
    context = model.context()
    model.close()
    model.close()
    for attempt in (
        lambda: model.run(None, affine_feeds(1)),
        lambda: context.run(None, affine_feeds(1)),
        model.context,
    ):
        with pytest.raises(InputError, match="closed"):
            attempt()


def test_counters_are_those_of_the_last_run():
    model, program = load_graph(affine_graph(), emulate=True)
    with model:
        for _ in range(3):
            model.run(None, affine_feeds(2))
        assert model.counters() == {"launches": len(program.launches), "tensor_core_macs": 0, "wgmma_macs": 0}
        model.run(None, affine_feeds(0))
        assert model.counters()["launches"] == len(program.launches) - 1
