"""Times text generation on this machine's CPU: mlcc beside onnxruntime-genai and llama.cpp, at three weight formats.

    python -m benchmarks.generation [FORMAT ...] [--threads N] [--json FILE]

mlcc compiles the very files that onnxruntime-genai's builder writes, and llama.cpp gets the same weights in its own
formats. The engines take turns, and PyTorch judges each one's text. llama.cpp's programs must be on the PATH, and built
for this processor: a package for every x86 has no AVX.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import onnxruntime_genai as genai
import torch
import transformers

import mlcc
from benchmarks.cpu_tables import GENERATION_FORMATS
from benchmarks.gguf_export import write_gguf
from mlcc.description.reading import kernels_of_a_run
from mlcc.generation import Batch
from mlcc.runtime.cpu import find_cpu
from mlcc.targets.cpu.levels import find_level

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 512, 128
GGUF_TYPES = {"fp32": "F32", "int8": "Q8_0", "int4": "Q4_0"}
LEAST_AGREEMENT = {"fp32": 1, "int8": 0.9, "int4": 0.6}  # For mlcc. A peer may be a tenth below it.


@dataclass(frozen=True)
class Turn:
    tokens: list[int]
    prompt_seconds: float  # Up to the first new token.
    later_seconds: float


Engine = Callable[[], Turn]


class Source:
    """The pretrained model, its files for each engine, and the prompt."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.tokenizer = folder, transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @cached_property
    def prompt(self) -> list[int]:
        return list(self.tokenizer.encode(" ".join(topics["execmodel"].split()))[:PROMPT_TOKENS])

    def onnx(self, format: str) -> Path:
        folder = self.folder / format
        if not (folder / "genai_config.json").exists():
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODEL, "-p", format, "-e", "cpu"]
            _run(*builder, "-o", folder, "-c", self.folder / "cache", "--extra_options", "hf_token=false")
        return folder

    def gguf(self, format: str) -> Path:
        path = self.folder / f"{format}.gguf"
        if not path.exists() and format == "fp32":
            write_gguf(self.model, self.onnx(format) / "tokenizer.json", path)
        elif not path.exists():
            _run("llama-quantize", "--pure", self.gguf("fp32"), path, GGUF_TYPES[format])
        return path

    def agreement(self, tokens: list[int]) -> float:
        """The share of the tokens that the float model would also have chosen, after those before them."""
        with torch.no_grad():
            chosen = self.model(torch.tensor([self.prompt + tokens])).logits[0, len(self.prompt) - 1 : -1].argmax(-1)
        return float((chosen == torch.tensor(tokens)).float().mean())


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def _timed(first: Callable[[], object], step: Callable[[], object]) -> tuple[float, float]:
    start = time.perf_counter()
    first()
    middle = time.perf_counter()
    for _ in range(NEW_TOKENS - 1):
        step()
    return middle - start, time.perf_counter() - middle


def open_mlcc(source: Source, format: str, threads: int) -> Engine:
    folder = source.onnx(format)
    mlcc.compile(folder / "model.onnx", "cpu", folder / "cpu", state="past_key_values.*=present.*")
    batch = Batch(mlcc.load(folder / "cpu", threads=threads))

    def generate() -> Turn:
        sequences = []
        times = _timed(lambda: sequences.append(batch.add(source.prompt, NEW_TOKENS)), batch.step)
        return Turn(sequences[0].tokens, *times)

    return generate


def open_genai(source: Source, format: str, threads: int) -> Engine:
    config = genai.Config(str(source.onnx(format)))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model, length = genai.Model(config), PROMPT_TOKENS + NEW_TOKENS
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, max_length=length, min_length=length)

    def generate() -> Turn:
        generator = genai.Generator(model, settings)
        times = _timed(
            lambda: (generator.append_tokens(source.prompt), generator.generate_next_token()),
            generator.generate_next_token,
        )
        return Turn(generator.get_sequence(0)[PROMPT_TOKENS:].tolist(), *times)

    return generate


