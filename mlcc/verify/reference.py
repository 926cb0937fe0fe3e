"""The answers that a build is held to: onnxruntime's, on the CPU, for the graph as the file has it."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import helper

from mlcc.description import Json
from mlcc.errors import InputError, ModelError
from mlcc.importer.cutting import cut_model
from mlcc.importer.model import opened
from mlcc.importer.tensors import code_of
from mlcc.ir import Array, DType

log = logging.getLogger("mlcc")

FATAL_ONLY = 4


def compiled_part(path: Path, manifest: Json) -> onnx.ModelProto | None:
    """The file, cut as it was for this build. None if the build is of all of it."""
    flags = manifest.get("flags", {})
    from_tensors, to_tensors = flags.get("from_tensors", ()), flags.get("to_tensors", ())
    if not from_tensors and not to_tensors:
        return None

    types = {
        port["name"]: helper.make_tensor_value_info(port["name"], code_of(DType(port["dtype"])), None)
        for port in manifest["inputs"]
        if port["name"] in from_tensors
    }
    with opened(path) as (model, _):
        return cut_model(model, from_tensors, to_tensors, types)


class Reference:
    """An onnxruntime session with its graph optimisations off, since they change the arithmetic."""

    source = "onnxruntime"  # Of the answers, for messages.

    def __init__(self, path: Path, content: bytes | None = None, *, optimises: bool = False, logs: bool = True) -> None:
        """`content` is an edited copy of the file, to load in its place."""
        if not path.is_file():
            raise InputError(f"{path} is not a file", needed="the ONNX model that was compiled")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Checking a model should not use the network.
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        if not optimises:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.log_severity_level = FATAL_ONLY
        if content:
            settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))

        self._path, self._content, self._logs = path, content, logs
        try:
            self._session = onnxruntime.InferenceSession(content or path, settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its exceptions have no common base.
            raise ModelError(
                f"onnxruntime cannot load {path}, so there is nothing to compare with", found=str(error).strip()
            ) from error

        self.inputs: list[str] = [port.name for port in self._session.get_inputs()]
        self.outputs: list[str] = list(dict.fromkeys(port.name for port in self._session.get_outputs()))

    def optimised(self) -> Reference:
        """The same model as onnxruntime's users run it, which rounds in other places."""
        return Reference(self._path, self._content, optimises=True)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Every output, by name."""
        if self._logs:
            log.info("running onnxruntime")
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, dict(feeds)), strict=True))
        except Exception as error:
            raise InputError(
                f"onnxruntime cannot run {self._path} on these inputs, so there is nothing to compare with",
                found=str(error).strip(),
                hint="pass inputs that the model is meant for with --inputs IN.npz",
            ) from error
