"""A CPU library as a program meets it: its threads, its manners and its errors."""

import ctypes
import json
import os
import platform
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mlcc as package
from mlcc.errors import DeviceError, InputError
from mlcc.targets.backend import find_backend
from mlcc.targets.cpu.backend import CpuBackend
from tests.support.commands import mlcc, mlcc_json, normal, save_model
from tests.support.cpus import NARROW, WIDE
from tests.support.foreign import Foreign
from tests.support.host_cases import affine_feeds, check_affine, contents, write_affine

NETWORK = """g (float[batch, 16, 24, 24] x) => (float[batch, 32] y, float[batch, 16, 24, 24] doubled) {
    features = Conv<pads = [1, 1, 1, 1]>(x, filters)
    positive = Relu(features)
    pooled = GlobalAveragePool(positive)
    flat = Flatten(pooled)
    y = Softmax(flat)
    doubled = Add(x, x)
}"""
FEEDS = {"x": normal(4, 16, 24, 24)}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    path = save_model(tmp_path_factory.mktemp("cpu") / "network.onnx", NETWORK, filters=normal(32, 16, 3, 3, scale=0.1))
    model = package.compile(path, "cpu", path.parent / "build", dims={"batch": (0, 2, 8)})
    return path, model


def thread_states():
    """Of each of this process's threads, by its number: R if it is running, and S if it sleeps."""
    return {task.name: (task / "stat").read_text().rpartition(") ")[2][0] for task in Path("/proc/self/task").iterdir()}


def test_the_commands_serve_a_cpu_build(network, tmp_path):
    path, folder = network
    manifest = mlcc_json("inspect", folder)
    assert (manifest["precision"], manifest["target"]) == ("fp32", find_backend("cpu").target)
    assert mlcc_json("inspect", path, "-t", "cpu", "--dim", "batch=0:2:8")["kernels"] == manifest["kernels"]
    assert "(fp32, on the CPU)" in mlcc("verify", path, folder, "--emulate").stdout
    assert "Every kernel agrees" in mlcc("verify", path, folder, "--per-kernel").stdout

    timings = mlcc_json("bench", shutil.copytree(folder, tmp_path / "copy"), "--iterations", 3, "--profile")
    assert timings["on_device"]["back_to_back_us"] > 0
    assert all(kernel["time_source"] == "measured" and kernel["time_us"] > 0 for kernel in timings["kernels"])
    assert "is for GPUs" in mlcc("compile", path, "-t", "cpu", "--megakernel", "-o", tmp_path / "x", status=2).stderr


def test_a_build_is_the_same_anywhere_and_needs_only_the_c_library(network, tmp_path, monkeypatch):
    path, folder = network
    monkeypatch.setattr("mlcc.targets.cuda.toolchain.tools._nvcc_from_pip", pytest.fail)
    assert (
        contents(package.compile(path, "cpu", tmp_path / "again", dims={"batch": (0, 2, 8)})).items()
        <= contents(folder).items()
    )

    listing = subprocess.run(["readelf", "-d", folder / "libnetwork.so"], capture_output=True, text=True, check=True)
    needed = {line.partition("[")[2].partition(".so")[0] for line in listing.stdout.splitlines() if "NEEDED" in line}
    assert {name for name in needed if not name.startswith("ld-linux")} <= {
        "libc",
        "libdl",
        "libm",
        "libpthread",
        "librt",
    }
    with package.load(shutil.copy(folder / "libnetwork.so", tmp_path), emulate=True) as alone:
        np.testing.assert_array_equal(alone.run(["doubled"], FEEDS)[0], 2 * FEEDS["x"])


def test_results_do_not_depend_on_threads_or_on_other_runs(network):
    with package.load(network[1], threads=1) as model:
        (expected,) = model.run(["y"], FEEDS)
    for threads in (2, 5):
        with package.load(network[1], threads=threads) as model, ThreadPoolExecutor(3) as callers:
            for (found,) in callers.map(lambda _, model=model: model.run(["y"], FEEDS), range(60)):
                np.testing.assert_array_equal(found, expected)


def test_helpers_are_counted_then_sleep_and_then_end(network, monkeypatch):
    monkeypatch.setenv("MLCC_THREADS", "3")
    before = thread_states().keys()
    with package.load(network[1]) as model:
        model.run(None, FEEDS)
        helpers = thread_states().keys() - before
        assert len(helpers) == 2

        deadline = time.monotonic() + 60
        while {thread_states()[helper] for helper in helpers} != {"S"}:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    while not helpers.isdisjoint(os.listdir("/proc/self/task")):
        assert time.monotonic() < deadline


