"""Real models under `--memory` and over several devices."""

import numpy as np
import pytest

import mlcc as package
from tests.models.test_generation import PROMPTS, pytorch
from tests.models.test_models import models_folder
from tests.support.commands import mlcc, mlcc_json
from tests.support.language_models import STATE

pytestmark = pytest.mark.models


@pytest.fixture
def smollm2(request):
    return models_folder(request.config) / "smollm2_cache"


def verify_in_two_fifths(model, folder, *flags):
    weights_bytes = mlcc_json("inspect", model, *flags)["memory"]["weights_bytes"]
    mlcc("compile", model, "-o", folder, *flags, "--memory", budget := weights_bytes * 2 // 5)
    memory = mlcc_json("inspect", folder)["memory"]
    assert memory["weights_bytes"] + memory["arena_bytes"] <= budget < memory["host_bytes"]
    assert "passed" in mlcc("verify", model, folder).stdout


def test_bert_in_two_fifths_of_its_weights(tmp_path):
    from benchmarks import zoo

    zoo.export("bert_b1", tmp_path)
    verify_in_two_fifths(tmp_path / "model.onnx", tmp_path / "build")


def test_smollm2_in_two_fifths_of_its_weights(smollm2, tmp_path):
    sizes = "--dim=sequence_length=1:1:16", "--dim=past_sequence_length=0:8:64"
    verify_in_two_fifths(smollm2 / "model.onnx", tmp_path, f"--state={STATE}", "--precision=fp32", *sizes)


@pytest.mark.parametrize(("split", "devices"), [("tensor", 2), ("tensor", 4), ("pipeline", 2)])
def test_sharded_smollm2_gives_pytorch_s_tokens(smollm2, tmp_path, split, devices):
    package.compile(smollm2 / "model.onnx", "cpu", tmp_path, state=STATE, devices=devices, split=split)
    generated = mlcc_json("generate", tmp_path, PROMPTS[0], "--tokenizer", smollm2, "--tokens=16")
    assert generated["tokens"] == pytorch(PROMPTS[0], 16)[1]


def test_resnet50_trains_in_two_fifths_of_its_arena(tmp_path):
    import torch

    from benchmarks import training

    module, inputs = training.resnet50()
    inputs = {name: torch.randn(32, *x.shape[1:]) for name, x in inputs.items()}
    training.export(module.train(), inputs, tmp_path / "model.onnx")
    batch = {"labels": np.arange(32), **{name: x.numpy() for name, x in inputs.items()}}

    def step(**flags):
        with package.Trainer(tmp_path / "model.onnx", batch, batch=32, **flags) as trainer:
            trainer.step(batch)
            return trainer.manifest, trainer.state()

    plain, expected = step()
    fitted, found = step(memory=plain["memory"]["arena_bytes"] * 2 // 5)
    assert fitted["flops"] <= 1.35 * plain["flops"]
    assert all(np.array_equal(found[name], array) for name, array in expected.items())  # The moments are gradients.
