"""Generates text with a language model that was compiled with `--state`."""

from mlcc.generation.api import Generation, generate
from mlcc.generation.batch import Batch, Ending, Sequence
from mlcc.generation.text import Tokenizer

__all__ = ["Batch", "Ending", "Generation", "Sequence", "Tokenizer", "generate"]
