"""Transcribes a WAV file with Whisper. The encoder runs once for each 30 seconds, and the decoder keeps its keys.

python samples/export_whisper.py build/whisper
python samples/transcribe.py build/whisper speech.wav
"""

import argparse
from pathlib import Path

import numpy as np
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly

import mlcc
from mlcc.generation import Batch
from mlcc.runtime import has_gpu

MOST_TOKENS = 448  # Whisper has no more positions.


def read_sound(path, sample_rate):
    """One channel, from -1 to 1."""
    own_rate, samples = wavfile.read(path)
    sound = samples.astype(np.float32)
    if np.issubdtype(samples.dtype, np.integer):
        limits = np.iinfo(samples.dtype)
        sound = 2 * (sound - limits.min) / (limits.max - limits.min + 1) - 1
    return resample_poly(sound.mean(axis=1) if sound.ndim > 1 else sound, sample_rate, own_rate)


def load(folder, name, target, **flags):
    return mlcc.load(mlcc.compile(folder / f"{name}.onnx", target, folder / name, **flags), emulate=not has_gpu())


def transcribe(sound, encoder, decoder, processor):
    """Yields the text of each clip."""
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    names = [output.name for output in encoder.get_outputs()]
    with Batch(decoder, end_tokens=[tokenizer.eos_token_id]) as batch:
        for start in range(0, len(sound), extractor.n_samples):
            clip = sound[start : start + extractor.n_samples]
            features = extractor(clip, sampling_rate=extractor.sampling_rate, return_tensors="np").input_features
            heard = dict(zip(names, encoder.run(names, {"input_features": features}), strict=True))

            sequence = batch.add(tokenizer.prefix_tokens, state=heard)
            while batch.running:
                batch.step()
            yield tokenizer.decode(sequence.tokens, skip_special_tokens=True).strip()


def main():
    parser = argparse.ArgumentParser(description="Transcribe a WAV file with Whisper.")
    parser.add_argument("folder", type=Path, help="what export_whisper.py wrote")
    parser.add_argument("wav", type=Path)
    parser.add_argument("--language", default="en")
    parser.add_argument("--target", default="native" if has_gpu() else "cpu")
    arguments = parser.parse_args()

    folder, target = arguments.folder, arguments.target
    try:
        processor = transformers.WhisperProcessor.from_pretrained(folder.resolve(strict=True))
        processor.tokenizer.set_prefix_tokens(arguments.language, "transcribe", predict_timestamps=False)
        sound = read_sound(arguments.wav, processor.feature_extractor.sampling_rate)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    sizes = {"sequence_length": (1, 1, 8), "past_sequence_length": (0, 64, MOST_TOKENS - 8)}
    with (
        load(folder, "encoder", target) as encoder,
        load(folder, "decoder", target, state="past_key_values.*=present.*", dims=sizes) as decoder,
    ):
        for text in transcribe(sound, encoder, decoder, processor):
            print(text)


if __name__ == "__main__":
    main()
