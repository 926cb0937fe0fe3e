"""Everything, besides the model and the tuning records, that decides what the compiler writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path


class Precision(StrEnum):
    FP32 = "fp32"  # The file's own types, and no tensor cores for float32.
    TF32 = "tf32"  # The file's own types, with float32 products on tensor cores.
    FP16 = "fp16"  # Mixed precision: half operands and storage, float32 sums.
    BF16 = "bf16"


class Split(StrEnum):
    """How several devices share a model."""

    AUTO = "auto"
    DATA = "data"
    TENSOR = "tensor"
    PIPELINE = "pipeline"


class Vetting(Enum):
    """Which kernels scheduling compiles, to replace those that spill. A build has to compile them all in any case."""

    NONE = auto()
    DOUBTFUL = auto()  # Those that their templates expect to come close to the limit on registers.
    ALL = auto()


@dataclass(frozen=True)
class DimensionRange:
    """The values that a named dimension may take. All three are equal for a fixed one."""

    low: int
    usual: int
    high: int


@dataclass(frozen=True)
class Options:
    precision: Precision = Precision.TF32
    level: int = 2
    dims: Mapping[str, DimensionRange] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    freeze_initializers: bool = False
    keep_fp32: tuple[str, ...] = ()  # Shell-style patterns for the names of ONNX nodes.
    megakernel: bool | None = None  # None follows the tuning records.
    fuse_layers: bool | None = None  # Likewise.
    force_mutant: str | None = None  # Its name. It is applied whatever it costs, in place of the search.
    bounds: Mapping[str, int] = field(default_factory=dict)  # By tensor. That of "" serves for all the others.
    from_tensors: tuple[str, ...] = ()  # They become the inputs, and what lies before them is dropped.
    to_tensors: tuple[str, ...] = ()  # They become the outputs.
    state: tuple[str, ...] = ()  # Each is `INPUT=OUTPUT`, with wildcards.
    plugins: tuple[Path, ...] = ()
    libraries: tuple[str, ...] = ()  # The vendors' whose products the tuner may choose.
    refittable: bool = False  # Whether the code must suit any other values of the weights.
    gradient_of: str | None = None  # An output.
    wrt: tuple[str, ...] = ()  # Globs for the inputs and initializers to differentiate by.
    trains: bool = False  # Those initializers are imported as inputs.
    memory: int | None = None  # The most bytes of weights and arena on one device.
    devices: int = 1
    split: Split = Split.AUTO
