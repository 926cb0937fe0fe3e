"""The documented commands work."""

import re
import runpy
import shlex
import sys

import pytest

from mlcc.cli import main
from mlcc.runtime import has_gpu
from tests.support.commands import ROOT, mlcc

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def lines(text):
    return [line for block in blocks(text, "sh|bash") for line in block.replace("\\\n", "").splitlines()]


def test_the_tour_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program, *arguments in map(shlex.split, lines(COMMANDS)):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        else:
            mlcc(*arguments, status=3 if arguments[0] == "bench" and not has_gpu() else 0)
    assert (tmp_path / "out.npz").exists()
    assert (tmp_path / "report.html").exists()
    (example,) = blocks(COMMANDS, "python")
    exec(example, names := {})  # noqa: S102
    assert names["model"].get_inputs()[0].shape == [1, 3, 32, 32]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_on_every_page_are_accepted(page):
    """Most need a model that is too large for a test, so they are only parsed."""
    for line in lines(page.read_text(encoding="utf-8")):
        if found := re.match(r"(?:\.venv/bin/)?mlcc (\w+)([^|>&;]*)", line):
            main.commands[found[1]].make_context(found[1], shlex.split(found[2], comments=True))


@pytest.mark.parametrize("name", main.commands)
def test_every_flag_is_documented(name):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    flags = [flag for parameter in main.commands[name].params for flag in parameter.opts if flag.startswith("-")]
    assert [flag for flag in flags if f"`{flag}" not in manual] == []


def test_the_walkthrough_shows_real_output(tmp_path, monkeypatch):
    """A line of three dots stands for any lines. Kernels' names end in a digest, which may differ."""

    def output_of(program, *arguments):
        if program == "python":
            monkeypatch.setattr(sys, "argv", list(arguments))
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
            return ""
        return next(tmp_path.glob(arguments[0])).read_text() if program == "cat" else mlcc(*arguments).stdout

    def without_digests(text):
        return re.sub(r"_[0-9a-f]{8}\b", "", text)

    monkeypatch.chdir(tmp_path)
    examples = blocks((ROOT / "docs" / "walkthrough.md").read_text(encoding="utf-8"), "console")
    assert examples
    for example in examples:
        command, _, shown = without_digests(example).partition("\n")
        printed = without_digests(output_of(*shlex.split(command.removeprefix("$ "))))
        excerpts = re.split(r"^\.\.\.\n", shown, flags=re.MULTILINE)
        assert re.fullmatch(".*".join(map(re.escape, excerpts)), printed, re.DOTALL), f"{command}\n{printed}"
