"""Measures quantised models on this machine's CPU: their quality on real data, and their speed beside onnxruntime.

    python -m benchmarks.quantised [images] [text] [speed] [--folder FOLDER]

It updates those parts of data/cpu/quantised.json. The photographs are scikit-image's and scikit-learn's, and the text
is Python's language reference. Models are calibrated on one part of either, and judged on another.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import skimage
import sklearn.datasets
import transformers
from onnxruntime import quantization
from scipy.special import log_softmax, softmax

import mlcc
from benchmarks.cpu import ROOT, open_onnxruntime, race
from benchmarks.cpu_tables import DATA
from mlcc.runtime.cpu import find_cpu

Row = dict[str, Any]

CALIBRATED_PHOTOGRAPHS = [
    "astronaut",
    "rocket",
    "hubble_deep_field",
    "camera",
    "gravel",
    "immunohistochemistry",
    "china",
]
JUDGED_PHOTOGRAPHS = ["chelsea", "coffee", "coins", "grass", "moon", "retina", "stereo_motorcycle", "flower"]
CALIBRATED_CROPS, JUDGED_CROPS = 64, 1000
TOKENS, CALIBRATED_TEXTS, JUDGED_TEXTS = 256, 16, 24
THREADS = len(os.sched_getaffinity(0))

# Each is a format, whether it is calibrated, and a method.
IMAGE_CASES = [*(("int8", True, method) for method in ("minmax", "percentile", "entropy", "mse")), ("fp8", True, "mse")]
TEXT_CASES = [
    ("w8", False, "minmax"), ("w4", False, "minmax"), ("w4", True, "mse"), ("kmeans4", False, "minmax"),
    ("kmeans4", True, "mse"), ("int8", True, "mse"), ("fp8", True, "mse"),
]  # fmt: skip


def exported(folder: Path, name: str) -> Path:
    if not (folder / name / "inputs.npz").exists():
        subprocess.run([sys.executable, ROOT / "tests" / "models" / "export.py", folder, name], check=True)
    return folder / name / "model.onnx"


def loaded(model: Path, feeds: dict[str, Any], name: str = "cpu") -> Any:
    shapes = {key: array.shape for key, array in feeds.items()}
    return mlcc.load(mlcc.compile(model, "cpu", model.parent / name, shapes=shapes))


def variants(model: Path, samples: dict[str, Any], cases: list[tuple[str, bool, str]]) -> Iterator[tuple[Row, Path]]:
    """The float model, and then each case's."""
    np.savez(data := model.with_name("calibration.npz"), **samples)
    yield {"format": "float32", "mb": sum(x.stat().st_size for x in model.parent.glob("model.onnx*")) / 1e6}, model
    for format, calibrated, method in cases:
        path = model.parent / f"{format}-{method}" / "model.onnx"
        report = mlcc.quantize(model, path, format, calibration=data if calibrated else None, method=method)
        yield {"format": format, "calibrated": calibrated, "method": method, "mb": report.bytes_after / 1e6}, path


def photograph(name: str) -> Any:
    if not hasattr(skimage.data, name):
        return sklearn.datasets.load_sample_image(f"{name}.jpg")
    image = getattr(skimage.data, name)()
    image = image[0] if isinstance(image, tuple) else image
    return skimage.color.gray2rgb(image) if image.ndim == 2 else image


