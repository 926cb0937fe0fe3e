"""A loaded model, with the interface of onnxruntime's `InferenceSession`."""

from __future__ import annotations

import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from mlcc.errors import DeviceError, InputError
from mlcc.runtime import abi
from mlcc.runtime.context import Context, Feeds
from mlcc.runtime.counters import Counters
from mlcc.runtime.cpu import CPU_SECTION, CPU_TARGETS
from mlcc.runtime.elf import has_section
from mlcc.runtime.library import Library, open_library
from mlcc.runtime.members import find_member, find_ranks, is_target
from mlcc.runtime.ranks.environment import launched_rank
from mlcc.runtime.state import State
from mlcc.runtime.tensors import Dimension, StateInterface, Tensor

if TYPE_CHECKING:
    from mlcc.runtime.ranks.peers import Peers

Value = TypeVar("Value")


class Model:
    """A model's weights and kernels, on the CPU or the GPU that is current. Threads may call `run` at the same time."""

    def __init__(
        self,
        library: str | os.PathLike[str],
        *,
        folder: Path | None = None,
        strict: bool = False,
        threads: int | None = None,
        target: str | None = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        """Loads a library, whether built for a GPU, a CPU or the emulator. `threads` matters only on a CPU.

        `folder` holds a large model's weights file, if that is not beside the library. `strict` suits the strict
        emulator: each run gets fresh memory of just the right size, so that a stray or missing store shows.
        For `target` and `weights`, see `mlcc.load`.
        """
        if threads is not None and (not isinstance(threads, Integral) or not 0 <= threads < 2**31):
            raise InputError(f"threads is {threads!r}", needed="a positive integer, or None for the default")
        self._library = open_library(Path(library))
        self._strict = strict
        if self.is_emulated:
            self._library.emulator_function("clear_fault")()

        peers = _meet_peers(self._library, target, weights) if self._library.ranks > 1 else None
        if peers:
            self._handle = self._library.create("model_create_rank", peers.transport, folder and os.fsencode(folder))
            threads = threads or (None if os.environ.get("MLCC_THREADS") else peers.threads)
        else:
            self._handle = self._create(folder, target, weights)
        self._library = self._library.as_used_by(self._handle, peers)
        self._interface = self._library.interface
        self._destroy = self._library.release_with(self, self._library.call, "model_destroy", self._handle)
        self._library.call("model_set_threads", self._handle, int(threads or 0))
        self._lock = threading.Lock()
        self._contexts: weakref.WeakSet[Context] = weakref.WeakSet()
        self._counters = Counters(self._library) if self.is_emulated else None
        self._idle = [self.context()]
        self._keeper = self._idle[0] if self._library.state.tensors else None

    def _create(self, folder: Path | None, target: str | None, weights: str | os.PathLike[str] | None) -> int:
        if not self._library.can_choose and is_target(self._library.interface.target, target):
            target = None
        if not target and not weights:
            return self._library.create("model_create_from", os.fsencode(folder) if folder else None)
        if not self._library.can_choose:
            raise InputError("the library is too old to take another target or other weights", hint="compile it again")
        name = abi.c_text(target.strip().lower()) if target else None
        return self._library.create("model_create_for", name, os.fsencode(find_weights(weights)) if weights else None)

    # ---- What it is ----

    @property
    def name(self) -> str:
        return self._interface.name

    @property
    def target(self) -> str:
        """Of a library's several, the one that runs this model."""
        return self._interface.target

    @property
    def is_emulated(self) -> bool:
        return self._library.is_emulated

    @property
    def is_for_cpu(self) -> bool:
        return self._library.is_for_cpu

    def get_inputs(self) -> list[Tensor]:
        """The inputs that every run must give."""
        return [tensor for tensor in self._interface.inputs.values() if not tensor.optional]

    def get_overridable_initializers(self) -> list[Tensor]:
        """The inputs that have a default value."""
        return [tensor for tensor in self._interface.inputs.values() if tensor.optional]

    def get_outputs(self) -> list[Tensor]:
        return list(self._interface.outputs.values())

    def get_dimensions(self) -> list[Dimension]:
        """The sizes that may vary between runs. Each run takes them from its inputs' shapes."""
        return list(self._interface.dimensions.values())

    @property
    def state_interface(self) -> StateInterface:
        """What each context keeps, if the model was compiled with `--state`."""
        return self._library.state

    @property
    def vocabulary(self) -> int:
        """The tokens of a model that can sample."""
        return int(self._interface.outputs[self._interface.logits].shape[-1])

    # ---- Running ----

    def run(self, output_names: Sequence[str] | None, feeds: Feeds, *, stream: Any = None) -> list[Any]:
        """The named outputs, or all of them for None.

        NumPy arrays give NumPy arrays. If any input is on the GPU the outputs are too, with no copy: `GPUArray`s for
        PyCUDA's, and otherwise `DeviceArray`s. With a `stream` and all inputs on the GPU, the run is only enqueued;
        otherwise it has finished on return.
        """
        context = self._take_context()  # Not by `with`, which would double a small model's time.
        try:
            return context.run(output_names, feeds, stream=stream)
        finally:
            self._give_back(context)

    @property
    def state(self) -> State:
        """That of the one context which `run` uses, in a model with state. Others come from `context`."""
        with self._borrowed_context() as context:
            return context.state

    def reset(self) -> None:
        """Makes that state empty again."""
        self.state.reset()

    def context(self) -> Context:
        """New working memory, for a thread or a stream of the caller's own."""
        with self._lock:
            if not self._destroy.alive:
                raise InputError("the model has been closed")
            context = Context(self._library, self._handle, exact_memory=self._strict, counters=self._counters)
            self._contexts.add(context)
            return context

    def _take_context(self) -> Context:
        try:
            return self._keeper or self._idle.pop()  # Atomic. The one used last has the graphs and staging memory.
        except IndexError:
            return self.context()

    def _give_back(self, context: Context) -> None:
        if context is not self._keeper:
            self._idle.append(context)

    @contextmanager
    def _borrowed_context(self) -> Iterator[Context]:
        context = self._take_context()
        try:
            yield context
        finally:
            self._give_back(context)

    def close(self) -> None:
        """Frees the GPU memory of the model and its contexts, once their runs have finished."""
        with self._lock, ExitStack() as stack:
            stack.callback(self._destroy)
            for context in list(self._contexts):
                stack.callback(context.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mlcc model {self.name!r} for {self.target}{', emulated' if self.is_emulated else ''}>"

    def agreed(self, value: Value) -> Value:
        """Under `mpiexec`, the first rank's: for a choice that all must make alike. Otherwise the value itself."""
        return self._library.agreed(value)

    # ---- Measuring ----

    def benchmark(
        self, feeds: Feeds, *, rounds: int = 20, replays: int | None = None, copies: bool = False
    ) -> list[float]:
        """Each round's microseconds per run. A round is `replays` runs back to back: by default, about 10 ms of them.

        `feeds` are NumPy arrays. They are copied to the GPU just once, unless `copies` asks for whole blocking calls.
        """
        self._refuse_emulated_timing()
        with self._borrowed_context() as context:
            return context.benchmark(feeds, rounds=rounds, replays=replays, copies=copies)

    def profile(self, feeds: Feeds, *, seconds: float = 3.0) -> list[float]:
        """The microseconds that each launch adds to a run, in the order of the manifest's `kernels`."""
        self._refuse_emulated_timing()
        with self._borrowed_context() as context:
            return context.profile(feeds, seconds=seconds)

    def _refuse_emulated_timing(self) -> None:
        if self.is_emulated:
            raise DeviceError("the emulator is not a source of timings", needed="a GPU")

    def counters(self) -> dict[str, int]:
        """What an emulated model's last `run` executed: `launches`, `tensor_core_macs`, and of those `wgmma_macs`."""
        return dict(self._emulator_counters().last)

    def written_bytes(self) -> int:
        """How many the kernels of the last run stored in the GPU's memory. Only the strict emulator sees that."""
        return self._emulator_counters().written_bytes

    def _emulator_counters(self) -> Counters:
        if not self._counters:
            raise InputError("only an emulated model counts what it executes")
        return self._counters


def _meet_peers(library: Library, target: str | None, weights: object) -> Peers:
    from mlcc.runtime.ranks.peers import Peers

    if weights or not is_target(library.interface.target, target):
        raise InputError("a sharded model takes no other target or weights", hint="load the build that has those")
    return Peers(is_emulated=library.is_emulated)


def find_library(location: str | os.PathLike[str]) -> Path:
    """The library at `location`, which is the file itself or the folder that `mlcc compile` wrote."""
    path = Path(location)
    if not path.exists():
        raise InputError(f"{path} does not exist", needed="a folder that `mlcc compile` wrote, or the library in it")
    if not path.is_dir():
        return path
    try:
        libraries: list[Path] = [path / json.loads((path / "manifest.json").read_bytes())["library"]]
    except (OSError, ValueError, KeyError, TypeError):
        libraries = sorted(path.glob("lib*.so"))
    if len(libraries) > 1:
        raise InputError(f"{path} holds several libraries", hint=f"name one, such as {libraries[0]}")
    if not libraries:
        raise InputError(f"{path} holds no compiled library", hint=f"mlcc compile MODEL.onnx -o {path}")
    return libraries[0]


def find_weights(location: str | os.PathLike[str]) -> Path:
    """The weights file at `location`, which is the file itself or a build's folder."""
    path = Path(location)
    try:
        return (
            path / str(json.loads((path / "manifest.json").read_bytes())["weights"]["file"]) if path.is_dir() else path
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} holds no weights", needed="a folder that `mlcc refit` wrote") from error


def is_for_cpu(location: str | os.PathLike[str]) -> bool:
    """Whether the folder or the library is a build for a CPU. It loads nothing."""
    path = Path(location)
    try:
        if path.is_dir():
            return json.loads((path / "manifest.json").read_bytes())["target"] in CPU_TARGETS
        return has_section(path, CPU_SECTION)
    except (OSError, ValueError, KeyError, TypeError):
        return False  # Whatever opens it next says what is wrong.


def load(
    location: str | os.PathLike[str],
    *,
    emulate: bool = False,
    build: Callable[[Path], Path] | None = None,
    threads: int | None = None,
    target: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads the folder that `mlcc compile` wrote, or its library alone.

    Emulating takes a compiler, which this package does not import: `build` turns the model's folder into the path of
    an emulated library. `mlcc.load` supplies it. A library for a CPU runs natively in any case.
    """
    member = find_member(Path(location), target) if emulate else Path(location)
    if not emulate or is_for_cpu(member):
        library = find_library(location)
        return _open([library] * open_library(library).ranks, False, threads=threads, target=target, weights=weights)
    if build is None:
        raise InputError("mlcc.runtime cannot build an emulated library", hint="use mlcc.load(folder, emulate=True)")
    folder = Path(location).parent if Path(location).is_file() else Path(location)
    sources = find_ranks(folder) or [member if member.is_dir() else folder]
    if (rank := launched_rank()) is not None:
        sources = [sources[min(rank, len(sources) - 1)]]
    return _open([*map(build, sources)], True, folder=folder, weights=weights)


def _open(libraries: Sequence[Path], is_emulated: bool, **keywords: Any) -> Model:
    """There is a library for each rank."""
    if len(libraries) == 1 or launched_rank() is not None:
        return Model(libraries[0], **keywords)
    from mlcc.runtime.ranks.launcher import start_ranks

    return cast(Model, start_ranks(libraries, is_emulated=is_emulated, **keywords))
