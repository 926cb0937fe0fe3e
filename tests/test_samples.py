"""The Makefile project in samples/two_models."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from mlcc.runtime import has_gpu, native_target
from tests.support.commands import ROOT, parse_model

CLASSIFIER = """g (float[batch, 3, 32, 32] image) => (float[batch, 10] probabilities) <int64[2] rows = {-1, 3072}> {
    flat = Reshape(image, rows)
    sampled = Gather<axis = 1>(flat, places)
    probabilities = Mul(sampled, gains)
}"""


def save_classifier(path, best):
    """A model with the sample's interface that is quicker to compile, and whose answer is `best`."""
    gains = np.full(10, 0.25, np.float32)
    gains[best] = 0.5
    model = parse_model(CLASSIFIER, places=np.full(10, 16), gains=gains)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.data", size_threshold=32)


@pytest.mark.slow
@pytest.mark.numerical
def test_two_models_link_into_one_program_and_only_what_changed_is_rebuilt(tmp_path):
    ignored = shutil.ignore_patterns("build", "models")
    project = shutil.copytree(ROOT / "samples" / "two_models", tmp_path / "project", ignore=ignored)
    (project / "models").mkdir()
    save_classifier(project / "models" / "digits.onnx", best=3)
    save_classifier(project / "models" / "animals.onnx", best=7)

    def make(*flags):
        """The products that Make rebuilds."""
        settings = [f"MLCC={sys.executable} -m mlcc", f"TARGET={native_target() if has_gpu() else 'sm_90'}"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "MAKEFLAGS": ""}
        command = ["make", *flags, *settings, "CFLAGS=-std=c99 -Wall -Wextra -Werror"]
        finished = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, check=False)
        assert finished.returncode == 0, finished.stderr
        return sorted(re.findall(r"-o build/(\w+)", finished.stdout))

    assert make("-j2") == ["animals", "classify", "digits"]
    assert make() == []
    (project / "models" / "animals.data").touch()
    assert make() == ["animals", "classify"]
    assert make() == []

    ran = subprocess.run([project / "build" / "classify"], capture_output=True, text=True, check=False)
    if has_gpu():
        assert ran.stdout == "digits: class 3, probability 0.500\nanimals: class 7, probability 0.500\n"
    else:
        assert ran.returncode == 1
        assert re.match("digits: .*(driver|GPU)", ran.stderr)
