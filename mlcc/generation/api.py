"""`mlcc.generate`."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from mlcc.api import Location
from mlcc.generation.batch import Batch, Ending, Sequence
from mlcc.generation.text import Tokenizer
from mlcc.runtime import Model
from mlcc.verify.running import load_build

log = logging.getLogger("mlcc")


class Generation(Iterator[str]):
    """Gives the new text piece by piece. Its times leave out whatever the reader does between pieces."""

    def __init__(self, batch: Batch, prompt: list[int], limit: int | None, text: Tokenizer, owned: ExitStack) -> None:
        start = time.perf_counter()
        self._sequence: Sequence = batch.add(prompt, limit)
        self.first_token_seconds = time.perf_counter() - start
        self._later_seconds = 0.0
        self._pieces = self._stream(batch, text, owned.pop_all())

    @property
    def prompt(self) -> list[int]:
        return self._sequence.prompt

    @property
    def tokens(self) -> list[int]:
        """The new ones so far, an end token included."""
        return self._sequence.tokens

    @property
    def ending(self) -> Ending | None:
        return self._sequence.ending

    @property
    def tokens_per_second(self) -> float:
        """Of those after the first, if there are any."""
        return (len(self.tokens) - 1) / self._later_seconds if self._later_seconds else 1 / self.first_token_seconds

    def __next__(self) -> str:
        return next(self._pieces)

    def _stream(self, batch: Batch, text: Tokenizer, owned: ExitStack) -> Iterator[str]:
        decode = text.decoder(self.prompt)
        with owned:
            while self.ending is not Ending.END_TOKEN:
                if piece := decode(self.tokens[-1]):
                    yield piece
                if self.ending:
                    break
                start = time.perf_counter()
                batch.step()
                self._later_seconds += time.perf_counter() - start
        if self.ending is Ending.FULL:
            log.warning("stopped, since the context is full; compile with a longer --dim for the cache to go on")


def generate(
    model: Location | Model,
    prompt: str,
    tokenizer: Location | Tokenizer,
    *,
    tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    chat: bool = False,
    emulate: bool = False,
    threads: int | None = None,
) -> Generation:
    """Continues the prompt, with a build that has `--state` or with a model that is loaded already.

    It stops at an end token, after `tokens` new ones, or when the context is full. The keywords are the flags of
    `mlcc generate`. With no GPU, a GPU's build runs on the emulator, and says so.
    """
    text = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
    encoded = text.encode(prompt, chat=chat)
    if temperature is None and (top_k or top_p):
        log.warning("top-k and top-p change nothing without a temperature")

    with ExitStack() as owned:
        if isinstance(model, str | os.PathLike):
            model = owned.enter_context(load_build(Path(model), emulate=emulate, threads=threads))
        batch = Batch(
            model, end_tokens=text.end_tokens,
            temperature=temperature or 0, top_k=top_k or 0, top_p=1 if top_p is None else top_p, seed=seed,
        )  # fmt: skip
        return Generation(owned.enter_context(batch), encoded, tokens, text, owned)
