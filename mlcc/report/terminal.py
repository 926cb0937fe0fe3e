"""Printing. Results go to stdout and progress to stderr, and both are plain text unless they are a terminal.

Names come from the model's author, so they are only ever printed as literal text.
"""

from __future__ import annotations

import json
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

UNLIMITED_WIDTH = 100_000  # A pipe gets one line for each row, for grep.

log = logging.getLogger("mlcc")


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot drive the terminal."""
    return text if text.isprintable() else "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def say(text: str = "", style: str = "") -> None:
    """Prints a line of results."""
    _console().print(_literal(text, style), soft_wrap=True)


def print_verbatim(text: str) -> None:
    """Prints results that are meant for another program."""
    _stop_spinner()
    sys.stdout.write(text)
    sys.stdout.flush()


def print_json(value: object, indent: int | None = 2) -> None:
    """Prints one JSON document."""
    print_verbatim(json.dumps(value, indent=indent) + "\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Prints a table. A heading that starts with `>` is that of a right-aligned column."""
    console = _console()
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False, show_edge=False)
    for heading in headings:
        numeric = heading.startswith(">")
        table.add_column(heading.lstrip(">"), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for row in rows:
        table.add_row(*(_literal(str(cell)) for cell in row))
    if title:
        say()
        say(title, "bold")
    if console.is_terminal:
        console.print(table)
    else:
        lines = ("".join(segment.text for segment in line) for line in console.render_lines(table, pad=False))
        print_verbatim("".join(line.rstrip() + "\n" for line in lines))


@contextmanager
def showing_progress() -> Iterator[None]:
    """Shows the `mlcc` logger on stderr: warnings as notes, and each step as a spinner or else as a line."""
    handler, level, propagate = _Progress(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        handler.spinner.stop()
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


class _Progress(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, force_terminal=sys.stderr.isatty())
        self.spinner = Status("", console=self.console)

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            self.console.print(Text.assemble(("note: ", "yellow"), message), soft_wrap=True)
        elif self.console.is_interactive:
            self.spinner.update(Text(message))
            self.spinner.start()
        else:
            self.console.print(Text(message), soft_wrap=True)


def _stop_spinner() -> None:
    """While a spinner runs, it diverts stdout to its own stream."""
    for handler in log.handlers:
        if isinstance(handler, _Progress):
            handler.spinner.stop()


def _console() -> Console:
    _stop_spinner()
    is_terminal = sys.stdout.isatty()
    return Console(force_terminal=is_terminal, width=None if is_terminal else UNLIMITED_WIDTH)


def _literal(text: str, style: str = "") -> Text:
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)
