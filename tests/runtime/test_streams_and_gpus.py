"""Streams as the CUDA array interface asks, runs that do not allocate, and threads that use two GPUs."""

import ctypes
from contextlib import contextmanager

import pytest

from mlcc.errors import InputError
from mlcc.runtime import Model
from tests.runtime.test_cuda_calls import OTHER_STREAM, STREAM, Probe, tensors
from tests.support.host_cases import affine_feeds, check_affine

SECOND_GPU = 2  # The context that the probe puts on another device.


class Exported:
    """An array as another library would offer it."""

    def __init__(self, array, *, stream=None, read_only=False):
        self.array = array
        changes = {"stream": stream, "data": (array.pointer, read_only)}
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    probe = Probe(tmp_path_factory.mktemp("probe"))
    probe.native.probe_take_orders.restype = ctypes.c_char_p
    return probe


@pytest.fixture
def context(probe):
    with probe.model.context() as context:
        yield context


def orders(probe, action, *arguments, **keywords):
    probe.native.probe_take_orders()
    action(*arguments, **keywords)
    return probe.native.probe_take_orders().decode().split()


@contextmanager
def in_context(probe, handle):
    earlier = probe.native.probe_swap_context(ctypes.c_void_p(handle))
    try:
        yield
    finally:
        assert probe.native.probe_swap_context(ctypes.c_void_p(earlier)) == handle


def test_an_input_s_stream_is_ordered_on_both_sides_of_a_run(probe, context):
    inputs, _ = tensors(context, 2)
    inputs["x"] = Exported(inputs["x"], stream=OTHER_STREAM)
    assert orders(probe, context.run, None, inputs, stream=STREAM) == ["32<16", "16<32"]


def test_enqueue_is_ordered_with_an_output_s_stream_unless_it_is_captured(probe, context, monkeypatch):
    inputs, outputs = tensors(context, 2)
    assert orders(probe, context.enqueue, inputs, outputs, STREAM) == []

    outputs["y"] = Exported(outputs["y"], stream=OTHER_STREAM)
    monkeypatch.setattr("mlcc.runtime.context.is_capturing", lambda _: False)
    assert orders(probe, context.enqueue, inputs, outputs, STREAM) == ["32<16", "16<32"]

    monkeypatch.setattr("mlcc.runtime.context.is_capturing", lambda _: True)
    assert orders(probe, context.enqueue, inputs, outputs, STREAM) == []


def test_a_read_only_array_is_read_and_never_written(context):
    inputs, outputs = tensors(context, 2)
    inputs["x"] = Exported(inputs["x"], read_only=True)
    with pytest.raises(InputError, match="output 'y' is read-only"):
        context.enqueue(inputs, outputs | {"y": Exported(outputs["y"], read_only=True)})
    assert not outputs["y"].get().any()

    context.enqueue(inputs, outputs)
    check_affine(outputs.values(), affine_feeds(2))


def test_steady_runs_on_a_stream_neither_allocate_nor_free_nor_wait(probe, context):
    batches = [tensors(context, rows)[0] for rows in (2, 90, 3)]

    def loop():
        for inputs in batches * 3:
            outputs = context.run(None, inputs, stream=STREAM)
        return outputs

    loop()
    assert not {"allocate", "free", "synchronise"} & set(probe.calls(loop).split())
    check_affine(loop(), affine_feeds(3))


def test_memory_is_reused_only_once_it_is_dropped_and_on_its_own_stream(probe, context):
    first, second = tensors(context, 2, seed=1)[0], tensors(context, 2, seed=2)[0]
    kept = context.run(None, first, stream=STREAM)
    dropped = {array.pointer for array in context.run(None, second, stream=STREAM)}
    elsewhere = context.run(None, second, stream=OTHER_STREAM)
    assert not dropped & {array.pointer for array in (*kept, *elsewhere)}

    assert probe.calls(context.close).split().count("free") >= len(dropped)
    check_affine(kept, affine_feeds(2, seed=1))
    assert probe.calls(kept.clear) == "free free"


@pytest.mark.parametrize("own", [None, SECOND_GPU])
def test_a_thread_runs_each_model_on_its_own_gpu_and_keeps_its_own_context(probe, own):
    with in_context(probe, SECOND_GPU):
        second = Model(probe.path)

    feeds = affine_feeds(2)
    with in_context(probe, own), second:
        for model in (probe.model, second, probe.model):
            with model.context() as context:
                check_affine(model.run(None, feeds), feeds)
                calls = probe.calls(lambda context=context: context.to_device(feeds["x"]).get()).split()
                calls += probe.calls(model.run, None, feeds).split()
            assert {"allocate", "synchronise", "free", "graph"} <= {call.removesuffix("@second") for call in calls}
            assert {call.endswith("@second") for call in calls} == {model is second}
