"""`mlcc train` and `Trainer`, against the same steps in NumPy."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import mlcc as package
from mlcc.building import read_model
from mlcc.errors import CheckError
from mlcc.flags import parse_options
from mlcc.training import Trainer, step
from mlcc.training.settings import Settings
from samples import train_digits
from tests.support.commands import mlcc, normal, save_model
from tests.support.execution import load_graph

TAGGER = "m (float[batch, 3, 6] x) => (float[batch, 3, 4] y) { p = MatMul(x, w) s = Add(p, b) y = Softmax(s) }"
WEIGHTS = {"w": normal(6, 4), "b": normal(4)}
DATA = {"x": normal(10, 3, 6, seed=1), "labels": np.random.default_rng(0).integers(-1, 4, (10, 3))}


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "m.onnx", TAGGER, **WEIGHTS)


def by_numpy(steps, optimizer, rate, clip=None):
    weights, losses = {name: array.astype(np.float64) for name, array in WEIGHTS.items()}, []
    first, second = ({name: 0 * array for name, array in weights.items()} for _ in range(2))
    counted = DATA["labels"] >= 0
    x, labels = DATA["x"][counted], DATA["labels"][counted]
    for count in range(1, steps + 1):
        shares = np.exp(x @ weights["w"] + weights["b"])
        shares /= shares.sum(1, keepdims=True)
        losses.append(-np.log(shares[np.arange(len(x)), labels]).mean())
        errors = (shares - np.eye(4)[labels]) / len(x)
        found = {"w": x.T @ errors, "b": errors.sum(0)}
        factor = min(1, clip / np.sqrt(sum((g**2).sum() for g in found.values()))) if clip else 1
        for name, g in found.items():
            if optimizer == "sgd":
                first[name] = 0.9 * first[name] + g * factor
                weights[name] -= rate * first[name]
            else:
                first[name], second[name] = 0.9 * first[name] + 0.1 * g, 0.999 * second[name] + 0.001 * g * g
                change = first[name] / (1 - 0.9**count) / (np.sqrt(second[name] / (1 - 0.999**count)) + 1e-8)
                weights[name] = weights[name] * (1 - rate * 0.01) - rate * change
    return losses, weights


@pytest.mark.parametrize(
    ("settings", "clip", "bound"),
    [
        ({"optimizer": "adam", "batch": 12}, None, 1e-4),
        ({"optimizer": "sgd", "batch": 10, "micro_batch": 4}, 0.5, 1e-4),  # The parts have unequal numbers of labels.
        ({"optimizer": "adam", "batch": 10, "target": "sm_90", "precision": "fp16"}, None, 1e-2),
    ],
)
def test_twenty_steps(model, settings, clip, bound):
    losses, weights = by_numpy(20, settings["optimizer"], 0.05, clip)
    with Trainer(model, DATA, rate=0.05, clip=clip, **settings) as trainer:
        np.testing.assert_allclose([trainer.step(DATA) for _ in losses], losses, bound)
        np.testing.assert_allclose(trainer.weights()["w"], weights["w"], atol=10 * bound)


def test_an_interrupted_run_goes_on_to_the_same_weights(model, tmp_path, monkeypatch):
    np.savez(tmp_path / "d.npz", **DATA)
    command = "train", model, "--data", tmp_path / "d.npz", "--batch", 4, "--epochs", 3, "--wrt", "w", "-o"
    assert "epoch 3 of 3" in mlcc(*command, tmp_path / "whole.onnx", "--keep-build", tmp_path / "step").stderr
    assert "/state/weight/w" in mlcc("inspect", tmp_path / "step").stdout

    def interrupted(trainer, batch, take=Trainer.step):
        loss = take(trainer, batch)
        if trainer.steps == 4:
            raise KeyboardInterrupt
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        mlcc(*command, tmp_path / "parts.onnx", status=130)
    assert "another model, data" in mlcc(*command, tmp_path / "parts.onnx", "--seed", 1, status=2).stderr
    assert "from step 4" in mlcc(*command, tmp_path / "parts.onnx").stderr
    assert (tmp_path / "parts.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))

    trained = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "whole.onnx").graph.initializer}
    assert np.array_equal(trained["b"], WEIGHTS["b"]) and not np.array_equal(trained["w"], WEIGHTS["w"])


def test_a_loss_that_overflows_leaves_the_last_good_state(tmp_path):
    model = save_model(tmp_path / "m.onnx", "m (float[n, 6] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=WEIGHTS["w"])
    data = {"x": normal(8, 6), "labels": normal(8, 4)}
    with pytest.raises(CheckError, match=r"in step \d+"):
        package.train(model, data, tmp_path / "t.onnx", loss="mse", optimizer="sgd", rate=1e4, epochs=50, batch=8)
    assert np.isfinite(np.load(tmp_path / "t.onnx.checkpoint")["weight/w"]).all() and not (tmp_path / "t.onnx").exists()


def test_dropout_and_batch_norm_in_training_mode(tmp_path):
    text = """m (float[n, 4] x) => (float loss) {
        normed, m, v = BatchNormalization<training_mode = 1, momentum = 0.75>(x, gain, shift, mean, variance)
        kept = Dropout(normed, ratio, training)
        squares = Mul(kept, kept)
        loss = ReduceMean<keepdims = 0>(squares)
    }"""
    ones, x = np.ones(4, np.float32), normal(500, 4) * 3 + 1
    stored = {"gain": ones, "shift": 0 * ones, "mean": 0 * ones, "variance": ones}
    model = save_model(tmp_path / "m.onnx", text, ratio=np.float32(0.5), training=np.array(True), **stored)
    with Trainer(model, {"x": x}, loss="loss", batch=500, rate=1e-9) as trainer:
        first = trainer.step({"x": x})
        np.testing.assert_allclose(trainer.weights()["variance"], 0.75 + 0.25 * x.var(0), rtol=1e-4)
        assert first == pytest.approx(2, rel=0.15) and abs(trainer.step({"x": x}) - first) > 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "no array 'labels'"),
        ({"labels": DATA["labels"][:7]}, "10 in 'x', 7 in 'labels'"),
        ({"labels": DATA["labels"] + 1}, "'labels' has a class that the model lacks"),
        ({"labels": DATA["labels"] + 0.5}, "'labels' has values that are not int64"),
        ({"labels": DATA["labels"][:, :2]}, "'labels' does not fit"),
        ({"x": DATA["x"] * np.nan}, "'x' has NaN or infinity, first in row 0"),
        ({"x": DATA["x"][..., :5]}, "'x'"),
    ],
)
def test_bad_data_is_named(model, tmp_path, change, message):
    np.savez(tmp_path / "d.npz", **{name: array for name, array in (DATA | change).items() if array is not None})
    assert message in mlcc("train", model, "--data", tmp_path / "d.npz", "-o", tmp_path / "t.onnx", status=2).stderr


def test_the_sample_learns_the_digits(tmp_path):
    assert train_digits.main(tmp_path) > 0.97


def test_no_kernel_reads_a_weight_that_an_unfinished_one_writes(model):
    """The strict emulator faults at any access before a kernel's wait that an earlier kernel's may race with."""
    options = parse_options("tf32", {"level": 1, "shapes": {"x": (10, 3, 6)}})
    built = step.training_step(
        read_model(model, replace(options, trains=True)), Settings(batch=10, rate=0.05), (10, 3), scales_loss=False
    )
    loaded, program = load_graph(built.graph, level=1, state=(step.STATE_PATTERN,), emulate=True)
    assert not any(buffer.most_bytes == WEIGHTS["w"].nbytes for buffer in program.plan.weights)

    shares = np.full(10, 1 / np.count_nonzero(DATA["labels"] >= 0), np.float32)
    feeds = {
        "x": DATA["x"],
        step.LABELS: DATA["labels"],
        step.SHARES: shares,
        step.RATE: np.array(0.05, np.float32),
        step.IS_LAST: np.array(True),
    }
    with loaded:
        loaded.state.write(built.initial)
        losses = [loaded.run([step.LOSS], feeds)[0] for _ in range(3)]
    np.testing.assert_allclose(losses, by_numpy(3, "adam", 0.05)[0], 1e-2)
