"""Runs a model, one run at a time."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from mlcc.errors import InputError
from mlcc.runtime import abi
from mlcc.runtime.arrays import Array, DeviceArray, Shape, View, empty_like_pycuda, is_pycuda, stream_handle, view_of
from mlcc.runtime.library import Library
from mlcc.runtime.tensors import Tensor

Feeds: TypeAlias = Mapping[str, Any]

_ROUND_MICROSECONDS = 10_000  # What `benchmark` aims at, if it is not told how many runs make a round.
_MOST_REPLAYS = 200


class Context:
    """The working memory of a run. Each of a model's contexts can run at the same time as the others."""

    def __init__(self, library: Library, model: int, *, exact_memory: bool = False) -> None:
        """With `exact_memory`, each run's host arrays go to fresh device memory of just their size."""
        self._library, self._signature, self._exact_memory = library, library.signature, exact_memory
        self._handle = library.create("context_create", model)
        self._destroy = library.release_with(self, library.call, "context_destroy", self._handle)
        self._lock = threading.RLock()
        self._sizes: dict[str, int] | None = None
        self._input_shapes: dict[str, Shape] = {}
        self._output_shapes: dict[str, Shape] = {}
        self._is_running = False  # The context's event marks the end of a run that nothing has waited for.

    def run(self, output_names: Sequence[str] | None, feeds: Feeds, *, stream: Any = None) -> list[Any]:
        """As `Model.run`."""
        names = self._signature.select_outputs(output_names)
        with self._lock:
            inputs = self._prepare(feeds)
            if any(view.on_device for view in inputs.values()):
                outputs = self._run_on_device(inputs, stream)
            elif self._exact_memory:
                on_device = self._run_on_device(inputs, None)
                outputs = {name: on_device[name].get() for name in dict.fromkeys(names)}
            else:
                outputs = self._host_outputs(names)
                self._call_when_idle("run", self._input_pointers(inputs), self._host_pointers(outputs))
        return [outputs[name] for name in names]

    def enqueue(self, feeds: Feeds, outputs: Feeds, stream: Any = None) -> None:
        """Adds a run on the given device arrays to `stream`, which may be capturing, and does nothing else.

        It allocates nothing and orders no streams. The caller keeps the arrays alive, and this context's runs apart.
        """
        tensors = self._signature.outputs
        if set(outputs) != set(tensors):
            raise InputError(
                "enqueue needs an array for each output", found=str(list(outputs)), needed=str(list(tensors))
            )
        with self._lock:
            inputs = self._prepare(feeds)
            results = {name: view_of(outputs[name], tensor) for name, tensor in tensors.items()}
            self._check_shapes(results, tensors, self._output_shapes)
            if on_host := [name for name, view in (*inputs.items(), *results.items()) if not view.on_device]:
                raise InputError(f"{on_host[0]!r} is not on the GPU", hint="use run, which takes host arrays too")
            self._enqueue(inputs, results, stream_handle(stream))

    def output_shapes(self, feeds: Feeds) -> dict[str, Shape]:
        """The shapes that a run on these inputs gives."""
        with self._lock:
            self._prepare(feeds)
            return dict(self._output_shapes)

    def to_device(self, array: Array) -> DeviceArray:
        """A copy of a host array on the GPU."""
        with self._lock:
            self._check_open()
            copy = DeviceArray(self._library, self._handle, array.shape, array.dtype)
        copy.set(array)
        return copy

    def benchmark(
        self, feeds: Feeds, *, rounds: int = 20, replays: int | None = None, copies: bool = False
    ) -> list[float]:
        """As `Model.benchmark`."""
        if replays is None:
            (once,) = self.benchmark(feeds, rounds=1, replays=1, copies=copies)
            replays = max(1, min(round(_ROUND_MICROSECONDS / max(once, 1)), _MOST_REPLAYS))
        times = (ctypes.c_double * max(rounds, 1))()
        with self._lock:
            inputs = self._prepare_from_host(feeds)
            outputs = self._host_outputs(self._signature.outputs if copies else ())
            pointers = self._input_pointers(inputs), self._host_pointers(outputs) if copies else None
            self._call_when_idle("benchmark", *pointers, rounds, replays, times)
        return list(times)

    def profile(self, feeds: Feeds, *, seconds: float = 3.0) -> list[float]:
        """As `Model.profile`."""
        times = (ctypes.c_double * self._signature.launch_count)()
        with self._lock:
            inputs = self._prepare_from_host(feeds)
            self._call_when_idle("profile", self._input_pointers(inputs), seconds, times)
        return list(times)

    def close(self) -> None:
        """Frees the working memory, once its runs have finished."""
        with self._lock:
            try:
                if self._destroy.alive:
                    self._wait()
            finally:
                self._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # ---- Sizes ----

    def _check_open(self) -> None:
        if not self._destroy.alive:
            raise InputError("the model, or this context of it, has been closed")

    def _prepare(self, feeds: Feeds) -> dict[str, View]:
        """Checks the inputs, and sets the dimensions from their shapes."""
        self._check_open()
        self._signature.check_feed_names(feeds)
        inputs = {
            name: view_of(feeds[name], tensor) for name, tensor in self._signature.inputs.items() if name in feeds
        }
        sizes = self._signature.sizes_for({name: view.shape for name, view in inputs.items()})
        if sizes != self._sizes:
            self._set_sizes(sizes)
        self._check_shapes(inputs, self._signature.inputs, self._input_shapes)
        return inputs

    def _prepare_from_host(self, feeds: Feeds) -> dict[str, View]:
        inputs = self._prepare(feeds)
        if any(view.on_device for view in inputs.values()):
            raise InputError("measuring takes its inputs from the host", needed="NumPy arrays")
        return inputs

    def _set_sizes(self, sizes: dict[str, int]) -> None:
        self._sizes = None
        for name, value in sizes.items():
            self._library.call("set_dimension", self._handle, abi.c_text(name), value)
        self._input_shapes = self._read_shapes("input_shape", self._signature.inputs)
        self._output_shapes = self._read_shapes("output_shape", self._signature.outputs)
        self._sizes = sizes

    def _read_shapes(self, function: str, tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
        shapes = {}
        for index, tensor in enumerate(tensors.values()):
            extents = (ctypes.c_int64 * len(tensor.shape))()
            self._library.call(function, self._handle, index, extents, None)
            shapes[tensor.name] = tuple(extents)
        return shapes

    def _check_shapes(
        self, views: Mapping[str, View], tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]
    ) -> None:
        for name, view in views.items():
            if view.shape != shapes[name]:
                sizes = ", ".join(f"{dimension} = {value}" for dimension, value in (self._sizes or {}).items())
                raise tensors[name].mismatch(
                    "shape", tensors[name].dtype, view.shape, f" with {sizes}" if sizes else ""
                )

    # ---- Running ----

    def _input_pointers(self, inputs: Mapping[str, View]) -> Any:
        return _pointers([inputs[name].pointer if name in inputs else None for name in self._signature.inputs])

    def _host_outputs(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: np.empty(self._output_shapes[name], self._signature.outputs[name].dtype) for name in names}

    def _host_pointers(self, outputs: Mapping[str, Array]) -> Any:
        return _pointers([outputs[name].ctypes.data if name in outputs else None for name in self._signature.outputs])

    def _wait(self) -> None:
        if self._is_running:
            self._is_running = False
            self._library.call("event_synchronize", self._handle)

    def _call_when_idle(self, function: str, *arguments: Any) -> None:
        self._wait()
        self._library.call(function, self._handle, *arguments)

    def _enqueue(self, inputs: Mapping[str, View], outputs: Mapping[str, View], stream: int) -> None:
        output_pointers = _pointers([view.pointer for view in outputs.values()])
        self._library.call("enqueue", self._handle, self._input_pointers(inputs), output_pointers, stream)

    def _run_on_device(self, given: Mapping[str, View], stream: Any) -> dict[str, Any]:
        tensors = self._signature.inputs
        inputs = {
            name: view if view.on_device else view_of(self.to_device(view.owner), tensors[name])
            for name, view in given.items()
        }
        producers = [view.stream for view in inputs.values() if view.stream is not None]
        handle = stream_handle(producers[0] if stream is None and producers else stream)
        if self._is_running:  # The last run may have gone to another stream, and it uses the same arena.
            self._library.call("event_wait", self._handle, handle)
        for producer in dict.fromkeys(producers):
            if producer != handle:
                self._library.call("event_record", self._handle, producer)
                self._library.call("event_wait", self._handle, handle)
        outputs = self._device_outputs(inputs, stream)
        try:
            self._enqueue(inputs, outputs, handle)
        finally:
            self._library.call("event_record", self._handle, handle)
            self._is_running = True
        if stream is None or not all(view.on_device for view in given.values()):  # The copies are about to be freed.
            self._wait()
        return {name: view.owner for name, view in outputs.items()}

    def _device_outputs(self, inputs: Mapping[str, View], stream: Any) -> dict[str, View]:
        example = next((view.owner for view in inputs.values() if is_pycuda(view.owner)), None)

        def allocate(tensor: Tensor) -> View:
            shape = self._output_shapes[tensor.name]
            if example is not None:
                return view_of(empty_like_pycuda(example, shape, tensor.dtype), tensor)
            array = DeviceArray(self._library, self._handle, shape, tensor.dtype, stream)
            return View(array, array.pointer, shape, on_device=True)

        return {name: allocate(tensor) for name, tensor in self._signature.outputs.items()}


def _pointers(addresses: Sequence[int | None]) -> Any:
    return (ctypes.c_void_p * len(addresses))(*addresses)
