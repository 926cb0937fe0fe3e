"""Which CUDA calls the host runtime makes, seen through a probe that is compiled into an emulated library."""

import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlcc.errors import DeviceError, InputError
from mlcc.library import write_library
from mlcc.runtime import Model
from mlcc.targets.backend import find_backend
from mlcc.targets.gpus import TARGETS
from tests.support.host_cases import affine_feeds, check_affine, write_affine
from tests.support.language_models import VOCABULARY, Oracle, language_model, lowered

STREAM, OTHER_STREAM = 16, 32  # To the emulator, any number is a stream.


class Probe:
    def __init__(self, folder, target="sm_90", write=write_affine):
        backend = find_backend(target)
        source = write(folder, backend=backend, link=False) / "src"
        for name in ("probe.h", "probe.cpp"):
            shutil.copy(Path(__file__).with_name(name), source / "runtime")
        header = source / "runtime/device.h"
        header.write_text('#include "probe.h"\n' + header.read_text())
        self.path = backend.build_emulated(folder)
        self.model, self.native = Model(self.path), ctypes.CDLL(self.path)
        self.native.probe_take_log.restype = ctypes.c_char_p
        self.native.probe_swap_context.restype = ctypes.c_void_p

    def calls(self, action, *arguments, **keywords):
        self.native.probe_take_log()
        action(*arguments, **keywords)
        return self.native.probe_take_log().decode().strip()


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return Probe(tmp_path_factory.mktemp("probe"))


@pytest.fixture
def context(probe):
    with probe.model.context() as context:
        yield context


def tensors(context, rows, seed=0):
    inputs = {name: context.to_device(array) for name, array in affine_feeds(rows, seed).items()}
    outputs = {"y": np.zeros((rows, 8), np.float32), "total": np.zeros((), np.int32)}
    return inputs, {name: context.to_device(array) for name, array in outputs.items()}


def test_a_repeated_shape_is_one_graph_launch(probe, context):
    small, large = tensors(context, 2), tensors(context, 9)
    logs = [probe.calls(context.enqueue, *arrays) for arrays in (small, small, small, large, small)]
    assert logs == ["launch dependent", "capture launch dependent graph", "graph", "launch dependent", "graph"]


def test_a_new_pointer_patches_only_its_users(probe, context):
    (inputs, outputs), (other_inputs, other_outputs) = tensors(context, 2), tensors(context, 2, seed=1)
    for _ in range(2):
        context.enqueue(inputs, outputs)
    assert probe.calls(context.enqueue, inputs | {"x": other_inputs["x"]}, outputs) == "patch graph"
    assert probe.calls(context.enqueue, inputs, other_outputs) == "patch patch graph"
    assert probe.calls(context.enqueue, inputs, other_outputs) == "graph"
    check_affine(other_outputs.values(), affine_feeds(2))


def test_the_graphs_that_are_kept_are_bounded(probe, context):
    for rows in (1, 1, *range(2, 70)):
        context.enqueue(*tensors(context, rows))
    assert probe.calls(context.enqueue, *tensors(context, 1)) == "launch dependent"


def test_the_first_launch_that_is_not_skipped_is_fully_ordered(probe, context):
    assert probe.calls(context.enqueue, *tensors(context, 0)) == "launch"


def test_a_capturing_stream_gets_the_launches_themselves(probe, context):
    for _ in range(2):
        context.enqueue(*tensors(context, 2))
    inputs, outputs = tensors(context, 2, seed=5)
    probe.native.probe_begin_capture(ctypes.c_void_p(STREAM))
    assert probe.calls(context.enqueue, inputs, outputs, STREAM) == "launch dependent"
    assert not outputs["y"].get().any()
    probe.native.probe_end_capture_and_launch(ctypes.c_void_p(STREAM))
    check_affine(outputs.values(), affine_feeds(2, seed=5))


def test_a_capture_that_another_thread_spoils_is_tried_again(probe, context):
    context.enqueue(*tensors(context, 2))
    inputs, outputs = tensors(context, 2, seed=3)
    probe.native.probe_spoil_captures(1)
    assert probe.calls(context.enqueue, inputs, outputs) == "capture launch dependent launch dependent"
    check_affine(outputs.values(), affine_feeds(2, seed=3))
    assert probe.calls(context.enqueue, inputs, outputs) == "capture launch dependent graph"