def test_by_default_it_keeps_to_the_affinity_mask(network, monkeypatch):
    monkeypatch.delenv("MLCC_THREADS", raising=False)
    allowed, before = os.sched_getaffinity(0), thread_states().keys()
    os.sched_setaffinity(0, [min(allowed)])
    try:
        with package.load(network[1]) as model:
            model.run(None, FEEDS)
            assert thread_states().keys() <= before
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_with_helpers_of_its_own(network):
    with package.load(network[1], threads=2) as model:
        (expected,) = model.run(["y"], FEEDS)
        if (child := os.fork()) == 0:
            try:
                is_right = np.array_equal(model.run(["y"], FEEDS)[0], expected) and len(thread_states()) == 2
                model.close()
                os._exit(0 if is_right else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


def test_denormals_are_zero_inside_and_the_caller_s_mode_is_kept(network):
    tiny, library = np.float32(1e-40), ctypes.CDLL("libm.so.6")
    towards_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
    with package.load(network[1]) as model:
        (expected,) = model.run(["y"], FEEDS)
        assert not model.run(["doubled"], {"x": np.full_like(FEEDS["x"], tiny)})[0].any()
        assert (tiny + tiny).view(np.int32) > 0

        library.fesetround(towards_zero)
        try:
            (found,) = model.run(["y"], FEEDS)
            assert library.fegetround() == towards_zero
        finally:
            library.fesetround(0)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("variable", "threads", "words"),
    [("many", None, "MLCC_THREADS is 'many'"), ("", -1, "threads is -1"), ("", 5000, "must be 1 to 1024")],
)
def test_a_bad_number_of_threads_is_refused(network, variable, threads, words, monkeypatch):
    monkeypatch.setenv("MLCC_THREADS", variable)
    with pytest.raises(InputError, match=words):
        package.load(network[1], threads=threads)


def test_arrays_of_any_layout_and_outputs_in_place(tmp_path):
    with package.load(write_affine(tmp_path / "model", backend=find_backend("cpu"))) as model:
        feeds = affine_feeds(7)
        misaligned = np.frombuffer(bytearray(b" " + feeds["x"].tobytes()), np.float32, offset=1).reshape(7, -1)
        read_only = np.frombuffer(feeds["x"].tobytes(), np.float32).reshape(7, -1)
        for x in (
            feeds["x"],
            feeds["x"].copy(),
            np.asfortranarray(feeds["x"]),
            misaligned,
            read_only,
            feeds["x"].tolist(),
        ):
            check_affine(model.run(None, feeds | {"x": x}), feeds)
        for other in (affine_feeds(0), affine_feeds(3), affine_feeds(3) | {"shift": np.zeros(8, np.float32)}):
            check_affine(model.run(None, other), other)
        with pytest.raises(InputError, match="wrong type"):
            model.run(None, other | {"x": other["x"].astype(np.int32)})

        context = model.context()
        outputs = dict(zip(context.output_shapes(feeds), map(np.zeros_like, context.run(None, feeds)), strict=True))
        context.enqueue(feeds, outputs)
        check_affine(outputs.values(), feeds)
        with pytest.raises(InputError, match="cannot be written in place"):
            context.enqueue(feeds, outputs | {"y": np.asfortranarray(outputs["y"])})
    with pytest.raises(InputError, match="closed"):
        context.run(None, feeds)


def test_large_weights_are_mapped_from_their_own_file(tmp_path, monkeypatch):
    monkeypatch.setattr("mlcc.targets.host.library.MOST_EMBEDDED_BYTES", 0)
    folder = write_affine(tmp_path / "model", backend=find_backend("cpu"))
    with package.load(folder) as model:
        check_affine(model.run(None, affine_feeds(5)), affine_feeds(5))
    os.truncate(folder / "model.weights", 100)
    with pytest.raises(InputError, match="is cut short"):
        package.load(folder)


def test_a_level_that_the_processor_lacks_is_an_error(tmp_path):
    backend = CpuBackend(replace(find_backend("cpu").level, support_test="false"))
    with pytest.raises(DeviceError, match="whose instructions this processor lacks"):
        package.load(write_affine(tmp_path / "model", backend=backend))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    ("level", "processor", "status"), [(WIDE, "Haswell", 3), (NARROW, "Nehalem", 3), (NARROW, "Haswell", 0)]
)
def test_an_older_processor_meets_no_illegal_instruction(level, processor, status, tmp_path):
    folder = write_affine(tmp_path / "model", backend=find_backend(level))
    with Foreign(level, (), ("qemu-x86_64", "-cpu", processor)).load(folder) as model:
        assert model.try_to_run(affine_feeds(9)).returncode == status


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("aarch64-linux-gnu-g++"), reason="needs a cross compiler"
)
def test_a_library_for_another_architecture_says_so(tmp_path):
    with pytest.raises(DeviceError, match="was compiled for aarch64"):
        package.load(write_affine(tmp_path / "model", backend=find_backend("aarch64")))


def test_tuning_measures_here_and_compiling_follows_it(tmp_path):
    text = "g (float[6, 40] x) => (float[6, 16] y) { y = MatMul(x, w) }"
    path, records = save_model(tmp_path / "m.onnx", text, w=normal(40, 16)), tmp_path / "m.jsonl"
    mlcc("tune", path, "-t", "cpu", "--budget", 60, "--records", records)
    assert {json.loads(line)["status"] for line in records.read_text().splitlines()} == {"measured"}

    folder = package.compile(path, "cpu", tmp_path / "build", records=records)
    assert [kernel["time_source"] for kernel in mlcc_json("inspect", folder)["kernels"]] == ["measured"]
    assert "passed" in mlcc("verify", path, folder).stdout
