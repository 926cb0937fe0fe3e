"""Redraws docs/report.png: the HTML report of ResNet-50 at fp16. It needs Chromium, and no GPU.

python -m benchmarks.report_image
"""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import mlcc
from benchmarks import cases
from benchmarks.jobs import ROOT
from mlcc.options import Options
from mlcc.report.inspection import inspect, show

MODEL, IMAGE = "resnet50_b1", ROOT / "docs/report.png"


def main() -> None:
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        raise SystemExit("Chromium was not found: sudo apt install chromium")

    zoo_folder = ROOT / "build/zoo"
    cases.export(zoo_folder, MODEL)

    with tempfile.TemporaryDirectory() as scratch:
        build, page = Path(scratch, "build"), Path(scratch, "report.html")
        mlcc.compile(zoo_folder / MODEL / "model.onnx", output=build, precision="fp16", name="resnet50")
        show(inspect(build, Options(), "sm_90"), as_json=False, html=page, stage=None)

        flags = ["--headless", "--disable-gpu", "--disable-background-networking", f"--user-data-dir={scratch}/profile"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium has no sandbox for root.
        flags += ["--hide-scrollbars", "--window-size=1440,800", f"--screenshot={IMAGE}"]
        subprocess.run([browser, *flags, page.as_uri()], check=True, timeout=120, capture_output=True)


if __name__ == "__main__":
    main()
