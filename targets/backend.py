"""The boundary between the compiler and a kind of device. Nothing above it knows which one it compiles for."""

from __future__ import annotations

import importlib
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias

from mlcc.errors import InputError
from mlcc.ir import Node, ops
from mlcc.options import Precision
from mlcc.plan.absorption import Absorption
from mlcc.plan.kernels import Kernel, Plan
from mlcc.problems import Format, Problem
from mlcc.runtime.cpu import CPU_TARGETS
from mlcc.targets.executable import Candidate, Chooser, Executable, Prefetch
from mlcc.targets.measuring import Build, Builder, Device
from mlcc.targets.template import Code, Schedule, Template
from mlcc.targets.weights import WeightFile

if TYPE_CHECKING:
    from mlcc.targets.toolchain.linking import Unlinked

Progress: TypeAlias = Callable[[int, int], None]  # Is told how many jobs are done, and of how many.


@dataclass(frozen=True)
class Emitted:
    """A model's source, and what the manifest says of it."""

    files: Mapping[str, str]  # By their paths in the build's folder.
    weights_bytes: int  # On the device.
    kernels: Mapping[str, Mapping[str, Any]]  # By digest.
    libraries: Mapping[str, str] = field(default_factory=dict)  # The file of each vendor's library that it calls.
    host_bytes: int = 0  # Of weights and tensors that are swapped out.


@dataclass(frozen=True)
class Link:
    """What data crosses to reach the host or another device. A collective takes some `hops`, one after another."""

    latency_us: float
    gb_per_s: float
    hop_us: float = 0

    def time_us(self, size: float, hops: int = 0) -> float:
        return self.latency_us + hops * self.hop_us + size / (self.gb_per_s * 1e3)


