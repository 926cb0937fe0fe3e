"""How a model is trained."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlcc.errors import InputError

CROSS_ENTROPY, MSE = "cross-entropy", "mse"
SGD, ADAM = "sgd", "adam"


@dataclass(frozen=True)
class Settings:
    """Where PyTorch's optimisers have a default, it is the same here."""

    loss: str = CROSS_ENTROPY  # Or `MSE`, or the name of a scalar output.
    optimizer: str = ADAM
    rate: float = 1e-3
    momentum: float = 0.9  # SGD's, or the decay of Adam's first moment.
    weight_decay: float | None = None
    clip: float | None = None  # The most that the norm of all gradients together may be.
    batch: int = 32
    micro_batch: int | None = None  # The rows of one run, if a batch takes several.

    def __post_init__(self) -> None:
        if self.optimizer not in (SGD, ADAM):
            raise InputError(f"unknown optimizer {self.optimizer!r}", needed=f"{SGD} or {ADAM}")
        for name in ("rate", "clip", "batch", "micro_batch"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is {value}", needed="a number above 0")
        if not 0 <= self.momentum < 1 or not 0 <= self.decay < math.inf:
            raise InputError("--momentum or --weight-decay is out of range", needed="0 to below 1, and at least 0")

    @property
    def decay(self) -> float:
        return (0.01 if self.optimizer == ADAM else 0.0) if self.weight_decay is None else self.weight_decay

    @property
    def rows(self) -> int:
        return min(self.batch, self.micro_batch or self.batch)
