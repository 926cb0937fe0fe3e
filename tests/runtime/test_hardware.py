"""What only a real GPU can show."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mlcc.errors import DeviceError
from mlcc.runtime import load
from mlcc.targets.backend import find_backend
from tests.support.execution import backend_for, load_graph
from tests.support.host_cases import affine_feeds, affine_graph, check_affine, product_graph, write_affine

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def model():
    with load_graph(affine_graph())[0] as loaded:
        yield loaded


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def run_python(*arguments):
    """In a process of its own, since PyCUDA manages the thread's CUDA context."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    finished = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_torch_tensors_on_the_default_stream_and_on_others(model, torch):
    streams = [None, torch.cuda.Stream(), torch.cuda.Stream()]
    for seed, stream in enumerate(streams * 2):
        feeds = affine_feeds(7, seed)
        with torch.cuda.stream(stream):
            tensors = {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}
            outputs = model.run(None, tensors, stream=stream)
            shared = [torch.as_tensor(output, device="cuda") for output in outputs]
            assert shared[0].data_ptr() == outputs[0].pointer
            check_affine([tensor.cpu().numpy() for tensor in shared], feeds)


def test_enqueue_is_captured_in_the_callers_graph(model, torch):
    inputs = {name: torch.from_numpy(array).cuda() for name, array in affine_feeds(5).items()}
    outputs = {"y": torch.zeros(5, 8, device="cuda"), "total": torch.zeros((), dtype=torch.int32, device="cuda")}
    graph = torch.cuda.CUDAGraph()
    with model.context() as context:
        with torch.cuda.graph(graph):
            context.enqueue(inputs, outputs, torch.cuda.current_stream())
        for seed in (1, 2):
            feeds = affine_feeds(5, seed)
            for name, array in feeds.items():
                inputs[name].copy_(torch.from_numpy(array))
            graph.replay()
            check_affine([tensor.cpu().numpy() for tensor in outputs.values()], feeds)


def test_the_pycuda_sample(tmp_path):
    pytest.importorskip("pycuda")
    folder = write_affine(tmp_path / "build", backend=backend_for())
    assert "y: GPUArray float32[4, 8]" in run_python(ROOT / "samples/pycuda_stream.py", folder)


def test_recompiling_gives_the_new_model(tmp_path):
    feeds = affine_feeds(3)
    models = [load(write_affine(tmp_path / "build", scale=scale, backend=backend_for())) for scale in (1, 2)]
    for scale, model in enumerate(models, start=1):
        check_affine(model.run(None, feeds), feeds, scale)


def test_a_library_for_another_gpu_is_refused(tmp_path):
    other = find_backend("sm_80" if backend_for().architecture.capability >= 90 else "sm_90")
    with pytest.raises(DeviceError, match=f"compiled for {other.target}, but this GPU is {backend_for().target}"):
        load(write_affine(tmp_path / "build", backend=other))


def test_measuring_gives_a_time_for_each_round_and_launch():
    model, program = load_graph(product_graph()[0])
    feeds = {"x": np.ones((128, 64), np.float16)}
    with model:
        for copies in (False, True):
            times = model.benchmark(feeds, rounds=3, copies=copies)
            assert len(times) == 3 and min(times) > 0
        times = model.profile(feeds, seconds=0.1)
    assert len(times) == len(program.launches) and sum(times) > 0
