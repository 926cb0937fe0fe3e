"""The models that mlcc is measured on, built offline with seeded weights.

    python -m benchmarks.zoo OUTDIR [NAME ...]    writes OUTDIR/NAME/{model.onnx,inputs.npz}

SCOREBOARD models are timed against peers. FAMILIES are small models, one for each
remaining architecture, that must compile and give the right answer.
Needs torch, transformers and onnxscript.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

from samples.export_decoder import export as export_with_cache

Case = tuple[nn.Module, dict[str, Tensor]]


class FirstOutput(nn.Module):
    """Calls a transformers model with named inputs and keeps its main output."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def wrap(model: nn.Module, **inputs: Tensor) -> Case:
    return FirstOutput(model, list(inputs)), inputs


def settle_batch_norms(model: nn.Module, sample: Tensor) -> nn.Module:
    """Gives batch norms real statistics; the defaults would hide a wrong fold.

    A positive shift keeps the random network from amplifying rounding errors.
    """
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.3, 0.6)
            nn.init.uniform_(layer.bias, 0.1, 0.6)
    with torch.no_grad():
        model.train()(sample)
    return model.eval()


def as_if_trained(model: nn.Module) -> nn.Module:
    """A new transformer's biases are 0 and its norms' scales 1, which a compiler would simply drop."""
    for parameter in model.parameters():
        if parameter.dim() == 1 and parameter.min() == parameter.max():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def classifier(model: nn.Module, batch: int) -> Case:
    settle_batch_norms(model, torch.randn(4, 3, 224, 224))
    return wrap(model, pixel_values=torch.randn(batch, 3, 224, 224))


def resnet50(batch: int) -> Case:
    return classifier(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), batch)


def mobilenetv2(batch: int) -> Case:
    config = hf.MobileNetV2Config(num_labels=1000, tf_padding=False)
    return classifier(hf.MobileNetV2ForImageClassification(config), batch)


def vit(batch: int) -> Case:
    model = as_if_trained(hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)))
    return wrap(model, pixel_values=torch.randn(batch, 3, 224, 224))


def bert(batch: int) -> Case:
    mask = torch.ones(batch, 128, dtype=torch.int64)
    mask[:, 120:] = 0
    model = as_if_trained(hf.BertModel(hf.BertConfig(), add_pooling_layer=False))
    return wrap(model, input_ids=torch.randint(30000, (batch, 128)), attention_mask=mask)


def gpt2() -> Case:
    model = as_if_trained(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)))
    return wrap(model, input_ids=torch.randint(50000, (1, 512)))


def csrnet() -> Case:
    """Crowd counting: a VGG front and six dilated convolutions."""
    layers: list[nn.Module] = []
    channels = 3
    front = [(width, 1) for width in (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512)]
    for width, dilation in front + [(width, 2) for width in (512, 512, 512, 256, 128, 64)]:
        if width == 0:
            layers.append(nn.MaxPool2d(2))
            continue
        conv = nn.Conv2d(channels, width, 3, padding=dilation, dilation=dilation)
        nn.init.kaiming_normal_(conv.weight)
        layers += [conv, nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.Conv2d(channels, 1, 1)), {"image": torch.randn(1, 3, 224, 224)}


class DecoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head = width // heads
        self.splits = [width, kv_heads * self.head, kv_heads * self.head]
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, sum(self.splits), bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, past_k: Tensor, past_v: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        def rotate(t: Tensor) -> Tensor:
            low, high = t.chunk(2, -1)
            return t * cos + torch.cat([-high, low], -1) * sin

        parts = self.qkv(self.attention_norm(x)).split(self.splits, -1)
        q, k, v = (part.reshape(1, -1, 1, self.head) for part in parts)
        q, k = rotate(q), rotate(k)
        keys, values = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        mixed = F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
        x = x + self.out(mixed.reshape(1, 1, -1))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed)), k, v


