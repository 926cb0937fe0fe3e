"""Generates several sequences at once, each of its own length. One can join whenever a row is free."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Self

import numpy as np

from mlcc.errors import InputError
from mlcc.generation.feeds import DecoderInputs
from mlcc.runtime import Context, Model
from mlcc.runtime.arrays import Array


class Ending(StrEnum):
    END_TOKEN = "end token"
    LIMIT = "token limit"
    FULL = "full context"


@dataclass(eq=False)
class Sequence:
    """`tokens` are the new ones so far, an end token included."""

    prompt: list[int]
    limit: int | None
    tokens: list[int] = field(default_factory=list)
    ending: Ending | None = None


class Batch:
    """Call `add` for each prompt while there is room, and `step` until every sequence has its `ending`.

    Each prompt is read alone, in chunks, and then moves into its row. Any `state` is what each one starts from, such
    as the keys that an encoder has made.
    """

    def __init__(
        self,
        model: Model,
        *,
        end_tokens: Collection[int] = (),
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> None:
        self._model, self._inputs, self._end_tokens, self._seed = model, DecoderInputs(model), end_tokens, seed
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._longest = model.state_interface.most_length or math.inf
        self._context = self._new_context(0)
        self._rows: list[Sequence | None] = []
        self._seen: list[int] = []  # The tokens that the state has of each row. An idle row goes on with zeros.

    @property
    def running(self) -> list[Sequence]:
        return [sequence for sequence in self._rows if sequence]

    @property
    def has_room(self) -> bool:
        return len(self.running) < (self._inputs.rows[-1] if self._inputs.takes_unequal_rows else 1)

    def add(
        self, prompt: Iterable[int], limit: int | None = None, state: Mapping[str, Array] | None = None
    ) -> Sequence:
        """Reads the prompt, which gives the first of at most `limit` new tokens."""
        sequence = Sequence(list(prompt), limit)
        self._check(sequence)
        if not self.running:
            token = self._read(self._context, sequence.prompt, state)
            row, count = 0, self._inputs.rows[0]
            self._rows, self._seen = [None] * count, [len(sequence.prompt)] * count
        else:
            token = self._read(self._reader, sequence.prompt, state)
            row = self._free_row()
            self._context.state.copy_row(row, self._reader.state)
        self._rows[row], self._seen[row] = sequence, len(sequence.prompt)
        self._extend({row: token})
        return sequence

    def step(self) -> None:
        """Adds a token to each running sequence."""
        if self.running:
            last = np.array([[sequence.tokens[-1] if sequence else 0] for sequence in self._rows])
            tokens = self._sample(self._context, self._inputs.feeds(last, self._seen))
            self._seen = [count + 1 for count in self._seen]
            self._extend(dict(enumerate(tokens)))

    def complete(self, prompts: Iterable[Iterable[int]], limit: int | None = None) -> list[Sequence]:
        """Any number of prompts, each of which takes the first row that becomes free."""
        sequences = []
        for prompt in prompts:
            while not self.has_room:
                self.step()
            sequences.append(self.add(prompt, limit))
        while self.running:
            self.step()
        return sequences

    def close(self) -> None:
        self._context.close()
        if "_reader" in vars(self):
            self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _reader(self) -> Context:
        return self._new_context(1)

    def _new_context(self, number: int) -> Context:
        context = self._model.context()
        if self._seed is not None:
            context.seed(self._seed ^ number << 62)
        return context

    def _sample(self, context: Context, feeds: Mapping[str, Array]) -> list[int]:
        return context.next_tokens(feeds, temperature=self._temperature, top_k=self._top_k, top_p=self._top_p)

    def _check(self, sequence: Sequence) -> None:
        prompt, vocabulary = sequence.prompt, self._model.vocabulary
        if not self.has_room:
            raise InputError(
                "the batch has no free row", hint="call step until has_room, or compile for a larger batch"
            )
        if sequence.limit is not None and sequence.limit < 1:
            raise InputError(f"the limit on new tokens is {sequence.limit}", needed="at least 1")
        if not prompt:
            raise InputError("the prompt is empty", needed="at least one token")
        if len(prompt) > self._longest:
            raise InputError(
                "the prompt does not fit in the context",
                found=f"{len(prompt)} tokens",
                needed=f"at most {self._longest}",
                hint="compile with a longer --dim for the cache",
            )
        if stray := [token for token in prompt if not 0 <= token < vocabulary]:
            raise InputError(
                f"the prompt has token {stray[0]}, and the model knows only {vocabulary}",
                hint="use the tokenizer that belongs to the model",
            )

    def _read(self, context: Context, prompt: list[int], state: Mapping[str, Array] | None) -> int:
        context.reset()
        context.state.write(state or {})
        rows, seen = self._inputs.rows[0], 0
        while True:
            chunk = prompt[seen : seen + (self._inputs.later_chunk if seen else self._inputs.chunk[-1])]
            feeds = self._inputs.feeds(np.array([chunk] * rows), [seen] * rows)
            seen += len(chunk)
            if seen == len(prompt):
                return self._sample(context, feeds)[0]
            context.next_tokens(feeds)

    def _free_row(self) -> int:
        if None not in self._rows:
            self._rows.append(None)
            self._seen.append(0)
        return self._rows.index(None)

    def _extend(self, tokens: Mapping[int, int]) -> None:
        running = len(self.running)
        for row, token in tokens.items():
            if sequence := self._rows[row]:
                sequence.tokens.append(token)
                sequence.ending = self._ending(sequence, self._seen[row])
                self._rows[row] = None if sequence.ending else sequence

        # So that the state is never longer than a running sequence.
        for row in range(len(self._rows)) if 0 < len(self.running) < running else ():
            if not self._rows[row]:
                self._context.state.reset_row(row)
                self._seen[row] = 0

    def _ending(self, sequence: Sequence, seen: int) -> Ending | None:
        if sequence.tokens[-1] in self._end_tokens:
            return Ending.END_TOKEN
        if len(sequence.tokens) == sequence.limit:
            return Ending.LIMIT
        return Ending.FULL if seen >= self._longest else None
