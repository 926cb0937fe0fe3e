"""The tests, which mirror the source."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Before any of them imports onnxruntime: they use no network.
