"""The gradients of whole models, against PyTorch's in float64."""

import numpy as np
import pytest

import mlcc
from mlcc.importer import describe
from mlcc.runtime import has_gpu

pytestmark = pytest.mark.models

SMALL = ["unet", "recurrent", "video", "experts", "dit", "llama_tiny_decode"]


@pytest.mark.parametrize(
    ("name", "target"), [*((x, "cpu") for x in (*SMALL, "resnet50_b1", "bert_b1")), *((x, "sm_90") for x in SMALL)]
)
def test_gradients(name, target, tmp_path):
    import torch

    from benchmarks import training, zoo

    model, inputs = zoo.build(name)
    if name == "resnet50_b1":
        # Of its millions of ReLUs, a few lie within float32's rounding of 0. Each moves all earlier gradients by about
        # 1e-3, in PyTorch's own float32 too, and would hide a real fault of that size.
        for layer in list(model.modules()):
            if isinstance(getattr(layer, "activation", None), torch.nn.ReLU):
                layer.activation = torch.nn.SiLU()
    training.export(model, inputs, tmp_path / "model.onnx")
    wide = [x.double() if x.is_floating_point() else x for x in inputs.values()]
    result = model.double().requires_grad_()(*wide)
    result = result[0] if isinstance(result, tuple) else result
    seed = torch.randn(result.shape)
    result.backward(seed.double())
    expected = {key: x.grad.numpy() for key, x in model.named_parameters() if x.grad is not None}

    output = next(iter(describe(tmp_path / "model.onnx").outputs))
    folder = mlcc.compile(tmp_path / "model.onnx", target, tmp_path / "build", "fp32", level=1, gradient_of=output)
    feeds = {key: x.numpy() for key, x in {**inputs, f"{output}.grad": seed}.items()}
    with mlcc.load(folder, emulate=not has_gpu()) as loaded:
        found = loaded.run([f"{key}.grad" for key in expected], feeds)

    # Some gradients, such as a key bias's, are 0 but for rounding.
    typical = np.median([np.linalg.norm(x) for x in expected.values()])
    for key, gradient in zip(expected, found, strict=True):
        assert np.linalg.norm(gradient - expected[key]) < 1e-3 * max(np.linalg.norm(expected[key]), typical), key


@pytest.mark.parametrize("name", ["cnn", "encoder"])
def test_twenty_steps_of_adamw_follow_pytorch(name, tmp_path):
    import torch
    import transformers as hf

    from benchmarks import training, zoo

    torch.manual_seed(0)
    if name == "cnn":
        config = hf.ResNetConfig(
            embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2], num_labels=10, hidden_act="silu"
        )
        model, inputs = zoo.wrap(hf.ResNetForImageClassification(config), pixel_values=torch.randn(8, 3, 32, 32))
    else:
        sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
        config = hf.BertConfig(
            vocab_size=200, **sizes, num_labels=10, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        model, inputs = zoo.wrap(hf.BertForSequenceClassification(config), input_ids=torch.randint(1, 200, (8, 40)))
    training.export(model.train(), inputs, tmp_path / "model.onnx")

    labels = torch.randint(10, (8,))
    step = training.pytorch_step(model, inputs, labels, compiled=False, rate=1e-3)
    batch = {key: x.numpy() for key, x in {**inputs, "labels": labels}.items()}
    with mlcc.Trainer(tmp_path / "model.onnx", batch, batch=8, rate=1e-3) as trainer:
        found, expected = np.transpose([(trainer.step(batch), step()) for _ in range(20)])
    np.testing.assert_allclose(found, expected, 1e-3)
    assert found[-1] < 0.8 * found[0]
