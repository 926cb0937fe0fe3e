"""Pretrained decoders with state, against PyTorch's own generation."""

import subprocess
import sys
from functools import cache

import pytest

import mlcc as package
from mlcc.generation import Batch
from mlcc.runtime import has_gpu
from tests.models.test_models import models_folder
from tests.support.commands import ROOT, mlcc_json
from tests.support.language_models import STATE

pytestmark = pytest.mark.models

PROMPTS = ["The capital of France is", "Hello", "Here is a list of the first few prime numbers, in order: 2, 3, 5,"]


@cache
def pytorch(prompt, count):
    """The prompt's tokens, and the greedy ones after it."""
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count, eos_token_id=None)
    return ids, tokens[0, len(ids) :].tolist()


@pytest.fixture
def smollm2(request):
    return models_folder(request.config) / "smollm2_cache"


@pytest.mark.parametrize(("target", "precision", "count"), [("cpu", "fp32", 32), ("sm_90", "fp16", 6)])
def test_unequal_prompts_in_a_batch_give_pytorch_s_tokens(smollm2, tmp_path, target, precision, count):
    dims = {"batch_size": (1, 1, 2), "sequence_length": (1, 1, 16)}
    package.compile(smollm2 / "model.onnx", target, tmp_path, precision, state=STATE, dims=dims)
    prompts, expected = zip(*(pytorch(prompt, count) for prompt in PROMPTS), strict=True)
    with package.load(tmp_path, emulate=not has_gpu()) as model, Batch(model) as batch:
        assert tuple(sequence.tokens for sequence in batch.complete(prompts, count)) == expected


def test_one_token_costs_what_a_dedicated_build_does(smollm2, tmp_path):
    flags = smollm2 / "model.onnx", "--precision=fp16", f"--state={STATE}"
    package.compile(flags[0], "sm_90", tmp_path, "fp16", state=STATE)
    both, dedicated = mlcc_json("inspect", tmp_path), mlcc_json("inspect", *flags, "--dim=sequence_length=1")
    assert both["launches"] <= dedicated["launches"]
    assert both["memory"]["weights_bytes"] <= 283e6
    assert {kernel["spill_bytes"] for kernel in both["kernels"]} == {0}

    generated = mlcc_json("generate", tmp_path, PROMPTS[0], "--tokenizer", smollm2, "--tokens=6")
    assert generated["tokens"] == pytorch(PROMPTS[0], 6)[1]


def test_whisper_hears_what_pytorch_does(request, tmp_path):
    import transformers

    from samples.transcribe import read_sound

    def sample(name, *arguments):
        command = [sys.executable, ROOT / "samples" / name, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    sample("speak.py", "həlˈoʊ wˈɜːld.", tmp_path / "speech.wav", "--seed=1", "--output", tmp_path / "voice")  # noqa: RUF001
    text = sample("transcribe.py", models_folder(request.config) / "whisper_cache", tmp_path / "speech.wav")

    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    sound = processor(read_sound(tmp_path / "speech.wav", 16000), sampling_rate=16000, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    (expected,) = processor.batch_decode(model.generate(sound.input_features, language="en"), skip_special_tokens=True)
    assert "world" in text.lower() and text.strip() == expected.strip()
