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
