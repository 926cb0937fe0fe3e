"""Exports a Hugging Face language model with its key-value cache, for `mlcc generate`.

    python samples/export_decoder.py build/smollm2 [--model HuggingFaceTB/SmolLM2-135M-Instruct]

It writes model.onnx and the tokenizer's files, and needs the `models` extra. Names follow Optimum's convention.
"""

import argparse
from pathlib import Path

import torch
import transformers


class Step(torch.nn.Module):
    """Reads some new tokens, and gives the logits after the last one and the longer cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return result.logits, *flatten(result.past_key_values)


def flatten(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def export(model, path):
    rows, new, old = 2, 3, 5  # The exporter would take sizes of 0 and 1 as fixed.
    ids = torch.ones(rows, old + new, dtype=torch.int64)
    past = [tensor.contiguous() for tensor in flatten(model(ids[:, :old], use_cache=True).past_key_values)]
    slots = [f"{layer}.{kind}" for layer in range(len(past) // 2) for kind in ("key", "value")]
    tokens, mask = ({0: "batch_size", 1: length} for length in ("sequence_length", "total_sequence_length"))
    torch.onnx.export(
        Step(model).eval(),
        (ids[:, old:].clone(), ids.clone(), torch.arange(old, old + new).repeat(rows, 1), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=[tokens, mask, tokens, [{0: "batch_size", 2: "past_sequence_length"} for _ in slots]],
        dynamo=True,
        verbose=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Export a language model with its key-value cache.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    transformers.AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.folder)
    pretrained.generation_config.save_pretrained(arguments.folder)  # It names the end tokens.
    with torch.no_grad():
        export(pretrained, arguments.folder / "model.onnx")
