"""The `onnx.backend` interface: models run through generated kernels, in strict float32.

    outputs = mlcc.backend.prepare(onnx.load("model.onnx")).run(inputs)

The device `CUDA` is the GPU and `CPU` this machine's processor. The default is the GPU if there is one.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from mlcc.compiler import lower
from mlcc.errors import InputError, ModelError
from mlcc.importer import describe, import_for_feeds
from mlcc.ir import Array, Graph
from mlcc.library import write_library
from mlcc.options import Options, Precision
from mlcc.runtime import Model, find_library, has_gpu
from mlcc.schedules.database import Database
from mlcc.targets.backend import find_backend

__all__ = ["MlccBackend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_EMULATED_TARGET = "sm_90"
_MOST_BUILDS = 16  # For one model. Each holds a copy of the weights.
_OPTIONS = Options(precision=Precision.FP32)


class PreparedModel(BackendRep):
    """Compiles when it sees the inputs: once for each set of shapes and of values of shape-like operands."""

    def __init__(
        self, source: onnx.ModelProto | Path, *, emulate: bool = False, strict: bool = False, target: str = "native"
    ) -> None:
        """`emulate` runs a GPU's kernels in place of the target's. `strict` also checks all their accesses."""
        summary = describe(source)
        self._source, self._emulate, self._strict = source, emulate, strict
        self._target = _EMULATED_TARGET if emulate else target
        self._required, self._optional = list(summary.inputs), list(summary.optional_inputs)
        self._outputs = list(summary.outputs)
        self._result = namedtupledict("Outputs", self._outputs)
        self._builds: OrderedDict[tuple[tuple[str, ...], Hashable], Model] = OrderedDict()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. `inputs` is a dictionary, a list in the graph's order, or one array."""
        feeds = self._named(inputs)
        bound, model = self._build_for(feeds)
        return self._result(*model.run(self._outputs, {name: feeds[name] for name in feeds if name not in bound}))

    def _named(self, inputs: Any) -> dict[str, Array]:
        names = [*self._required, *self._optional]
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) > len(names):
                raise InputError(f"{len(listed)} inputs were given", needed=f"{self._required}")
            inputs = dict(zip(names, listed, strict=False))
        if not set(self._required) <= set(inputs) <= set(names):
            raise InputError("the inputs are not the model's", found=f"{list(inputs)}", needed=f"{self._required}")
        return {name: _as_array(name, inputs[name]) for name in names if name in inputs}

    def _build_for(self, feeds: Mapping[str, Array]) -> tuple[tuple[str, ...], Model]:
        """The inputs that are compiled in, and the model that takes the others."""
        for (bound, key), model in self._builds.items():
            if key == _feeds_key(feeds, bound):
                self._builds.move_to_end((bound, key))
                return bound, model

        graph, bound = import_for_feeds(self._source, feeds)
        model = self._load(graph)
        self._builds[bound, _feeds_key(feeds, bound)] = model
        if len(self._builds) > _MOST_BUILDS:
            self._builds.popitem(last=False)
        return bound, model

    def _load(self, graph: Graph) -> Model:
        backend = find_backend(self._target)
        program = lower(graph, _OPTIONS, Database.load(backend))
        with TemporaryDirectory(prefix="mlcc-") as scratch:
            folder = Path(scratch) / "model"
            write_library(folder, "model", program, backend, {}, link=not self._emulate)
            if not self._emulate:
                return Model(find_library(folder))
            library = backend.build_emulated(folder, strict=self._strict)
            return Model(library, folder=folder, strict=self._strict)


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"input {name!r} is not a dense tensor", found=type(value).__name__, needed="a NumPy array")
    return np.asarray(value)


def _feeds_key(feeds: Mapping[str, Array], bound: Sequence[str]) -> Hashable:
    """All that a build depends on: the types and shapes of the inputs, and the values of those compiled in."""
    return tuple(
        (name, array.dtype, array.shape, array.tobytes() if name in bound else None) for name, array in feeds.items()
    )


class MlccBackend(Backend):
    """Its methods are also this module's functions, so the module itself serves as a backend."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """`CPU` always, and `CUDA` if there is a GPU."""
        return device == "CPU" or (device in ("CUDA", "CUDA:0") and has_gpu())

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str | None = None, **kwargs: Any) -> bool:
        """Whether the model is well formed and all its operators are known. Its shapes may yet be refused."""
        try:
            return not describe(model).unsupported and cls.supports_device(device or "CPU")
        except ModelError:
            return False

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto | str | Path,
        device: str | None = None,
        *,
        strict: bool = False,
        level: str = "cpu",
        **kwargs: Any,
    ) -> PreparedModel:
        """A model with external data is given by its path.

        The CPU runs code for `level` or, with `strict`, a GPU's kernels on the emulator that checks them.
        """
        if device is not None and not cls.supports_device(device):
            raise InputError(f"the device {device!r} is not available", needed="CUDA with a GPU, or CPU")
        source = model if isinstance(model, onnx.ModelProto) else Path(model)
        if device != "CPU" and has_gpu():
            return PreparedModel(source)
        return PreparedModel(source, emulate=strict, strict=strict, target=level)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto | str | Path, inputs: Any, device: str | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepares the model and runs it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str | None = None, outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, at `opset_version` or else the newest. The types of its outputs are inferred."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"{len(inputs)} inputs were given", needed=f"{names}")
            inputs = dict(zip(names, inputs, strict=True))
        feeds = {name: _as_array(name, value) for name, value in inputs.items()}

        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.pop("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
        )
        return cls.run_model(model, feeds, device, **kwargs)


is_compatible = MlccBackend.is_compatible
prepare = MlccBackend.prepare
run_model = MlccBackend.run_model
run_node = MlccBackend.run_node
supports_device = MlccBackend.supports_device
