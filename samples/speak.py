"""Speaks a sentence of phonemes into a WAV file, with a Piper voice.

    python samples/speak.py "həlˈoʊ wˈɜːld." hello.wav

The phonemes are IPA, as `espeak-ng -q --ipa "Hello world."` prints them. The model predicts how long each one lasts,
so the length of the sound depends on data. With no GPU it runs on the emulator.
"""  # noqa: RUF002 - IPA marks

import argparse
import json
import unicodedata
import wave
from pathlib import Path

import numpy as np

import mlcc
from mlcc.runtime import has_gpu

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
START, PAUSE, END = "^", "_", "$"
MOST_IDS, MOST_FRAMES = 512, 2048  # A frame is 256 samples, so about 24 seconds.


def download_voice():
    """The model's path. Its settings lie beside it."""
    from huggingface_hub import hf_hub_download

    hf_hub_download(VOICES, f"{VOICE}.json")
    return Path(hf_hub_download(VOICES, VOICE))


def feeds_for(phonemes, settings):
    """Piper puts a pause after each phoneme, and marks both ends."""
    symbols = [*(symbol for phoneme in START + phonemes for symbol in (phoneme, PAUSE)), END]
    ids = [number for symbol in symbols for number in settings["phoneme_id_map"][symbol]]
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}


def write_wav(path, sound, sample_rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, sample_rate, len(sound), "NONE", ""))
        file.writeframes((np.clip(sound, -1, 1) * 32767).astype("<i2").tobytes())


def main():
    parser = argparse.ArgumentParser(description="Speak phonemes into a WAV file, with a Piper voice.")
    parser.add_argument("phonemes", help="in IPA")
    parser.add_argument("wav", type=Path)
    parser.add_argument("--voice", type=Path, help="a single speaker's VOICE.onnx, with VOICE.onnx.json beside it")
    parser.add_argument("--seed", type=int, help="makes the voice's noise repeatable")
    parser.add_argument("--precision", default="tf32")
    parser.add_argument("--output", type=Path, default=Path("build", "voice"), help="the folder to compile into")
    arguments = parser.parse_args()

    voice = arguments.voice or download_voice()
    settings = json.loads(Path(f"{voice}.json").read_bytes())
    phonemes = unicodedata.normalize("NFD", arguments.phonemes.strip())
    if unknown := sorted(set(phonemes) - settings["phoneme_id_map"].keys()):
        parser.error(f"the voice has no phoneme {unknown[0]!r}")
    feeds = feeds_for(phonemes, settings)
    if feeds["input"].size > MOST_IDS:
        parser.error(f"the sentence is too long: give at most {(MOST_IDS - 3) // 2} phonemes")

    folder = mlcc.compile(
        voice,
        target="native" if has_gpu() else "sm_90",
        output=arguments.output,
        precision=arguments.precision,
        dims={"batch_size": 1, "phonemes": (3, 128, MOST_IDS)},
        bounds=MOST_FRAMES,
    )
    with mlcc.load(folder, emulate=not has_gpu()) as model, model.context() as context:
        if arguments.seed is not None:
            context.seed(arguments.seed)
        sound = context.run(None, feeds)[0].ravel()

    sample_rate = settings["audio"]["sample_rate"]
    write_wav(arguments.wav, sound, sample_rate)
    print(f"{arguments.wav}: {len(sound) / sample_rate:.2f} seconds")


if __name__ == "__main__":
    main()