def test_runs_are_ordered_after_their_inputs_and_each_other(probe, context):
    inputs, _ = tensors(context, 2)
    (y,) = context.run(["y"], inputs, stream=STREAM)
    assert y.__cuda_array_interface__["stream"] == STREAM
    calls = probe.calls(context.run, None, inputs | {"x": y}, stream=OTHER_STREAM).split()
    assert (calls.count("wait"), calls.count("synchronise")) == (3, 0)
    assert probe.calls(context.run, None, affine_feeds(2)).startswith("synchronise")
    assert "graph synchronise" in probe.calls(context.run, None, inputs)


def test_another_context_of_the_same_gpu_is_refused_and_none_is_left_behind(probe, context):
    feeds = affine_feeds(2)
    own = probe.native.probe_swap_context(ctypes.c_void_p(8))
    try:
        with pytest.raises(DeviceError, match="another CUDA context"):
            context.run(None, feeds)
        probe.native.probe_swap_context(None)
        check_affine(context.run(None, feeds), feeds)
    finally:
        assert probe.native.probe_swap_context(ctypes.c_void_p(own)) is None


@pytest.mark.parametrize(
    ("target", "fitting", "unfit"),
    [
        ("sm_90", [90], [89, 100]),
        ("sm_86", [86, 89], [80, 87, 90]),
        ("sm_87", [87], [86, 89]),
        ("sm_120", [120, 121], [103]),
    ],
)
def test_the_wrong_gpu_is_refused(tmp_path, target, fitting, unfit):
    probe = Probe(tmp_path, target)
    try:
        for capability in fitting:
            probe.native.probe_set_capability(capability)
            calls = probe.calls(Model(probe.path).run, None, affine_feeds(1))
            assert ("dependent" in calls) == TARGETS[target].has_dependent_launch
        for capability in unfit:
            probe.native.probe_set_capability(capability)
            with pytest.raises(DeviceError, match=f"compiled for {target}, but this GPU is sm_{capability}"):
                Model(probe.path)
    finally:
        probe.native.probe_set_capability(0)


def test_measuring_divides_time_among_runs_and_launches(context):
    """By the probe's clock, each launch takes one tick."""
    assert context.benchmark(affine_feeds(2), rounds=3, replays=5) == pytest.approx([2, 2, 2])
    assert context.profile(affine_feeds(2), seconds=1e-9) == pytest.approx([1, 1])
    assert sorted(context.profile(affine_feeds(0), seconds=1e-9)) == pytest.approx([0, 1])
    assert len(context.benchmark(affine_feeds(2), rounds=4, copies=True)) == 4


def test_a_growing_state_patches_one_graph(tmp_path):
    def write(folder, backend, link):
        program, backend = lowered(language_model("concat"), backend.target, "fp16", emulate=True)
        write_library(folder, "model", program, backend, {}, link=link)
        return folder

    probe, oracle = Probe(tmp_path, write=write), Oracle(language_model("concat"))
    with probe.model.context() as context:
        calls = [probe.calls(context.run, None, oracle.feeds([[1]], seen)).split() for seen in range(8)]
        assert not all("allocate" in later for later in calls[3:])  # The mask's staging grows by half at a time.
        for later in calls[3:]:
            assert (later.count("graph"), set(later) - {"allocate", "free"}) == (1, {"patch", "graph", "synchronise"})
            assert later.count("patch") < calls[0].count("dependent") / 2

        feeds = {name: context.to_device(array) for name, array in oracle.feeds([[1]], 8).items()}
        outputs = {"logits": context.to_device(np.zeros((1, 1, VOCABULARY), np.float32))}
        probe.native.probe_begin_capture(ctypes.c_void_p(STREAM))
        with pytest.raises(InputError, match="cannot be captured"):
            context.enqueue(feeds, outputs, STREAM)
        probe.native.probe_end_capture_and_launch(ctypes.c_void_p(STREAM))
        assert context.state.length == 8
