"""What a model takes and gives, as its library describes it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mlcc.errors import InputError
from mlcc.runtime import abi


@dataclass(frozen=True)
class Tensor:
    """An input or output. `name`, `type` and `shape` are as in onnxruntime: an axis that varies is text."""

    name: str
    type: str
    shape: list[int | str]
    dtype: np.dtype[Any]
    optional: bool

    @staticmethod
    def read(info: abi.TensorInfo) -> Tensor:
        numpy_name, onnx_name = abi.TYPE_NAMES[info.type]
        if numpy_name == "bfloat16":
            import ml_dtypes  # noqa: F401  It teaches NumPy the name.
        shape = [axis.extent if axis.extent >= 0 else abi.text(axis.formula) for axis in info.axes[: info.rank]]
        return Tensor(abi.text(info.name), f"tensor({onnx_name})", shape, np.dtype(numpy_name), bool(info.optional))

    def mismatch(self, what: str, dtype: object, shape: Sequence[int], note: str = "") -> InputError:
        """The error for an array whose type or shape is not this tensor's."""
        found, needed = (f"[{', '.join(map(str, extents))}]" for extents in (shape, self.shape))
        hint = f"convert it with .astype({self.dtype.name!r})" if what == "type" else ""
        message = f"{self.name!r} has the wrong {what}"
        return InputError(message, found=f"{dtype}{found}", needed=f"{self.dtype}{needed}{note}", hint=hint)


@dataclass(frozen=True)
class Dimension:
    """A size that is chosen at run time, from `low` to `high` inclusive."""

    name: str
    low: int
    usual: int
    high: int

    @staticmethod
    def read(info: abi.DimensionInfo) -> Dimension:
        return Dimension(abi.text(info.name), info.low, info.usual, info.high)


@dataclass(frozen=True)
class ModelInterface:
    """Inputs, outputs and dimensions by name, in the library's order."""

    name: str
    target: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    dimensions: Mapping[str, Dimension]
    launch_count: int

    @staticmethod
    def read(info: abi.ModelInfo) -> ModelInterface:
        inputs, outputs = info.inputs[: info.input_count], info.outputs[: info.output_count]
        dimensions = info.dimensions[: info.dimension_count]
        return ModelInterface(
            abi.text(info.name),
            abi.text(info.target),
            {tensor.name: tensor for tensor in map(Tensor.read, inputs)},
            {tensor.name: tensor for tensor in map(Tensor.read, outputs)},
            {dimension.name: dimension for dimension in map(Dimension.read, dimensions)},
            info.launch_count,
        )

    @property
    def logits(self) -> str:
        """The output that a language model samples from."""
        return "logits" if len(self.outputs) != 1 else next(iter(self.outputs))

    def check_feed_names(self, feeds: Mapping[str, object], state: Container[str] = ()) -> None:
        if not isinstance(feeds, Mapping):
            raise InputError("the inputs must be a dict of arrays by name", found=type(feeds).__name__)
        if kept := [name for name in feeds if name in state]:
            raise InputError(f"{kept[0]!r} is state, so it is no input", hint="set it with context.state.write")
        _check_known("input", list(feeds), self.inputs)
        if missing := [name for name, tensor in self.inputs.items() if name not in feeds and not tensor.optional]:
            raise InputError(f"no value was given for input {_listed(missing)}", found=_listed(list(feeds)))

    def select_outputs(self, names: Sequence[str] | None) -> list[str]:
        """The outputs that are asked for: all of them if none is named."""
        if isinstance(names, str):
            raise InputError("the output names must be a list, or None for all", hint=f"pass [{names!r}]")
        _check_known("output", names or (), self.outputs)
        return list(names or self.outputs)

    def sizes_for(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The dimensions that inputs of these shapes imply. The first input to have one decides it."""
        sizes: dict[str, int] = {}
        for name, shape in shapes.items():
            for declared, extent in zip(self.inputs[name].shape, shape, strict=False):
                if isinstance(declared, str) and declared in self.dimensions:
                    sizes.setdefault(declared, extent)
        return {name: sizes.get(name, dimension.usual) for name, dimension in self.dimensions.items()}


class Share(NamedTuple):
    """What one rank holds of a tensor of the state."""

    axis: int
    part: slice

    @property
    def where(self) -> tuple[slice, ...]:
        return *[slice(None)] * self.axis, self.part


@dataclass(frozen=True)
class StateInterface:
    """What each context keeps: tensors by their inputs' names, and the sizes that only those have."""

    tensors: Mapping[str, Tensor]
    dimensions: Mapping[str, Dimension]
    most_length: int | None  # Of a sequence that is sure to fit.
    pads_in_front: bool  # Whether a batch's shorter rows end where its longest does.
    can_sample: bool
    shares: Mapping[str, Share] = field(default_factory=dict)  # Of those that this rank has only a part of.

    @staticmethod
    def read(info: abi.StateInfo) -> StateInterface:
        return StateInterface(
            {tensor.name: tensor for tensor in map(Tensor.read, info.tensors[: info.tensor_count])},
            {dimension.name: dimension for dimension in map(Dimension.read, info.sizes[: info.size_count])},
            None if info.most_length < 0 else info.most_length,
            bool(info.pads_in_front),
            bool(info.can_sample),
        )

    @staticmethod
    def read_rank(info: abi.RankInfo) -> StateInterface:
        """With the tensors' whole shapes."""
        own = StateInterface.read(info.state.contents)
        tensors, shares = dict(own.tensors), {}
        for tensor, share in zip(own.tensors.values(), info.shares[: len(tensors)], strict=True):
            if (axis := share.axis) >= 0:
                shares[tensor.name] = Share(axis, slice(share.first, share.first + int(tensor.shape[axis])))
                tensors[tensor.name] = replace(
                    tensor, shape=[*tensor.shape[:axis], share.extent, *tensor.shape[axis + 1 :]]
                )
        return replace(own, tensors=tensors, shares=shares)


def _check_known(role: str, names: Sequence[str], known: Mapping[str, Tensor]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the model has no {role} named {_listed(unknown)}", needed=_listed(list(known)))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