class DecodeStep(nn.Module):
    """One token of a Llama-style model: logits, then each layer's new key and value."""

    def __init__(self, depth: int, vocabulary: int, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(DecoderLayer(width, hidden, heads, kv_heads) for _ in range(depth))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.logits = nn.Linear(width, vocabulary, bias=False)
        half = width // heads // 2
        angles = torch.outer(torch.arange(2048.0), 5e5 ** (-torch.arange(half) / half)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, token: Tensor, position: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        x, cos, sin = self.embedding(token), self.cos[position], self.sin[position]
        new: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            x, k, v = layer(x, cos, sin, past[2 * index], past[2 * index + 1])
            new += [k, v]
        return self.logits(self.norm(x)), *new


def decode(depth: int, vocabulary: int, width: int, hidden: int, heads: int, kv_heads: int, context: int) -> Case:
    inputs = {"token": torch.tensor([[42]]), "position": torch.tensor([context - 1])}
    for index in range(depth):
        for kind in ("key", "value"):
            inputs[f"past_{kind}_{index}"] = torch.randn(1, kv_heads, context - 1, width // heads)
    return DecodeStep(depth, vocabulary, width, hidden, heads, kv_heads), inputs


def export_decoder(folder: Path, config: hf.LlamaConfig, context: int) -> None:
    """As users export one: from transformers, with every size variable and the whole cache as its output."""
    torch.manual_seed(0)
    with torch.no_grad():
        export_with_cache(hf.LlamaForCausalLM(config).eval(), folder / "model.onnx")
    inputs = {"input_ids": torch.tensor([[42]]), "position_ids": torch.tensor([[context - 1]])}
    inputs["attention_mask"] = torch.ones(1, context, dtype=torch.int64)
    for index, kind in product(range(config.num_hidden_layers), ("key", "value")):
        inputs[f"past_key_values.{index}.{kind}"] = torch.randn(
            1, config.num_key_value_heads, context - 1, config.head_dim
        )
    np.savez(folder / "inputs.npz", **{key: value.numpy() for key, value in inputs.items()})


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())

        self.top, self.middle, self.bottom = block(3, 16), block(16, 32), block(32, 32)
        self.merge_middle, self.merge_top = block(64, 32), block(32, 4)
        self.widen = nn.ConvTranspose2d(32, 16, 2, stride=2)

    def forward(self, image: Tensor) -> Tensor:
        top = self.top(image)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.bottom(F.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        merged = self.merge_middle(torch.cat([middle, bottom], 1))
        return self.merge_top(torch.cat([top, self.widen(merged)], 1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(20, 32, 5, padding=2)
        self.lstm = nn.LSTM(32, 48, num_layers=2, bidirectional=True)
        self.gru = nn.GRU(96, 32)

    def forward(self, audio: Tensor) -> Tensor:
        return self.gru(self.lstm(self.conv(audio).relu().permute(2, 0, 1))[0])[0]


class Experts(nn.Module):
    """Routes each token to two of eight experts."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(64, 8)
        self.up = nn.Parameter(torch.randn(8, 64, 128) / 8)
        self.down = nn.Parameter(torch.randn(8, 128, 64) / 11)

    def forward(self, tokens: Tensor) -> Tensor:
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        hidden = F.silu(torch.einsum("td,tkdh->tkh", tokens, self.up[chosen]))
        return (torch.einsum("tkh,tkhd->tkd", hidden, self.down[chosen]) * weights[..., None]).sum(1)


class DiffusionBlock(nn.Module):
    """A DiT block: attention and MLP, modulated by the time step."""

    def __init__(self) -> None:
        super().__init__()
        self.patch = nn.Conv2d(4, 96, 2, stride=2)
        self.modulation = nn.Linear(96, 6 * 96)
        self.attention = nn.MultiheadAttention(96, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(96, 384), nn.GELU("tanh"), nn.Linear(384, 96))

    def forward(self, latent: Tensor, step: Tensor) -> Tensor:
        x = self.patch(latent).flatten(2).transpose(1, 2)
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(F.silu(step))[:, None].chunk(6, -1)
        normed = F.layer_norm(x, (96,)) * (1 + scale1) + shift1
        x = x + gate1 * self.attention(normed, normed, normed)[0]
        return x + gate2 * self.mlp(F.layer_norm(x, (96,)) * (1 + scale2) + shift2)


def video() -> Case:
    model = nn.Sequential(
        nn.Conv3d(3, 16, 3, stride=(1, 2, 2), padding=1), nn.BatchNorm3d(16), nn.ReLU(), nn.MaxPool3d(2),
        nn.Conv3d(16, 32, 3, padding=1, groups=4), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, 10),
    )  # fmt: skip
    clip = torch.randn(2, 3, 8, 32, 32)
    return settle_batch_norms(model, clip), {"clip": clip}


SCOREBOARD: dict[str, Callable[[], Case]] = {
    "resnet50_b1": partial(resnet50, 1),
    "mobilenetv2_b1": partial(mobilenetv2, 1),
    "csrnet_b1": csrnet,
    "bert_b1": partial(bert, 1),
    "vit_b1": partial(vit, 1),
    "gpt2_s512": gpt2,
    "resnet50_b32": partial(resnet50, 32),
    "bert_b32": partial(bert, 32),
    "llama1b_decode": partial(decode, 16, 128256, 2048, 8192, 32, 8, context=512),
}
EXPORTS = {
    "llama1b_export": hf.LlamaConfig(
        num_hidden_layers=16, vocab_size=128256, hidden_size=2048, intermediate_size=8192,
        num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True,
    ),
}  # fmt: skip
FAMILIES: dict[str, Callable[[], Case]] = {
    "unet": lambda: (UNet(), {"image": torch.randn(1, 3, 48, 64)}),
    "recurrent": lambda: (Recurrent(), {"audio": torch.randn(2, 20, 24)}),
    "video": video,
    "experts": lambda: (Experts(), {"tokens": torch.randn(12, 64)}),
    "dit": lambda: (DiffusionBlock(), {"latent": torch.randn(2, 4, 16, 16), "step": torch.randn(2, 96)}),
    "llama_tiny_decode": partial(decode, 2, 1000, 256, 512, 4, 2, context=32),
}


def build(name: str) -> Case:
    torch.manual_seed(0)
    model, inputs = (SCOREBOARD | FAMILIES)[name]()
    return model.eval().requires_grad_(False), inputs


def export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if name in EXPORTS:
        return export_decoder(folder, EXPORTS[name], context=512)
    save(*build(name), folder)


def save(model: nn.Module, inputs: dict[str, Tensor], folder: Path) -> None:
    torch.onnx.export(model, tuple(inputs.values()), folder / "model.onnx", input_names=list(inputs), verbose=False)
    np.savez(folder / "inputs.npz", **{key: value.numpy() for key, value in inputs.items()})


if __name__ == "__main__":
    for chosen_name in sys.argv[2:] or [*SCOREBOARD, *FAMILIES]:
        export(chosen_name, Path(sys.argv[1]) / chosen_name)
