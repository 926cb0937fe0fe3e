"""What `mlcc generate` prints."""

from __future__ import annotations

import re
import sys

import click

from mlcc.generation import Generation
from mlcc.report.terminal import print_json, print_verbatim
from mlcc.report.units import counted

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not drive the terminal.


def print_generation(generation: Generation, *, as_json: bool) -> None:
    if as_json:
        text = "".join(generation)
        result = {
            "tokens": generation.tokens,
            "text": text,
            "ending": generation.ending,
            "prompt_tokens": len(generation.prompt),
            "first_token_seconds": generation.first_token_seconds,
            "tokens_per_second": generation.tokens_per_second,
        }
        print_json(result, indent=None)
        return

    encoding = sys.stdout.encoding or "utf-8"
    for piece in generation:
        print_verbatim(_CONTROLS.sub("", piece).encode(encoding, "replace").decode(encoding))
    print_verbatim("\n")

    prompt, new = counted(len(generation.prompt), "prompt token"), counted(len(generation.tokens), "new token")
    click.echo(
        f"{prompt}, {generation.first_token_seconds * 1e3:.0f} ms to the first token; "
        f"{new} at {generation.tokens_per_second:.1f} tokens a second, ended by the {generation.ending}",
        err=True,
    )
