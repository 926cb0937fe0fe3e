"""Sampling, batches of unequal sequences, and `mlcc generate`."""

import codecs
import json
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest
import tokenizers

import mlcc as package
from mlcc.errors import InputError
from mlcc.generation import Batch, Ending, Tokenizer
from tests.support.commands import mlcc, mlcc_json, parse_model
from tests.support.language_models import DIMS, STATE, VOCABULARY, greedy, language_model, load, some_tokens

# Its logits are a row of a table, so that a test can choose them.
BIGRAM = """g (int64[batch, sequence_length] input_ids, float[batch, n] past_key_values_0)
    => (float[batch, sequence_length, 72] logits, float[batch, m] present_0) {
    logits = Gather(table, input_ids)  seen = Cast<to = 1>(input_ids)
    present_0 = Concat<axis = 1>(past_key_values_0, seen)
}"""
LIKELY = {5: 0.4, 70: 0.25, 0: 0.15, 33: 0.12, 71: 0.08}
ROWS = 64


@cache
def bigram(target):
    table = np.full((3, VOCABULARY), -np.inf, np.float32)
    table[0, list(LIKELY)] = np.log(list(LIKELY.values()))
    table[1, [9, 40]] = 3
    table[2] = np.nan
    dims = {"batch": ROWS, "sequence_length": (1, 1, 2), "n": (0, 1, 100)}
    return load(parse_model(BIGRAM, table=table), target, state=["past_key_values_*=present_*"], dims=dims, level=1)


def draws(target, count, token=0, seed=1, **sampling):
    with bigram(target).context() as context:
        context.seed(seed)
        feeds = {"input_ids": np.array([[1, token]] * ROWS)}
        return [drawn for _ in range(count) for drawn in context.next_tokens(feeds, **sampling)]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, [1]),
        ({"temperature": 1}, list(LIKELY.values())),
        ({"temperature": 0.5}, [share**2 for share in LIKELY.values()]),
        ({"temperature": 1, "top_k": 3}, [0.4, 0.25, 0.15]),
        ({"temperature": 1, "top_k": 1000}, list(LIKELY.values())),
        ({"temperature": 1, "top_p": 0.7}, [0.4, 0.25, 0.15]),
        ({"temperature": 1, "top_p": 0.7, "top_k": 3}, [0.4, 0.25]),
        ({"temperature": 1, "top_p": 1e-9}, [1]),
        ({"temperature": 1e-30}, [1]),
    ],
)
def test_tokens_are_drawn_by_their_shares(sampling, weights):
    counts, expected = Counter(draws("cpu", 50, **sampling)), dict(zip(LIKELY, weights, strict=False))
    assert counts.keys() == expected.keys()
    for token, weight in expected.items():
        assert counts[token] / counts.total() == pytest.approx(weight / sum(weights), abs=0.03)


def test_ties_and_nan_give_tokens_that_exist():
    assert set(draws("cpu", 1, token=1)) == {9}
    assert set(draws("cpu", 1, token=1, temperature=1, top_k=2)) == {9, 40}
    for sampling in ({}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}):
        assert set(draws("cpu", 1, token=2, **sampling)) <= set(range(VOCABULARY))


def test_a_seed_gives_the_same_tokens_on_both_targets():
    for sampling in ({}, {"temperature": 2}, {"temperature": 0.7, "top_k": 4, "top_p": 0.9}):
        assert draws("sm_90", 2, **sampling) == draws("cpu", 2, **sampling)
    assert draws("cpu", 1, temperature=1) != draws("cpu", 1, temperature=1, seed=2)