def crops(names: list[str], count: int) -> Any:
    """Random squares of at least half the shorter side, as ResNet takes them."""
    random, photographs, found = np.random.default_rng(0), list(map(photograph, names)), []
    for number in range(count):
        image = photographs[number % len(photographs)]
        side = int(min(image.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(extent - side + 1) for extent in image.shape[:2])
        square = skimage.transform.resize(image[top : top + side, left : left + side], (224, 224), anti_aliasing=False)
        found.append(((square - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1).astype(np.float32))
    return np.stack(found)[:, None]


def calibration_images() -> dict[str, Any]:
    return {"pixel_values": crops(CALIBRATED_PHOTOGRAPHS, CALIBRATED_CROPS)}


def judge_images(folder: Path) -> Iterator[Row]:
    images, expected = crops(JUDGED_PHOTOGRAPHS, JUDGED_CROPS), None
    for row, path in variants(exported(folder, "resnet50_ts"), calibration_images(), IMAGE_CASES):
        model = loaded(path, {"pixel_values": images[0]})
        logits = np.concatenate([model.run(None, {"pixel_values": image})[0] for image in images])
        expected = logits if expected is None else expected
        agrees, is_sure = logits.argmax(1) == expected.argmax(1), softmax(expected, 1).max(1) > 0.5
        yield row | {
            "agreement": agrees.mean(),
            "sure": int(is_sure.sum()),
            "agreement_if_sure": agrees[is_sure].mean(),
        }


def judge_text(folder: Path) -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = np.array(tokenizer("\n".join(dict.fromkeys(topics.values())))["input_ids"])
    texts = tokens[: len(tokens) // TOKENS * TOKENS].reshape(-1, 1, TOKENS)
    first, second = np.array_split(texts, 2)
    calibrated, judged = first[:: len(first) // CALIBRATED_TEXTS], second[:: len(second) // JUDGED_TEXTS]

    def feeds(ids: Any) -> dict[str, Any]:
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    for row, path in variants(exported(folder, "smollm2_dy"), feeds(calibrated[:CALIBRATED_TEXTS]), TEXT_CASES):
        model, losses = loaded(path, feeds(judged[0])), []
        for ids in judged[:JUDGED_TEXTS]:
            predicted = log_softmax(model.run(None, feeds(ids))[0][0, :-1], 1)
            losses.append(-predicted[np.arange(TOKENS - 1), ids[0, 1:]].mean())
        token = feeds(judged[0][:, :1].copy())
        token_us = statistics.median(loaded(path, token, "token").benchmark(token))
        yield row | {"perplexity": float(np.exp(np.mean(losses))), "token_ms": token_us / 1e3}


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, samples: dict[str, Any]) -> None:
        self._rows = ({name: row} for name, rows in samples.items() for row in rows[:8])

    def get_next(self) -> dict[str, Any] | None:
        return next(self._rows, None)


def time_files(folder: Path) -> Iterator[Row]:
    """onnxruntime's own files, in the forms that it runs fastest on x86 and in its default one."""
    resnet, samples = exported(folder, "resnet50_ts"), calibration_images()
    image = {"pixel_values": samples["pixel_values"][0]}
    forms = {"QDQ": quantization.QuantType.QInt8, "QOperator": quantization.QuantType.QUInt8}
    for form, activations in forms.items():
        (path := resnet.parent / form / "model.onnx").parent.mkdir(exist_ok=True)
        settings = {"per_channel": True, "reduce_range": True, "activation_type": activations}
        quantization.quantize_static(resnet, path, _Batches(samples), quantization.QuantFormat[form], **settings)
        yield {"model": f"ResNet-50, {form}"} | _timed(path, resnet, image)

    for length in (16, 128):
        ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        timed = _timed(exported(folder, "minilm_int8"), exported(folder, "minilm"), feeds)
        yield {"model": f"MiniLM, dynamic, {length} tokens"} | timed


def _timed(path: Path, original: Path, feeds: dict[str, Any]) -> Row:
    model, wide = loaded(path, feeds), loaded(original, feeds)
    np.savez(inputs := path.with_name("timed.npz"), **feeds)
    subprocess.run([sys.executable, "-m", "mlcc", "verify", path, path.parent / "cpu", "--inputs", inputs], check=True)
    engines = {
        "mlcc": lambda: model.run(None, feeds),
        "onnxruntime": open_onnxruntime(path.parent, feeds, THREADS),
        "float32": lambda: wide.run(None, feeds),
    }
    return {"ms": race(engines, 5, 0.5)}


PARTS = {"images": judge_images, "text": judge_text, "speed": time_files}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the quality and the speed of quantised models on this CPU.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default=Path("build", "models"))
    options = parser.parse_args()

    path = DATA / "quantised.json"
    results = json.loads(path.read_bytes()) if path.exists() else {"format": 1}
    for part in options.parts or PARTS:
        results[part] = {"processor": find_cpu().name, "threads": THREADS, "rows": []}
        for row in PARTS[part](options.folder):
            print(row, flush=True)
            results[part]["rows"].append(row)
        path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
