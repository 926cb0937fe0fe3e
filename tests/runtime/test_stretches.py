"""Which CUDA calls a model makes whose loop waits for its data."""

import ctypes

import numpy as np
import pytest

from mlcc.compiler import lower
from mlcc.errors import InputError
from mlcc.library import write_library
from mlcc.schedules.database import Database
from tests.importer.models import imported, normal
from tests.runtime.test_cuda_calls import STREAM, Probe
from tests.support.procedures import CASES

EXAMPLE = CASES["a_count_from_data"]


def write_loop(folder, backend, link):
    program = lower(imported(EXAMPLE.model, EXAMPLE.options), EXAMPLE.options, Database.load(backend))
    write_library(folder, "model", program, backend, {}, link=link)
    return folder


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return Probe(tmp_path_factory.mktemp("probe"), write=write_loop)


def arrays(context, trips):
    inputs = {"x": context.to_device(normal(2, 4)), "trips": context.to_device(np.array(trips))}
    return inputs, {"y": context.to_device(normal(2, 4))}


def test_each_stretch_between_reads_becomes_a_graph(probe):
    with probe.model.context() as context:
        few, more = arrays(context, 3), arrays(context, 4)
        logs = [probe.calls(context.enqueue, *tensors).split() for tensors in (few, few, few, more)]
    assert "graph" not in logs[0]
    assert logs[2] == ["graph", "synchronise", "graph"]
    assert (logs[3].count("graph"), logs[3].count("launch")) == (1, 1)


def test_a_run_that_waits_is_not_captured(probe):
    with probe.model.context() as context:
        tensors = arrays(context, 3)
        probe.native.probe_begin_capture(ctypes.c_void_p(STREAM))
        with pytest.raises(InputError, match="cannot be captured"):
            context.enqueue(*tensors, STREAM)
        probe.native.probe_end_capture_and_launch(ctypes.c_void_p(STREAM))


def test_a_profile_counts_every_trip(probe):
    with probe.model.context() as context:
        times = context.profile({"x": normal(2, 4), "trips": np.array(600)}, seconds=0.001)
    assert sorted(np.round(times))[-2:] == [1, 600]  # The probe's clock ticks once for each launch.
