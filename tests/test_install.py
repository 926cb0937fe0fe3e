"""Installing the package as a user does: outside the checkout, and with no CUDA toolkit on PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from samples.make_cnn import make_cnn
from tests.support.commands import ROOT

pytestmark = pytest.mark.slow


def run(*command, folder, environment=None):
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def copy_of_checkout(folder):
    """The files that git does not ignore, so that building neither sees nor leaves anything else."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", folder=ROOT).split("\0"):
        if name and os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", folder=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    run("git", "init", folder=source)
    run("git", "add", ".", folder=source)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Test", folder=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_mlcc_compiles_verifies_and_inspects(package, tmp_path):
    source = copy_of_checkout(tmp_path / "source")
    run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
    run("venv/bin/pip", "install", "--no-compile", package(source), folder=tmp_path)
    shutil.rmtree(source)

    (tools := tmp_path / "tools").mkdir()  # The host's compiler, and nothing else that lies beside it.
    for name in ("gcc", "g++", "as", "ld", "objcopy", "sh"):
        (tools / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(tools), "HOME": str(tmp_path)}

    def mlcc(arguments):
        return run("venv/bin/mlcc", *arguments.split(), folder=tmp_path, environment=environment)

    onnx.save(make_cnn(), tmp_path / "cnn.onnx")
    mlcc("compile cnn.onnx -t sm_90 --precision fp16")
    assert "passed" in mlcc("verify cnn.onnx build/cnn --emulate")
    assert json.loads(mlcc("inspect build/cnn --json --html report.html"))["kernels"][0]["registers"] > 0
    assert "Roofline" in Path(tmp_path, "report.html").read_text(encoding="utf-8")

    sample = shutil.copytree(ROOT / "samples" / "custom_operator", tmp_path / "sample")
    run("venv/bin/python", sample / "make_model.py", "custom.onnx", folder=tmp_path)
    mlcc("compile custom.onnx --plugin sample/plugin.py -t sm_90,cpu")
    assert mlcc("verify custom.onnx build/custom --plugin sample/plugin.py").count("passed") == 2
    shutil.rmtree(tmp_path / "venv")
