"""Exports Whisper as two models, for transcribe.py.

    python samples/export_whisper.py build/whisper [--model openai/whisper-tiny]

encoder.onnx ends in the keys and values that the decoder's layers attend to, so those are computed once for a clip.
decoder.onnx hands them on unchanged, beside the cache that it appends to. It needs the `models` extra.
"""

import argparse
from pathlib import Path

import torch
import transformers


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.model

    def forward(self, input_features):
        heard = self.model.encoder(input_features).last_hidden_state
        return [
            projection(heard).unflatten(-1, (layer.encoder_attn.num_heads, -1)).transpose(1, 2)
            for layer in self.model.decoder.layers
            for projection in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        ]


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("bias", torch.zeros(model.config.vocab_size))
        self.bias[model.generation_config.suppress_tokens] = -torch.inf

    def forward(self, input_ids, attention_mask, position_ids, past, heard):
        cache = transformers.EncoderDecoderCache(cache_of(past), cache_of(heard))
        hidden = self.model.model.decoder(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            encoder_hidden_states=torch.zeros(1, heard[0].shape[2], self.model.config.d_model),  # The cache stands in.
            past_key_values=cache,
            use_cache=True,
        ).last_hidden_state
        present = [tensor for layer in cache.self_attention_cache.layers for tensor in (layer.keys, layer.values)]
        return self.model.proj_out(hidden[:, -1:]) + self.bias, *present, *(tensor.clone() for tensor in heard)


def cache_of(tensors):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def export(model, folder):
    def names(prefix, *parts):
        layers = range(model.config.decoder_layers)
        return [f"{prefix}.{layer}.{part}.{kind}" for part in parts for layer in layers for kind in ("key", "value")]

    encoder = Encoder(model).eval()
    features = torch.zeros(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    torch.onnx.export(
        encoder,
        (features,),
        folder / "encoder.onnx",
        input_names=["input_features"],
        output_names=names("past_key_values", "encoder"),
        verbose=False,
    )

    new, old = 3, 5  # The exporter would take sizes of 0 and 1 as fixed.
    heard = [tensor.contiguous() for tensor in encoder(features)]
    past = [tensor[:, :, :old].clone() for tensor in heard]
    ids, tokens = torch.ones(1, old + new, dtype=torch.int64), {1: "sequence_length"}
    cache_sizes = [{2: "past_sequence_length"} for _ in past]
    torch.onnx.export(
        Decoder(model).eval(),
        (ids[:, old:].clone(), ids, torch.arange(old, old + new)[None], past, heard),
        folder / "decoder.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *names("past_key_values", "decoder", "encoder")],
        output_names=["logits", *names("present", "decoder", "encoder")],
        dynamic_shapes=[tokens, {1: "total_sequence_length"}, tokens, cache_sizes, [{} for _ in heard]],
        verbose=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Export Whisper's encoder, and its decoder with a cache.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    arguments = parser.parse_args()
    pretrained = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model, dtype=torch.float32)
    transformers.WhisperProcessor.from_pretrained(arguments.model).save_pretrained(arguments.folder)
    with torch.no_grad():
        export(pretrained, arguments.folder)
