"""Exports a Hugging Face language model with its key-value cache, for generate_text.py.

    python samples/export_decoder.py build/smollm2 [--model HuggingFaceTB/SmolLM2-135M-Instruct]

It writes model.onnx and tokenizer.json, and needs the `models` extra. Names follow Optimum's convention.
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
        result = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True, logits_to_keep=1)
        return result.logits, *(
            tensor for layer in result.past_key_values.layers for tensor in (layer.keys, layer.values)
        )


def export(model, path):
    config, new, old = model.config, 3, 5  # The exporter would take sizes of 0 and 1 as fixed.
    slots = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, old, config.head_dim) for _ in slots]
    ids, positions = torch.ones(1, new, dtype=torch.int64), torch.arange(old, old + new)[None]
    sequence = {1: "sequence_length"}
    torch.onnx.export(
        Step(model).eval(),
        (ids, torch.ones(1, old + new, dtype=torch.int64), positions, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{slot}" for slot in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=[sequence, {1: "total_sequence_length"}, sequence, [{2: "past_sequence_length"} for _ in slots]],
        dynamo=True,
        verbose=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Export a language model with its key-value cache.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    transformers.AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.folder)
    with torch.no_grad():
        pretrained = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        export(pretrained, arguments.folder / "model.onnx")
