"""`mlcc generate`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("generate", cls=Command)
@parameters.folder
@click.argument("prompt")
@click.option("--tokenizer", metavar="FILE", type=parameters.PATH, required=True, help="The model's tokenizer.json.")
@click.option("--tokens", metavar="N", type=click.IntRange(1), help="The most new tokens. [default: until the end]")
@click.option("--temperature", metavar="T", type=click.FloatRange(0), help="Draw at this one. [default: the likeliest]")
@click.option("--top-k", metavar="K", type=click.IntRange(0), help="Draw only from the K likeliest.")
@click.option(
    "--top-p",
    metavar="P",
    type=click.FloatRange(0, 1, min_open=True),
    help="Draw from the fewest that have this share.",
)
@click.option("--seed", metavar="N", type=int, help="Make the draws repeatable.")
@click.option("--chat", is_flag=True, help="Put the prompt into the tokenizer's chat template, as a user's turn.")
@parameters.emulate
@click.option("--json", "as_json", is_flag=True, help="Print the tokens, the text and the times as JSON, at the end.")
def command(folder: Path, prompt: str, as_json: bool, **keywords: Any) -> None:
    """Continue a prompt with a language model that was compiled with --state.

    It prints the new text as it comes, and stops at an end token or when the context is full.
    """
    from mlcc.generation import generate
    from mlcc.report.generated import print_generation

    print_generation(generate(folder, prompt, **keywords), as_json=as_json)