class Backend(ABC, Generic[Code]):
    """A backend for one target. It is an immutable value, which caches are keyed by and processes pass around."""

    # ---- The target ----

    @property
    @abstractmethod
    def target(self) -> str:
        """Its name, in flags, manifests and records."""

    @property
    @abstractmethod
    def card(self) -> str:
        """The device that estimates are for."""

    @property
    def machine(self) -> str:
        """The architecture of its host code, as `uname -m` prints it."""
        return platform.machine()

    @property
    @abstractmethod
    def preference(self) -> int:
        """Of a library's targets that can run on a machine, the one for which this is greatest does."""

    @abstractmethod
    def peak_tflops(self, format: Format) -> float:
        """The best rate of the units that may multiply this format."""

    @property
    def parallel_rows(self) -> int:
        """A reduction, scan or sort with fewer rows than this may leave much of the device idle."""
        return 0

    least_launch_us: float
    least_share_multiplied: float = 1  # Of a problem's multiply-adds. A fast algorithm does fewer.
    default_precision: Precision = Precision.TF32
    is_host: bool = False  # Whether its kernels run on the processor that compiles them, and so need no emulator.

    # ---- Memory ----

    buffer_alignment: int  # In bytes.

    @property
    @abstractmethod
    def cache_bytes(self) -> int:
        """Of the last level."""

    @property
    @abstractmethod
    def memory_gb_per_s(self) -> int: ...

    host_link: Link  # On a CPU, weights come over it from their mapped file.

    @property
    @abstractmethod
    def peer_link(self) -> Link: ...

    @abstractmethod
    def check_limits(self, plan: Plan) -> None:
        """Raises `ModelError` for a plan that is too large to run."""

    # ---- Templates ----

    def multiplies(self, format: Format) -> bool:
        """If not, such a product is a strict one of float32."""
        return True

    @property
    def multiplies_float8(self) -> bool:
        return False

    @property
    def multiplies_byte_blocks(self) -> bool:
        """Whether it gains from a file's leave to round what quantised weights multiply."""
        return False

    fuses_layers: bool = False  # Whether it has chains, and GEMMs that leave their rows' moments.

    @property
    @abstractmethod
    def templates(self) -> Mapping[str, Template[Any, Code]]:
        """By name."""

    @abstractmethod
    def with_libraries(self, names: Sequence[str]) -> Self:
        """The backend with the templates of those vendors' libraries that are for its kind of device."""

    def templates_for(self, problem: Problem) -> list[Template[Any, Code]]:
        return [template for template in self.templates.values() if isinstance(problem, template.solves)]

    def solves(self, problem: Problem) -> bool:
        """Only a problem that no template's offer has led to may have no schedule."""
        return any(True for template in self.templates_for(problem) for _ in template.candidates(problem, {}))

    def absorption(self, node: Node, *, exact: bool) -> Absorption | None:
        """The best offer of a matrix kernel for the node. A node with none is computed by its element formula."""
        if not isinstance(node.op, ops.MatMul | ops.Conv | ops.Attention):
            return None
        format = Format.of(node.inputs[0].dtype, node.inputs[1].dtype, exact=exact)
        format = format if self.multiplies(format) else Format.FLOAT32
        if node.dtype.arithmetic is not format.sum_dtype or any(0 in tensor.shape for tensor in (node, *node.inputs)):
            return None

        offers = (template.absorbs(node, format) for template in self.templates.values())
        return max(filter(None, offers), key=lambda offer: offer.reach, default=None)

    def generate(self, problem: Problem, schedule: Schedule) -> Code:
        return self.templates[schedule.template].generate(problem, schedule.knobs)

    # ---- What a launch may overlap ----

    @abstractmethod
    def may_be_overlapped(self, kernel: Kernel) -> bool:
        """Whether the next kernel may run beside this one, if they share no data."""

    @abstractmethod
    def plan_prefetches(self, kernels: Sequence[Kernel]) -> Mapping[int, Prefetch]:
        """What launches pull into the cache while they run, by position."""

    @abstractmethod
    def schedule_megakernel(
        self, plan: Plan, rank: Callable[[Problem], Sequence[Candidate]], choose: Chooser | None
    ) -> Executable[Code]:
        """The plan as one persistent kernel, or an `InputError` that says why it cannot be."""

    # ---- Emitting and building ----

    @abstractmethod
    def check_toolchain(self) -> None:
        """Raises `ToolchainError` unless the compilers for `find_slow` and `compile` are installed."""

    @abstractmethod
    def find_slow(self, kernels: Mapping[str, Code], progress: Progress | None = None) -> set[str]:
        """Compiles kernels under these symbols, for `compile` to reuse. Returns those that spill, or the like."""

    @abstractmethod
    def emit(self, name: str, executable: Executable[Code], weights: WeightFile) -> Emitted:
        """Generates all the source, and streams the packed weights to `weights`. It runs no compiler."""

    @abstractmethod
    def compile(self, folder: Path, emitted: Emitted) -> tuple[Emitted, Unlinked]:
        """Compiles the source in `folder`, and adds to `emitted` what the compiler said of each kernel."""

    @abstractmethod
    def build_emulated(self, folder: Path, *, strict: bool = False) -> Path:
        """A library of the source in `folder` that runs on this machine's CPU. `strict` checks every access."""

    # ---- Measuring ----

    measurement_error: float = 0.01  # The share by which two timings of one kernel may differ.

    @abstractmethod
    def check_device(self) -> None:
        """Raises `DeviceError` unless this machine has a device of the target's kind."""

    @abstractmethod
    def start_device(self) -> str:
        """Readies the device for `open_device` in this process, and returns its name."""

    @abstractmethod
    def builder(self, *, emulated: bool = False) -> Builder[Code]: ...

    @abstractmethod
    def open_device(self, build: Build) -> Device[Code]: ...


def find_backends(targets: str | Iterable[str]) -> list[Backend]:
    """Those of one library, the best first. Names may be joined by commas."""
    names = (targets if isinstance(targets, str) else ",".join(targets)).replace(",", " ").split() or [""]
    backends = sorted(dict.fromkeys(map(find_backend, names)), key=lambda backend: -backend.preference)
    if len({backend.machine for backend in backends}) > 1:
        found = ", ".join(f"{backend.target} on {backend.machine}" for backend in backends)
        raise InputError("one library cannot hold code for two kinds of host", found=found, hint="compile each apart")
    return backends


def find_backend(target: str) -> Backend:
    """The backend for a target's name, or for `native`. Only here is one named, and it is imported on demand."""
    if "," in target:
        raise InputError(f"{target!r} is several targets, which only compile takes", hint="name one at a time")
    family = "cpu" if target.lower() in CPU_TARGETS else "cuda"
    backend: Backend = importlib.import_module(f"mlcc.targets.{family}.backend").for_target(target)
    return backend