def open_llama(source: Source, format: str, threads: int, flash_attention: str) -> Engine:
    """Its times are its own, and leave out choosing the tokens."""
    command = [
        "llama-completion", "--model", source.gguf(format), "--prompt", source.tokenizer.decode(source.prompt),
        "--threads", threads, "--predict", NEW_TOKENS, "--ctx-size", 1024, "--flash-attn", flash_attention,
        "--temp", 0, "--ignore-eos", "--no-escape", "--no-conversation", "--no-display-prompt", "--perf",
    ]  # fmt: skip

    def generate() -> Turn:
        result = _run(*command)
        (prompt_ms, read), (later_ms, made) = re.findall(r"eval time = *([\d.]+) ms / *(\d+)", result.stderr)
        if (int(read), int(made)) != (PROMPT_TOKENS, NEW_TOKENS - 1):
            sys.exit(f"llama.cpp read {read} tokens and made {made}")
        return Turn(source.tokenizer.encode(result.stdout.rstrip()), float(prompt_ms) / 1e3, float(later_ms) / 1e3)

    return generate


ENGINES = [
    ("mlcc", open_mlcc),
    ("onnxruntime-genai", open_genai),
    *(("llama.cpp", partial(open_llama, flash_attention=setting)) for setting in ("on", "off")),  # The better counts.
]


def bandwidth(folder: Path, threads: int, megabytes: int) -> float:
    program, source = folder / "bandwidth", Path(__file__).with_name("bandwidth.cpp")
    _run("g++", "-O2", "-std=c++20", "-march=native", "-pthread", source, "-o", program)
    return float(_run(program, threads, megabytes).stdout)


def bytes_per_token(folder: Path, config: transformers.PretrainedConfig) -> int:
    """What mlcc must read: the operands of its products, and the cache at its mean length."""
    kernels = kernels_of_a_run(json.loads((folder / "cpu" / "manifest.json").read_bytes()))
    entry = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    weights = sum(kernel["bytes"] for kernel in kernels if "attention" not in kernel["template"])
    return int(weights + entry * (PROMPT_TOKENS + NEW_TOKENS // 2))


def measure(source: Source, format: str, options: argparse.Namespace) -> dict[str, Any]:
    engines = [(name, open_engine(source, format, options.threads)) for name, open_engine in ENGINES]
    turns: dict[str, list[Turn]] = {name: [] for name, _ in engines}
    for _ in range(options.rounds):
        for name, generate in engines:
            time.sleep(0.2)  # The last engine's threads are still spinning.
            turns[name].append(generate())

    read = bytes_per_token(source.onnx(format), source.model.config)
    row = {"format": format, "bytes_per_token": read, "gb_per_s": bandwidth(source.folder, options.threads, read >> 20)}
    for name, own in turns.items():
        agreement = min(source.agreement(list(tokens)) for tokens in {tuple(turn.tokens) for turn in own})
        if agreement < LEAST_AGREEMENT[format] - 0.1 * (name != "mlcc"):
            sys.exit(f"{name} is wrong at {format}: the float model agrees with {agreement:.0%} of its tokens")
        row[name] = {
            "tokens_per_s": round((NEW_TOKENS - 1) / min(turn.later_seconds for turn in own), 1),
            "prompt_tokens_per_s": round(PROMPT_TOKENS / min(turn.prompt_seconds for turn in own)),
            "agreement": round(agreement, 3),
        }
    print(json.dumps(row))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description="Time text generation beside onnxruntime-genai and llama.cpp.")
    parser.add_argument("formats", nargs="*", default=list(GENERATION_FORMATS), metavar="FORMAT")
    parser.add_argument("--folder", type=Path, default=Path("build", "generation"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="save the results")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    source = Source(options.folder)
    rows = [measure(source, format, options) for format in options.formats]
    if options.json:
        machine = {"processor": find_cpu().name, "target": find_level("cpu").name, "threads": options.threads}
        llama = re.findall(r"version: (.+)", _run("llama-completion", "--version").stderr)[0]
        versions = {"onnxruntime-genai": version("onnxruntime-genai"), "llama.cpp": llama}
        options.json.write_text(
            json.dumps({"format": 1, **machine, "versions": versions, "rows": rows}, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
