"""`mlcc train`, and the `Trainer` that takes its steps."""

from mlcc.training.command import train
from mlcc.training.trainer import Trainer

__all__ = ["Trainer", "train"]
