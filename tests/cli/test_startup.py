"""What starting up costs, and what a terminal gets."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.commands import ROOT, save_embedder


@pytest.mark.parametrize("command", [[], ["compile"]])
def test_help_imports_nothing_heavy(command):
    """These imports are what would take `--help` past a fraction of a second."""
    arguments = [sys.executable, "-X", "importtime", "-m", "mlcc", *command, "--help"]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: mlcc" in result.stdout
    assert "click" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "rich", "mlcc.api", "mlcc.ir"}


def test_progress_on_a_terminal_leaves_piped_results_clean(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "mlcc", "inspect", save_embedder(tmp_path / "m.onnx"), "--dim", "seq=4"]
    environment = {**os.environ, "TERM": "xterm"}
    with (tmp_path / "out").open("w") as results:
        process = subprocess.Popen(arguments, cwd=ROOT, stdout=results, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # How a terminal reports its end.
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    assert b"\x1b[" in shown and b"importing" in shown and b"Kernels" not in shown
    printed = (tmp_path / "out").read_text()
    assert "Kernels" in printed and "\x1b" not in printed and printed.isascii()
