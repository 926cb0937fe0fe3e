"""Opens a compiled model's shared library."""

from __future__ import annotations

import copy
import ctypes
import itertools
import os
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mlcc.errors import DeviceError, InputError
from mlcc.runtime import abi
from mlcc.runtime.cpu import CPU_TARGETS
from mlcc.runtime.elf import check_machine, symbol_prefix
from mlcc.runtime.tensors import ModelInterface, StateInterface

if TYPE_CHECKING:
    from mlcc.runtime.ranks.peers import Peers

Value = TypeVar("Value")

_NO_GPU_HINT = "mlcc.load(folder, emulate=True) runs the model on the CPU"


class Library:
    """One loaded file. Whatever holds a handle from it must hold this too, as it is unloaded once nothing does."""

    def __init__(self, path: Path, spelling: str) -> None:
        self._prefix = symbol_prefix(path)
        check_machine(path)
        self.file_bytes = path.stat().st_size
        try:
            self._native = ctypes.CDLL(spelling)
        except OSError as error:
            raise InputError(f"cannot load {path}", found=str(error).removeprefix(f"{spelling}: ")) from error
        self.release_with(self, _unload, self._native._handle)

        version = self._native[f"{self._prefix}_abi_version"]()
        if version != abi.VERSION:
            raise InputError(
                f"{path} was compiled by another version of mlcc",
                found=f"interface version {version}",
                needed=f"version {abi.VERSION}",
                hint="compile the model again",
            )

        self._functions = {name: self._function(name, *types) for name, types in abi.PLAIN_FUNCTIONS.items()}
        for name, parameters in abi.CHECKED_FUNCTIONS.items():
            self._functions[name] = self._function(name, ctypes.c_int, parameters)
        for name, parameters in abi.LATER_FUNCTIONS.items():
            is_there = hasattr(self._native, f"{self._prefix}_{name}")
            self._functions[name] = self._function(name, ctypes.c_int, parameters) if is_there else lambda *_: 0

        self.has_bounded_outputs = bool(self._functions["has_bounded_outputs"]())
        self.interface = ModelInterface.read(self._functions["info"]().contents)
        self.state = self._read_state()
        self.is_emulated = hasattr(self._native, "mlcc_emulator_counters")
        self.can_choose = hasattr(self._native, f"{self._prefix}_model_create_for")
        self.ranks = self._rank_info(None).ranks if hasattr(self._native, f"{self._prefix}_rank_info") else 1
        self.peers: Peers | None = None
        self._whole: Library | None = None

    @property
    def is_for_cpu(self) -> bool:
        return self.interface.target in CPU_TARGETS

    def as_used_by(self, model: int, peers: Peers | None = None) -> Library:
        """A library of several targets or ranks, with the interface of the one that a model took."""
        if "," not in self.interface.target and not peers:
            return self
        view = copy.copy(self)
        view._whole, view.peers = self, peers
        view.state = StateInterface.read_rank(self._rank_info(model)) if peers else self.state
        view.interface = ModelInterface.read(
            self._function("model_info", ctypes.POINTER(abi.ModelInfo), (ctypes.c_void_p,))(model).contents
        )
        return view

    def _rank_info(self, model: int | None) -> abi.RankInfo:
        info: abi.RankInfo = self._function("rank_info", ctypes.POINTER(abi.RankInfo), (ctypes.c_void_p,))(
            model
        ).contents
        return info

    def agreed(self, value: Value) -> Value:
        """The first rank's, for a choice that all must make alike."""
        return self.peers.gather(value)[0] if self.peers else value

    def _read_state(self) -> StateInterface:
        if not hasattr(self._native, f"{self._prefix}_state_info"):
            return StateInterface.read(abi.StateInfo(most_length=-1))
        return StateInterface.read(self._function("state_info", ctypes.POINTER(abi.StateInfo), ())().contents)

    def _function(self, name: str, result: Any, parameters: tuple[Any, ...]) -> Any:
        function = self._native[f"{self._prefix}_{name}"]
        function.restype, function.argtypes = result, parameters
        return function

    def call(self, name: str, *arguments: Any) -> None:
        """Calls a function, and raises its failure."""
        status = self._functions[name](*arguments)
        if not status:
            return
        message = self._functions["last_error"]().decode(errors="replace")
        if status in (abi.StatusCode.INVALID_ARGUMENT, abi.StatusCode.FILE_ERROR):
            raise InputError(message)
        raise DeviceError(message, hint=_NO_GPU_HINT if status == abi.StatusCode.NO_DEVICE else "")

    def create(self, name: str, *arguments: Any) -> int:
        """Calls a function whose last parameter receives a pointer, and returns that."""
        pointer = ctypes.c_void_p()
        self.call(name, *arguments, ctypes.byref(pointer))
        return pointer.value or 0

    def emulator_function(self, name: str) -> Any:
        return self._native[f"mlcc_emulator_{name}"]

    @staticmethod
    def release_with(owner: object, release: Any, *arguments: Any) -> weakref.finalize[Any, Any]:
        """Calls `release` when `owner` is collected, but not at exit, when CUDA may have shut down already."""
        finalizer = weakref.finalize(owner, release, *arguments)
        finalizer.atexit = False
        return finalizer


def _unload(handle: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))


_lock = threading.Lock()
_loaded: weakref.WeakValueDictionary[tuple[int, ...], Library] = weakref.WeakValueDictionary()
_load_numbers = itertools.count()
# Unloading the last library would also end the CUDA context, which is slow to make again. So the first stays for
# good, and recent ones stay for a while.
_first: list[Library] = []
_recent: deque[Library] = deque(maxlen=128)


def open_library(path: Path) -> Library:
    """The library that is at `path` now, even if another was loaded from that path before."""
    path = Path(os.path.realpath(path))
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    identity = (status.st_dev, status.st_ino)  # A loaded file's inode is never given to another.
    with _lock:
        library = _loaded.get(identity)
        if library is None:
            library = _loaded[identity] = Library(path, _unused_spelling(path))
            kept = _recent if _first or library.is_emulated or library.is_for_cpu else _first
            kept.append(library)
        elif library.file_bytes != status.st_size:  # Touching its pages would now be a bus error.
            raise InputError(
                f"{path} was cut short or overwritten after this process loaded it",
                hint="replace a library by renaming over it, as `mlcc compile` and `mv` do, and start again",
            )
        return library


def _unused_spelling(path: Path) -> str:
    """dlopen answers a name that it has seen with the library that it loaded then. This spells a count in slashes."""
    detour = "".join("./" if digit == "0" else ".//" for digit in f"{next(_load_numbers):b}")
    return f"{path.parent}/{detour}{path.name}"
