"""What every command shares: `--debug`, progress on stderr, and turning exceptions into exit codes."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from typing import Any

import click

from mlcc.errors import InputError, InternalError, MlccError, ToolchainError

INTERRUPTED = 130  # What a shell reports for a process that Ctrl-C ended.


def debug_flag() -> click.Option:
    """`--debug`, which may come before or after the command's name."""

    def remember(context: click.Context, _: click.Parameter, given: bool) -> None:
        context.meta["debug"] = given or context.meta.get("debug", False)

    return click.Option(
        ["--debug"], is_flag=True, expose_value=False, callback=remember, help="Show a traceback with any error."
    )


class Command(click.Command):
    """A command whose failures are a short message and the exit code of their kind."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params.append(debug_flag())

    def invoke(self, ctx: click.Context) -> None:
        from mlcc.report.terminal import printable, showing_progress
        from mlcc.runtime.ranks.environment import is_first_rank

        try:
            with showing_progress(), nullcontext() if is_first_rank() else _silenced():
                super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(INTERRUPTED)
        except Exception as exception:  # noqa: BLE001 (nothing may reach the user as a traceback)
            if ctx.meta["debug"]:
                click.echo(traceback.format_exc(), err=True)
            error = _explained(exception)
            lines = map(printable, str(error).splitlines())
            click.echo(click.style("error: ", fg="red", bold=True) + "\n".join(lines), err=True)
            ctx.exit(error.exit_code)


@contextmanager
def _silenced() -> Iterator[None]:
    """Under `mpiexec`, the other ranks would only repeat the first. Their errors still show."""
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        yield


def _explained(exception: Exception) -> MlccError:
    match exception:
        case MlccError():
            return exception
        case OSError(strerror=str(reason)):
            return InputError(f"{exception.filename}: {reason}" if exception.filename else reason)
        case MemoryError():
            return ToolchainError("this machine ran out of memory", found=str(exception))
    return InternalError(
        "internal error: this is a fault in mlcc",
        found=f"{type(exception).__name__}: {str(exception)[:500]}",
        hint="run the command again with --debug, and report what it prints",
    )
