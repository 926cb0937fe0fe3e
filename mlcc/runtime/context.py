"""Runs a model, one run at a time."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np

from mlcc.errors import InputError
from mlcc.runtime import abi
from mlcc.runtime.arrays import (
    Array,
    ArrayView,
    DeviceArray,
    Shape,
    empty_like_pycuda,
    is_pycuda,
    leading_part,
    stream_handle,
    view_of,
)
from mlcc.runtime.counters import Counters
from mlcc.runtime.gpu import is_capturing
from mlcc.runtime.library import Library
from mlcc.runtime.memory import Allocation, MemoryPool
from mlcc.runtime.repeats import RepeatedRun
from mlcc.runtime.state import State
from mlcc.runtime.tensors import Tensor

Feeds: TypeAlias = Mapping[str, Any]

_ROUND_MICROSECONDS = 10_000  # What `benchmark` aims at, if it is not told how many runs make a round.
_MOST_REPLAYS = 200


class Context:
    """The working memory of a run. Each of a model's contexts can run at the same time as the others."""

    def __init__(
        self, library: Library, model: int, *, exact_memory: bool = False, counters: Counters | None = None
    ) -> None:
        """With `exact_memory`, each run's host arrays go to fresh device memory of just their size."""
        self._library, self._interface = library, library.interface
        self._exact_memory, self._counters = exact_memory, counters
        self._handle = library.create("context_create", model)
        self._destroy = library.release_with(self, library.call, "context_destroy", self._handle)
        self._lock = threading.RLock()
        self._pool = MemoryPool(library, self._handle)
        self._sizes: dict[str, int] | None = None
        self._input_shapes: dict[str, Shape] = {}
        self._output_shapes: dict[str, Shape] = {}
        self._repeated: RepeatedRun | None = None
        self._is_running = False  # The context's event marks the end of a run that nothing has waited for.
        self._keeps_shapes = not library.state.dimensions  # A state's sizes change the shapes from run to run.

    @property
    def state(self) -> State:
        """The tensors that `--state` has moved into the context."""
        return State(self._library, self._handle, self._lock, self._settle)

    def reset(self) -> None:
        """Makes the state empty again, or zeros where its size is fixed."""
        self.state.reset()

    def run(self, output_names: Sequence[str] | None, feeds: Feeds, *, stream: Any = None) -> list[Any]:
        """As `Model.run`."""
        if not self._counters:  # `with` would double a small model's time.
            return self._run(output_names, feeds, stream)
        with self._counters.counting():
            return self._run(output_names, feeds, stream)

    def next_tokens(self, feeds: Feeds, *, temperature: float = 0, top_k: int = 0, top_p: float = 1) -> list[int]:
        """Runs a language model on NumPy arrays, and gives one token for each row. The logits stay on the device.

        A temperature of 0 takes the likeliest. Otherwise it draws, from the `top_k` likeliest if that is not 0, and of
        those from the fewest that have the share `top_p` of the probability. `seed` makes the draws repeatable.
        """
        if not self._library.state.can_sample:
            raise InputError("the model cannot sample", needed="a language model that was compiled with --state")
        sampling = abi.Sampling(temperature, min(top_k, 2**31 - 1), top_p)
        with self._lock, self._counters.counting() if self._counters else nullcontext():
            inputs = self._prepare_from_host(feeds)
            tokens = (ctypes.c_int64 * self._output_shapes[self._interface.logits][0])()
            self._call_when_idle("next_tokens", self._input_pointers(inputs), sampling, tokens)
        return list(tokens)

    def _run(self, output_names: Sequence[str] | None, feeds: Feeds, stream: Any) -> list[Any]:
        with self._lock:
            if self._repeated and not self._is_running and (results := self._repeated.run(output_names, feeds)):
                return results

            names = self._interface.select_outputs(output_names)
            inputs = self._prepare(feeds)
            if any(view.on_device for view in inputs.values()):
                self._refuse_on_cpu()
                outputs = self._run_on_device(inputs, stream)
            elif self._exact_memory:
                on_device = self._run_on_device(inputs, None)
                outputs = {name: on_device[name].get() for name in dict.fromkeys(names)}
            else:
                outputs = self._host_outputs(names)
                self._call_when_idle("run", self._input_pointers(inputs), self._host_pointers(outputs))
                outputs = self._cut_to_size(outputs)
                if len(outputs) == len(names) and self._keeps_shapes and not self._library.has_bounded_outputs:
                    shapes = {name: view.shape for name, view in inputs.items()}
                    self._repeated = RepeatedRun(self._library, self._handle, output_names, shapes, self._output_shapes)
        return [outputs[name] for name in names]

    def enqueue(self, feeds: Feeds, outputs: Feeds, stream: Any = None) -> dict[str, Shape]:
        """Adds a run on the given device arrays to `stream`, which may be capturing. It allocates nothing.

        Outside a capture, the run is ordered with any other stream that an array names. The caller keeps the arrays
        alive, and this context's runs apart. The outputs have the shapes that `output_shapes` gives. Where those are
        bounds, the results lie densely at their starts, with the shapes that this returns. A model that reads sizes or
        conditions from the GPU waits for the stream here, and cannot be captured. On a CPU the arrays are NumPy's,
        and the run is over on return.
        """
        tensors = self._interface.outputs
        if set(outputs) != set(tensors):
            raise InputError(
                "enqueue needs an array for each output", found=str(list(outputs)), needed=str(list(tensors))
            )
        with self._lock:
            inputs = self._prepare(feeds)
            results = {name: view_of(outputs[name], tensor) for name, tensor in tensors.items()}
            self._check_shapes(results, tensors, self._output_shapes)
            if self._library.is_for_cpu:
                return self._run_into(inputs, results, outputs)
            if on_host := [name for name, view in (*inputs.items(), *results.items()) if not view.on_device]:
                raise InputError(f"{on_host[0]!r} is not on the GPU", hint="use run, which takes host arrays too")
            if read_only := [name for name, view in results.items() if view.read_only]:
                raise InputError(
                    f"the array for output {read_only[0]!r} is read-only", needed="one that may be written"
                )

            # A capture runs nothing now, and CUDA does not let it depend on work outside itself.
            handle = stream_handle(stream)
            others = [other for other in _streams_of([*inputs.values(), *results.values()]) if other != handle]
            needs_order = others and not is_capturing(handle)
            with self._in_order(handle, after=others, before=others) if needs_order else nullcontext():
                self._enqueue(inputs, results, handle)
            return self._true_shapes()

    def output_shapes(self, feeds: Feeds) -> dict[str, Shape]:
        """The shapes that a run on these inputs gives, or their bounds where they depend on data."""
        with self._lock:
            self._prepare(feeds)
            return dict(self._output_shapes)

    def seed(self, seed: int) -> None:
        """Makes the random numbers of this context's runs repeatable from here on."""
        if not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
            raise InputError(f"{seed!r} is not a seed", needed="an integer of at most 64 bits")
        with self._lock:
            self._check_open()
            self._call_when_idle("seed", int(seed))

    def to_device(self, array: Array) -> DeviceArray:
        """A copy of a host array on the GPU."""
        with self._lock:
            self._check_open()
            self._refuse_on_cpu()
            copy = self._new_array(array.shape, array.dtype, None)
        copy.set(array)
        return copy

    def benchmark(
        self, feeds: Feeds, *, rounds: int = 20, replays: int | None = None, copies: bool = False
    ) -> list[float]:
        """As `Model.benchmark`."""
        if replays is None:
            (once,) = self.benchmark(feeds, rounds=1, replays=1, copies=copies)
            replays = max(1, min(round(_ROUND_MICROSECONDS / max(once, 1)), _MOST_REPLAYS))
            replays = self._library.agreed(replays)

        times = (ctypes.c_double * max(rounds, 1))()
        with self._lock:
            inputs = self._prepare_from_host(feeds)
            outputs = self._host_outputs(self._interface.outputs if copies else ())
            output_pointers = self._host_pointers(outputs) if copies else None
            self._call_when_idle("benchmark", self._input_pointers(inputs), output_pointers, rounds, replays, times)
        return list(times)

    def profile(self, feeds: Feeds, *, seconds: float = 3.0) -> list[float]:
        """As `Model.profile`."""
        times = (ctypes.c_double * self._interface.launch_count)()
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
                self._repeated = None
                self._pool.clear()
                self._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # ---- Sizes ----

    def _check_open(self) -> None:
        if not self._destroy.alive:
            raise InputError("the model, or this context of it, has been closed")

    def _settle(self) -> None:
        self._check_open()
        self._wait()
        self._sizes = self._repeated = None

    def _prepare(self, feeds: Feeds) -> dict[str, ArrayView]:
        """Checks the inputs, and sets the dimensions from their shapes."""
        self._check_open()
        self._interface.check_feed_names(feeds, self._library.state.tensors)
        inputs = {
            name: view_of(feeds[name], tensor) for name, tensor in self._interface.inputs.items() if name in feeds
        }
        sizes = self._interface.sizes_for({name: view.shape for name, view in inputs.items()})
        if sizes != self._sizes or not self._keeps_shapes:
            self._set_sizes(sizes)
        self._check_shapes(inputs, self._interface.inputs, self._input_shapes)
        return inputs

    def _prepare_from_host(self, feeds: Feeds) -> dict[str, ArrayView]:
        inputs = self._prepare(feeds)
        if any(view.on_device for view in inputs.values()):
            raise InputError("measuring and sampling take their inputs from the host", needed="NumPy arrays")
        return inputs

    def _set_sizes(self, sizes: dict[str, int]) -> None:
        self._sizes = self._repeated = None
        for name, value in sizes.items():
            self._library.call("set_dimension", self._handle, abi.c_text(name), value)
        self._input_shapes = self._read_shapes("input_shape", self._interface.inputs)
        function = "output_shape" if self._keeps_shapes else "output_bound"  # The first would be the last run's.
        self._output_shapes = self._read_shapes(function, self._interface.outputs)
        self._sizes = sizes

    def _read_shapes(self, function: str, tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
        shapes = {}
        for index, tensor in enumerate(tensors.values()):
            extents = (ctypes.c_int64 * len(tensor.shape))()
            self._library.call(function, self._handle, index, extents, None)
            shapes[tensor.name] = tuple(extents)
        return shapes

    def _true_shapes(self) -> dict[str, Shape]:
        """Of the outputs of the run that has just been launched."""
        if not self._library.has_bounded_outputs:
            return dict(self._output_shapes)
        return self._read_shapes("output_shape", self._interface.outputs)

    def _cut_to_size(self, outputs: dict[str, Any]) -> dict[str, Any]:
        if not self._library.has_bounded_outputs:
            return outputs
        shapes = self._true_shapes()
        return {name: leading_part(array, shapes[name]) for name, array in outputs.items()}

    def _check_shapes(
        self, views: Mapping[str, ArrayView], tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]
    ) -> None:
        for name, view in views.items():
            if view.shape != shapes[name]:
                sizes = [f"{dimension} = {value}" for dimension, value in (self._sizes or {}).items()]
                sizes += [] if self._keeps_shapes else [f"a state of length {self.state.length}"]
                note = f" with {', '.join(sizes)}" if sizes else ""
                raise tensors[name].mismatch("shape", tensors[name].dtype, view.shape, note)

    # ---- Running ----

    def _input_pointers(self, inputs: Mapping[str, ArrayView]) -> Any:
        return _pointers([inputs[name].pointer if name in inputs else None for name in self._interface.inputs])

    def _host_outputs(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: np.empty(self._output_shapes[name], self._interface.outputs[name].dtype) for name in names}

    def _host_pointers(self, outputs: Mapping[str, Array]) -> Any:
        return _pointers([outputs[name].ctypes.data if name in outputs else None for name in self._interface.outputs])

    def _refuse_on_cpu(self) -> None:
        if self._library.is_for_cpu:
            raise InputError("the model was compiled for a CPU, so it takes no arrays on a GPU", needed="NumPy arrays")

    def _run_into(
        self, inputs: Mapping[str, ArrayView], results: Mapping[str, ArrayView], given: Feeds
    ) -> dict[str, Shape]:
        """`enqueue` on a CPU."""
        if any(view.on_device for view in (*inputs.values(), *results.values())):
            self._refuse_on_cpu()
        for name, view in results.items():
            is_lent = not isinstance(given[name], np.ndarray) and hasattr(given[name], "__dlpack__")
            if view.read_only or not (is_lent or (view.owner is given[name] and view.owner.flags.writeable)):
                raise InputError(f"output {name!r} cannot be written in place", needed="a contiguous array")
        self._enqueue(inputs, results, 0)
        return self._true_shapes()

    def _wait(self) -> None:
        if self._is_running:
            self._is_running = False
            self._library.call("event_synchronize", self._handle)

    def _call_when_idle(self, function: str, *arguments: Any) -> None:
        self._wait()
        self._library.call(function, self._handle, *arguments)

    def _enqueue(self, inputs: Mapping[str, ArrayView], outputs: Mapping[str, ArrayView], stream: int) -> None:
        output_pointers = _pointers([view.pointer for view in outputs.values()])
        self._library.call("enqueue", self._handle, self._input_pointers(inputs), output_pointers, stream)

    def _run_on_device(self, given: Mapping[str, ArrayView], stream: Any) -> dict[str, Any]:
        producers = _streams_of(given.values())
        handle = stream_handle(producers[0] if stream is None and producers else stream)

        inputs = {
            name: view if view.on_device else self._upload(view, self._interface.inputs[name], stream)
            for name, view in given.items()
        }
        outputs = self._device_outputs(inputs, stream)

        # A run that is waited for here is over before anything else can be enqueued.
        waits = stream is None or not all(view.on_device for view in given.values())
        with self._in_order(handle, after=producers, before=[] if waits else producers):
            self._enqueue(inputs, outputs, handle)
        if waits:
            self._wait()
        return self._cut_to_size({name: view.owner for name, view in outputs.items()})

    @contextmanager
    def _in_order(self, stream: int, *, after: Sequence[int], before: Sequence[int]) -> Iterator[None]:
        """Puts the block's work on `stream` after what some streams hold now, and before what some are given next.

        The CUDA array interface asks both of whoever uses an array on another stream than its own.
        """
        if self._is_running:  # The last run may have gone to another stream, and it uses the same arena.
            self._library.call("event_wait", self._handle, stream)
        for other in after:
            if other != stream:
                self._library.call("event_record", self._handle, other)
                self._library.call("event_wait", self._handle, stream)

        try:
            yield
        finally:
            self._library.call("event_record", self._handle, stream)
            self._is_running = True

        for other in before:
            if other != stream:
                self._library.call("event_wait", self._handle, other)

    def _new_array(self, shape: Shape, dtype: np.dtype[Any], stream: Any) -> DeviceArray:
        """With no stream to order its reuse by, an array has memory of its own, which is freed when the GPU is idle."""
        size = math.prod(shape) * dtype.itemsize
        if stream is None:
            return DeviceArray(self._library, Allocation(self._library, self._handle, size), shape, dtype)
        return DeviceArray(self._library, self._pool.lease(size, stream_handle(stream)), shape, dtype, stream)

    def _upload(self, view: ArrayView, tensor: Tensor, stream: Any) -> ArrayView:
        array = self._new_array(view.shape, tensor.dtype, stream)
        array.set(view.owner)
        return ArrayView(array, array.pointer, view.shape, on_device=True)

    def _device_outputs(self, inputs: Mapping[str, ArrayView], stream: Any) -> dict[str, ArrayView]:
        example = next((view.owner for view in inputs.values() if is_pycuda(view.owner)), None)

        def allocate(tensor: Tensor) -> ArrayView:
            shape = self._output_shapes[tensor.name]
            if example is not None:
                return view_of(empty_like_pycuda(example, shape, tensor.dtype), tensor)
            array = self._new_array(shape, tensor.dtype, stream)
            return ArrayView(array, array.pointer, shape, on_device=True)

        return {name: allocate(tensor) for name, tensor in self._interface.outputs.items()}


def _streams_of(views: Iterable[ArrayView]) -> list[int]:
    """The distinct streams that the arrays name."""
    return list(dict.fromkeys(view.stream for view in views if view.stream is not None))


def _pointers(addresses: Sequence[int | None]) -> Any:
    return (ctypes.c_void_p * len(addresses))(*addresses)
