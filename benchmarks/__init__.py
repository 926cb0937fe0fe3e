"""Measurements of speed. They need a GPU, or data that was measured on one."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