@pytest.mark.parametrize("sampling", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_p": 0}])
def test_settings_out_of_range_are_refused(sampling):
    with pytest.raises(InputError, match="none may be negative"):
        draws("cpu", 1, **sampling)


@pytest.mark.parametrize(
    ("style", "target"),
    [
        ("concat", "cpu"),
        ("genai", "cpu"),
        *(pytest.param(style, "cpu", marks=pytest.mark.slow) for style in ("attention", "static", "merged")),
        *(pytest.param(style, "sm_90", marks=pytest.mark.slow) for style in ("concat", "genai")),
    ],
)
def test_unequal_sequences_come_and_go_in_one_batch(style, target):
    model, longest = language_model(style), 24 if style == "static" else 41
    dims = {name: size for name, size in DIMS.items() if "past" not in name or style != "static"}
    lengths = [(3, 4), (longest - 9, 6), (1, 15), (9, 1), (21, 3), (2, 9), (longest - 2, 30), (5, 20), (4, 19)]
    requests = [(some_tokens(length, seed=seed), limit) for seed, (length, limit) in enumerate(lengths)]

    sequences = []
    with load(model, target, dims=dims) as loaded, Batch(loaded) as batch:
        for prompt, limit in requests:
            while not batch.has_room:
                batch.step()
            sequences.append(batch.add(prompt, limit))
        assert len(batch.running) == 3
        batch.complete([])

    for (prompt, limit), sequence in zip(requests, sequences, strict=True):
        count = min(limit, longest + 1 - len(prompt))
        assert sequence.tokens == greedy(model, prompt, count)
        assert sequence.ending is (Ending.LIMIT if count == limit else Ending.FULL)
    assert len({token for sequence in sequences for token in sequence.tokens}) > 15


# ---- Text ----

WORDS = [f"w{number}" for number in range(VOCABULARY)]


def save_tokenizer(folder, words=WORDS):
    folder.mkdir(exist_ok=True)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    onnx.save(language_model("concat"), folder / "model.onnx")
    return package.compile(folder / "model.onnx", "cpu", folder / "build", state=[STATE], dims=DIMS)


def test_the_command_and_the_iterator_give_onnxruntime_s_tokens(build, tmp_path):
    flags = build, "w3 w1 w4", "--tokenizer", save_tokenizer(tmp_path), "--tokens", 9
    expected = greedy(language_model("concat"), [3, 1, 4], 9)
    result = mlcc_json("generate", *flags)
    assert result["tokens"] == expected
    assert result["tokens_per_second"] > 0

    printed, text = mlcc("generate", *flags), "".join(f" w{token}" for token in expected)
    assert printed.stdout == result["text"] + "\n" == text + "\n"
    assert "to the first token" in printed.stderr and "tokens a second" in printed.stderr

    generation = package.generate(build, "w3 w1 w4", tokenizer=tmp_path, tokens=9)
    assert (next(generation), len(generation.tokens)) == (f" w{expected[0]}", 1)
    assert "".join(generation) == text.removeprefix(f" w{expected[0]}")

    sampled = [mlcc_json("generate", *flags, "--temperature", 9, "--seed", seed)["tokens"] for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_it_stops_at_the_end_token_or_a_full_context(build, tmp_path):
    expected = greedy(language_model("concat"), [3, 1, 4], 39)
    full = mlcc("generate", build, "w3 w1 w4", "--tokenizer", save_tokenizer(tmp_path), "--json")
    assert json.loads(full.stdout)["tokens"] == expected
    assert "the context is full" in full.stderr

    end = next(token for token in expected[3:] if token not in (*expected[:3], 3, 1, 4))
    ended = expected[: expected.index(end) + 1]
    spelled = save_tokenizer(tmp_path / "spelled", [*WORDS[:end], "</s>", *WORDS[end + 1 :]])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    for tokenizer in (tmp_path, spelled):
        result = mlcc_json("generate", build, "w3 w1 w4", "--tokenizer", tokenizer)
        assert (result["tokens"], result["ending"], len(result["text"].split())) == (ended, "end token", len(ended) - 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_applies_the_template_however_its_files_are_saved(tmp_path, encoding):
    template = "{{ bos_token }}\n{% for turn in messages %}\n{{ turn.content }} w8\n{% endfor %}\n"
    template += "{% if add_generation_prompt %}w9{% endif %}"
    settings = {"bos_token": {"content": "w7"}, "chat_template": template}
    path = save_tokenizer(tmp_path)
    for file, text in ((path, path.read_text()), (tmp_path / "tokenizer_config.json", json.dumps(settings, indent=1))):
        file.write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    assert Tokenizer(path).encode("w1 w2", chat=True) == [7, 1, 2, 8, 9]
    assert Tokenizer(path).encode("w1 w2") == [1, 2]


def test_bad_input_names_its_cause(build, tmp_path):
    def error(prompt, *flags, tokenizer=save_tokenizer(tmp_path)):  # noqa: B008
        return mlcc("generate", build, prompt, "--tokenizer", tokenizer, *flags, status=2).stderr

    assert "the prompt is empty" in error(" ")
    assert "42 tokens" in error("w1 " * 42)
    assert "no chat template" in error("w1", "--chat")
    assert "is not a tokenizer" in error("w1", tokenizer=build / "manifest.json")
    assert "cannot read" in error("w1", tokenizer=tmp_path / "absent.json")
    assert "knows only 72" in error("extra", tokenizer=save_tokenizer(tmp_path / "larger", [*WORDS, "extra"]))
    with pytest.raises(InputError, match="no language model with state"):
        Batch(load(parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"), state=[], dims={}))
