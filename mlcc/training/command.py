"""Trains for some epochs, and keeps a checkpoint from which the same command goes on."""

from __future__ import annotations

import hashlib
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mlcc.errors import CheckError, InputError
from mlcc.files import check_distinct, read_arrays, write_arrays
from mlcc.ir import Array
from mlcc.runtime.ranks.environment import is_first_rank
from mlcc.training.trainer import Trainer

log = logging.getLogger("mlcc")

FORMAT = 1
_FORMAT_KEY, _RUN_KEY = "/format", "/run"
_SECONDS_BETWEEN_SAVES, _SECONDS_BETWEEN_MESSAGES = 30, 2


def train(
    path: str | os.PathLike[str],
    data: str | os.PathLike[str] | Mapping[str, Any],
    output: str | os.PathLike[str],
    target: str = "cpu",
    *,
    epochs: int = 1,
    seed: int = 0,
    **keywords: Any,
) -> list[float]:
    """Writes the model with trained weights, and returns the mean loss of each epoch that this call ran.

    `data` is an .npz file or its arrays. The other keywords are those of `Trainer`.
    """
    output, source = Path(output), None if isinstance(data, Mapping) else Path(data)
    check_distinct(output, Path(path), source)
    if epochs < 1 or seed < 0:
        raise InputError("--epochs or --seed is out of range", needed="at least 1, and at least 0")
    arrays = data if isinstance(data, Mapping) else read_arrays(Path(data))

    with Trainer(path, arrays, target, seed=seed, **keywords) as trainer:
        arrays = trainer.check(arrays)
        checkpoint = _Checkpoint(output.with_name(f"{output.name}.checkpoint"), trainer, arrays, seed)
        checkpoint.resume()
        try:
            losses = _run_epochs(trainer, arrays, epochs, seed, checkpoint)
        except (CheckError, KeyboardInterrupt):
            checkpoint.save()
            log.warning("the last good state is in %s, from which the same command goes on", checkpoint.path)
            raise
        trainer.save(output)
    checkpoint.path.unlink(missing_ok=True)
    return losses


def _run_epochs(
    trainer: Trainer, arrays: Mapping[str, Array], epochs: int, seed: int, checkpoint: _Checkpoint
) -> list[float]:
    count, size = len(next(iter(arrays.values()))), trainer.settings.batch
    batches, means = -(-count // size), []
    told = saved = time.monotonic()
    for epoch in range(trainer.steps // batches, epochs):
        order, losses = np.random.default_rng([seed, epoch]).permutation(count), []
        for number in range(trainer.steps % batches, batches):
            rows = order[number * size : (number + 1) * size]
            losses.append(trainer.step({name: array[rows] for name, array in arrays.items()}))
            if time.monotonic() - told > _SECONDS_BETWEEN_MESSAGES:
                log.info("step %d of %d: loss %.4g", trainer.steps, epochs * batches, losses[-1])
                told = time.monotonic()
            if trainer.agreed(time.monotonic() - saved > _SECONDS_BETWEEN_SAVES):
                checkpoint.save()
                saved = time.monotonic()
        means.append(float(np.mean(losses)))
        log.info("epoch %d of %d: loss %.4g", epoch + 1, epochs, means[-1])
    return means


class _Checkpoint:
    """An .npz file of the trainer's state. It belongs to one model, data, order and kind of optimiser."""

    def __init__(self, path: Path, trainer: Trainer, arrays: Mapping[str, Array], seed: int) -> None:
        self.path, self._trainer = path, trainer
        first = trainer.state()
        fixed = [asdict(trainer.settings)[name] for name in ("loss", "optimizer", "batch")]
        digest = hashlib.sha256(repr((fixed, seed, sorted(first))).encode())
        for array in (*trainer.weights().values(), *arrays.values()):
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        self._run = np.frombuffer(digest.digest(), np.uint8)

    def save(self) -> None:
        state = self._trainer.state()
        if is_first_rank():
            write_arrays(self.path, {**state, _FORMAT_KEY: np.array(FORMAT), _RUN_KEY: self._run})

    def resume(self) -> None:
        if not self.path.exists():
            return
        state = read_arrays(self.path)
        if state.pop(_FORMAT_KEY, None) != FORMAT or not np.array_equal(state.pop(_RUN_KEY, ()), self._run):
            message = f"{self.path} is from training with another model, data, loss, optimizer, batch or seed"
            raise InputError(message, hint="delete it to start anew, or choose another -o")
        self._trainer.restore(state)
        log.warning("going on from step %d of %s", self._trainer.steps, self.path)
