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

from rich.console import Console
from rich.status import Status
from rich.text import Text

log = logging.getLogger("mlcc")


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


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


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", wordy: int = 0) -> None:
    """Prints a table, with nothing cut short. A heading that starts with `>` is that of a right-aligned column.

    A pipe gets one line for each row, for grep. On a terminal the last `wordy` columns go on lines of their own.
    """
    console = _console()
    lines = [Text(), _literal(title, "bold")] if title else []
    lines += _table_lines(headings, rows, wordy if console.is_terminal else 0)
    console.print(Text("\n").join(lines), soft_wrap=True)


def show_live_table(headings: Sequence[str], rows: Iterable[Sequence[object]], caption: str) -> bool:
    """Puts a table in the spinner's place until the next message, and returns whether there is a terminal for it."""
    for handler in log.handlers:
        if isinstance(handler, _ProgressHandler) and handler.console.is_interactive:
            handler.spinner.update(Text("\n", no_wrap=True).join([_literal(caption), *_table_lines(headings, rows, 0)]))
            handler.spinner.start()
            return True
    return False


def _table_lines(headings: Sequence[str], rows: Iterable[Sequence[object]], wordy: int) -> list[Text]:
    columns = len(headings) - wordy
    titles = [heading.lstrip(">") for heading in headings]
    table = [[_literal(str(cell)) for cell in row] for row in (titles, *rows)]

    for column, heading in enumerate(headings[:columns]):
        on_the_right = heading.startswith(">")
        if on_the_right or column < columns - 1:  # No line ends in padding.
            width = max(row[column].cell_len for row in table)
            for row in table:
                row[column].align("right" if on_the_right else "left", width)

    lines = [Text("  ", "underline").join(table[0][:columns])]
    for row in table[1:]:
        lines.append(Text("  ").join(row[:columns]))
        lines += [Text.assemble("     ", cell, style="dim") for cell in row[columns:] if cell]
    return lines


@contextmanager
def showing_progress() -> Iterator[None]:
    """Shows the `mlcc` logger on stderr: warnings as notes, and each step as a spinner or else as a line."""
    level, propagate = log.level, log.propagate
    handler = _ProgressHandler()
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


class _ProgressHandler(logging.Handler):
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
        if isinstance(handler, _ProgressHandler):
            handler.spinner.stop()


def _console() -> Console:
    _stop_spinner()
    return Console(force_terminal=sys.stdout.isatty())


def _literal(text: str, style: str = "") -> Text:
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)
