"""Sharded builds on real MPI ranks, all of which these tests start on this machine."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlcc as package
from mlcc.errors import DeviceError
from mlcc.generation.batch import Batch
from tests.support import language_models, uneven_models
from tests.support.commands import ROOT, mlcc, mlcc_json, normal

slow = pytest.mark.slow
MODELS = {"cnn": uneven_models.cnn, "transformer": uneven_models.transformer, "experts": uneven_models.experts}
SPLITS = "data", "tensor", "pipeline"
SCRIPTS = Path(sysconfig.get_path("scripts"))


def build(folder, model, *flags, target="cpu"):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "m.onnx")
    mlcc("compile", folder / "m.onnx", "-t", target, "-o", folder / "build", *flags)
    return folder / "m.onnx", folder / "build"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return build(tmp_path_factory.mktemp("pair"), uneven_models.experts(), "--devices", 2, "--split", "tensor")


def mpiexec(*arguments, **environment):
    command = [SCRIPTS / "mpiexec", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=60, check=False, env=os.environ | environment
    )


def ranks_running():
    """Those of this process."""
    children = subprocess.run(["ps", "-eo", "pid=,ppid=,stat=,args="], capture_output=True, text=True, check=True)
    rows = [line.split(maxsplit=3) for line in children.stdout.splitlines()]
    family = {str(os.getpid())}
    for _ in range(3):  # mpiexec, its proxy, and the ranks.
        family |= {pid for pid, parent, *_ in rows if parent in family}
    return [
        int(pid) for pid, _, _, line in rows if pid in family and line.startswith(f"{sys.executable} -m mlcc.runtime")
    ]


def test_verify_starts_the_ranks_and_each_holds_its_share(pair):
    assert "passed" in mlcc("verify", *pair).stdout
    manifest, whole = mlcc_json("inspect", pair[1]), mlcc_json("inspect", pair[0], "-t", "cpu")
    assert [x["memory"]["weights_bytes"] <= 0.6 * whole["memory"]["weights_bytes"] for x in manifest["ranks"]] == [1, 1]
    assert "2 devices, split by tensor" in mlcc("inspect", pair[1]).stdout
    assert not ranks_running()


@slow
@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", MODELS)
def test_each_split_verifies(tmp_path, name, split, devices):
    sizes = ["--dim", "batch=1:5:7"] * (name == "cnn")
    assert (
        "passed"
        in mlcc("verify", *build(tmp_path, MODELS[name](), "--devices", devices, "--split", split, *sizes)).stdout
    )


@slow
@pytest.mark.parametrize(
    "flags", [("--split", "tensor", "--memory", "24KiB"), ("--split", "pipeline", "--precision", "fp16")]
)
def test_emulated_gpus(tmp_path, flags):
    paths = build(tmp_path, uneven_models.transformer(), "--devices", 2, *flags, target="sm_90")
    assert "emulator" in mlcc("verify", *paths, "--emulate").stdout


@slow
@pytest.mark.parametrize(
    ("style", "split"),
    [("concat", "tensor"), ("concat", "pipeline"), ("concat", "data"), ("merged", "tensor"), ("static", "tensor")],
)
def test_a_sharded_decoder_generates(tmp_path, style, split):
    model = language_models.language_model(style)
    dims = [
        f"--dim={name}={':'.join(map(str, x))}"
        for name, x in language_models.DIMS.items()
        if "past" not in name or style != "static"
    ]
    paths = build(tmp_path, model, "--devices", 2, "--split", split, "--state", language_models.STATE, *dims)
    prompts = [[5, 9, 2, 7, 1], [3, 4]]
    with package.load(paths[1]) as loaded, Batch(loaded) as batch:
        assert [x.tokens for x in batch.complete(prompts, 6)] == [language_models.greedy(model, x, 6) for x in prompts]
    if style == "concat":
        assert "passed" in mlcc("verify", *paths).stdout  # It writes and reads the whole state.


@slow
@pytest.mark.parametrize("split", SPLITS)
def test_training_follows_one_device(tmp_path, split):
    onnx.save(uneven_models.cnn(), path := tmp_path / "m.onnx")
    data = {"x": normal(9, 3, 9, 9), "labels": np.arange(9) % 7}

    def trained(**flags):
        with package.Trainer(path, data, batch=9, rate=0.01, clip=1, **flags) as trainer:
            return [trainer.step(data) for _ in range(8)], trainer.weights()

    (losses, weights), (expected, expected_weights) = trained(devices=2, split=split), trained()
    np.testing.assert_allclose(losses, expected, 1e-4)
    for name, array in expected_weights.items():
        np.testing.assert_allclose(weights[name], array, atol=1e-4)


@slow
def test_refit(pair, tmp_path):
    model = uneven_models.experts()
    for tensor in model.graph.initializer[:3]:
        tensor.CopyFrom(onnx.numpy_helper.from_array(normal(*tensor.dims, seed=9), tensor.name))
    onnx.save(model, tmp_path / "new.onnx")
    mlcc("refit", pair[1], tmp_path / "new.onnx", "-o", tmp_path / "refitted")
    assert "passed" in mlcc("verify", tmp_path / "new.onnx", tmp_path / "refitted").stdout


# ---- Under the user's own mpiexec ----


@slow
def test_each_process_is_one_rank(pair):
    result = mpiexec("-n", 2, SCRIPTS / "mlcc", "verify", *pair)
    assert (result.returncode, result.stdout.count("passed")) == (0, 1), result.stderr


@slow
def test_the_wrong_number_of_ranks(pair):
    result = mpiexec("-n", 3, SCRIPTS / "mlcc", "run", pair[1])
    assert (result.returncode, result.stderr.count("the model is for 2 ranks")) == (2, 3)


@slow
def test_ranks_of_different_builds(pair, tmp_path):
    _, other = build(tmp_path, uneven_models.experts(), "--devices", 2, "--split", "data")
    result = mpiexec("-n", 1, SCRIPTS / "mlcc", "run", pair[1], ":", "-n", 1, SCRIPTS / "mlcc", "run", other)
    assert (result.returncode, result.stderr.count("has another build")) == (3, 2)


@slow
def test_a_rank_that_never_comes_ends_the_job(pair):
    script = "import sys, time, mlcc; model = mlcc.load(sys.argv[1]); time.sleep(50)"
    result = mpiexec(
        "-n", 1, SCRIPTS / "mlcc", "run", pair[1], ":", "-n", 1, sys.executable, "-c", script, pair[1], MLCC_TIMEOUT="3"
    )
    assert result.returncode
    assert "has waited for 3 seconds" in result.stderr


@slow
def test_the_c_sample(pair, tmp_path):
    sample, library = ROOT / "samples" / "sharded", pair[1]
    environment = os.environ | {"PATH": f"{SCRIPTS}:{os.environ['PATH']}"}
    subprocess.run(
        ["make", "-C", sample, f"MODEL={pair[0]}", f"BUILD={tmp_path}", "DEVICES=2"], check=True, env=environment
    )
    result = mpiexec("-n", 2, tmp_path / "run")
    with package.load(library) as model:
        (expected,) = model.run(None, {"x": (np.arange(13 * 16, dtype=np.float32) % 7 / 7).reshape(13, 16)})
    assert json.loads(result.stdout) == pytest.approx(expected.ravel()[:8].tolist(), abs=1e-5)


# ---- Faults among the ranks that mlcc has started ----


@pytest.mark.parametrize(("fault", "words"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "2 seconds")])
def test_a_rank_that_dies_or_hangs(pair, monkeypatch, fault, words):
    monkeypatch.setenv("MLCC_TIMEOUT", "2")
    feeds = {"x": normal(13, 16)}
    with package.load(pair[1]) as model:
        model.run(None, feeds)
        ranks = ranks_running()
        os.kill(ranks[1], fault)
        for _ in range(2):
            with pytest.raises(DeviceError, match=words):
                model.run(None, feeds)

    deadline = time.monotonic() + 10
    while any(Path(f"/proc/{pid}/exe").exists() for pid in ranks):
        assert time.monotonic() < deadline
