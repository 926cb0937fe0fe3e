"""Times a step of AdamW beside PyTorch's, on this machine's CPU or, for `make hardware`, on its GPU.

    python -m benchmarks.training [MODEL ...] [--compile] [--json FILE]

Both start from the same weights and take turns on one batch, and their losses must agree. Each one's best step counts.
Batch norms use the batch's statistics. There is no dropout, since no two generators would agree.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import mlcc
from benchmarks import zoo
from mlcc.runtime.cpu import find_cpu

_BATCH, _RATE, _MOST_DRIFT = 8, 1e-5, 2e-2


def resnet50() -> zoo.Case:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return zoo.wrap(model, pixel_values=torch.randn(_BATCH, 3, 224, 224))


def bert() -> zoo.Case:
    config = hf.BertConfig(num_labels=1000, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = zoo.as_if_trained(hf.BertForSequenceClassification(config))
    return zoo.wrap(model, input_ids=torch.randint(30000, (_BATCH, 128)))


MODELS = {"resnet50": resnet50, "bert": bert}


def export(model: nn.Module, inputs: dict[str, Tensor], path: Path) -> None:
    """Unoptimised, so that no parameter is folded into another."""
    path.parent.mkdir(parents=True, exist_ok=True)
    arguments, names = tuple(inputs.values()), list(inputs)
    torch.onnx.export(copy.deepcopy(model), arguments, path, input_names=names, optimize=False, verbose=False)
    if model.training:  # The exporter writes every batch norm for inference.
        proto = onnx.load(path, load_external_data=False)
        for node in (node for node in proto.graph.node if node.op_type == "BatchNormalization"):
            next(attribute for attribute in node.attribute if attribute.name == "training_mode").i = 1
            node.output.extend(f"{node.output[0]}.{name}" for name in ("mean", "variance"))
        onnx.save(proto, path)


def pytorch_step(
    model: nn.Module,
    inputs: dict[str, Tensor],
    labels: Tensor,
    compiled: bool,
    rate: float = _RATE,
    device: str = "cpu",
) -> Callable[[], float]:
    """As with mlcc, each step takes its batch from the host and brings its loss back."""
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    forward = torch.compile(model) if compiled else model

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(*(x.to(device) for x in inputs.values())), labels.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def measure(name: str, folder: Path, steps: int, with_compile: bool, target: str = "cpu") -> dict[str, float]:
    """The milliseconds of each engine. On a GPU both multiply tf32."""
    device = "cpu" if target == "cpu" else "cuda"
    torch.set_float32_matmul_precision("highest" if target == "cpu" else "high")
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    labels, path = torch.randint(1000, (_BATCH,)), folder / name / "model.onnx"
    if not path.exists():
        export(model.train(), inputs, path)
    batch = {key: value.numpy() for key, value in {**inputs, "labels": labels}.items()}

    with mlcc.Trainer(path, batch, target, batch=_BATCH, rate=_RATE) as trainer:
        peer = partial(pytorch_step, model.train(), inputs, labels, device=device)
        engines = {"mlcc": lambda: trainer.step(batch), "eager": peer(compiled=False)}
        engines |= {"torch.compile": peer(compiled=True)} if with_compile else {}
        best = dict.fromkeys(engines, float("inf"))
        for number in range(steps):
            losses = {}
            for engine, step in engines.items():
                start = time.perf_counter()
                losses[engine] = step()
                best[engine] = round(min(best[engine], (time.perf_counter() - start) * 1e3), 1)
            print(name, number, losses, flush=True)
            if max(losses.values()) - min(losses.values()) > _MOST_DRIFT * losses["eager"]:
                raise SystemExit(f"the losses of {name} have parted")
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a training step beside PyTorch's.")
    parser.add_argument("names", nargs="*", metavar="MODEL", default=list(MODELS))
    parser.add_argument("--folder", type=Path, default=Path("build", "training"))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too, which takes minutes")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    times = {name: measure(name, options.folder, options.steps, options.compile) for name in options.names}
    print(times)
    if options.json:
        device = f"{find_cpu().name}, {len(os.sched_getaffinity(0))} threads"
        saved = {"format": 1, "device": device, "torch": torch.__version__, "ms": times}
        options.json.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
