"""Generates text greedily from a decoder whose key-value cache grows from length 0.

    python samples/export_decoder.py build/smollm2
    python samples/generate_text.py build/smollm2 "The capital of France is" --tokens 16 --check

One library reads the prompt and then each new token. With no GPU it runs on the emulator.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np

import mlcc
from mlcc.runtime import has_gpu

PAST, PRESENT = "past_key_values", "present"


def compile_decoder(model, output, longest, precision="fp32"):
    """Both lengths stay variable. The usual call, which schedules are chosen for, reads one token."""
    dims = {"sequence_length": (1, 1, longest), "past_sequence_length": (0, longest // 2, longest)}
    folder = mlcc.compile(model, "native" if has_gpu() else "sm_90", output, precision, dims=dims)
    return mlcc.load(folder, emulate=not has_gpu())


def generate(session, prompt):
    """Yields the likeliest next token, for ever. `session` is mlcc's model, or onnxruntime's."""
    inputs = {tensor.name: tensor.shape for tensor in session.get_inputs()}
    cache = {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in inputs.items()
        if name.startswith(PAST)
    }
    outputs = ["logits", *(name.replace(PAST, PRESENT) for name in cache)]
    tokens, seen = list(prompt), 0
    while True:
        feeds = {
            "input_ids": np.array([tokens[seen:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens), dtype=np.int64)[None],
        }
        logits, *present = session.run(outputs, {name: feeds[name] for name in feeds if name in inputs} | cache)
        cache, seen = dict(zip(cache, present, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
        yield tokens[-1]


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Generate text greedily, with a key-value cache.")
    parser.add_argument("folder", type=Path, help="what export_decoder.py wrote")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--output", type=Path, default=Path("build", "decoder"), help="the folder to compile into")
    parser.add_argument("--check", action="store_true", help="fail unless onnxruntime gives the same tokens")
    arguments = parser.parse_args()
    model, tokenizer = arguments.folder / "model.onnx", Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    if not (prompt := tokenizer.encode(arguments.prompt).ids):
        parser.error("the prompt is empty")

    longest = len(prompt) + arguments.tokens
    with compile_decoder(model, arguments.output, longest, arguments.precision) as decoder:
        tokens = list(itertools.islice(generate(decoder, prompt), arguments.tokens))
    print(tokenizer.decode(prompt + tokens))
    if arguments.check:
        import onnxruntime

        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        if tokens != (expected := list(itertools.islice(generate(session, prompt), arguments.tokens))):
            sys.exit(f"onnxruntime gives other tokens: {tokenizer.decode(prompt + expected)}")
        print(f"onnxruntime gives the same {len(tokens)} tokens", file=sys.stderr)


if __name__ == "__main__":
    main()
