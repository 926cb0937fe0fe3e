"""Runs the samples through the float model, compiled for this CPU, and keeps statistics of what its layers read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from mlcc import api
from mlcc.errors import InputError
from mlcc.ir import Array
from mlcc.quantiser.samples import Samples, with_progress
from mlcc.quantiser.source import Layer, Source, Tap, required_inputs
from mlcc.runtime import Model

_CORRELATION = 0.5


@dataclass
class Channels:
    """Statistics of each channel of a tensor."""

    low: Array
    high: Array
    sums: Array
    squares: Array
    count: int
    products: Array | None  # The sum of `x xᵀ`, if it was asked for.

    @property
    def mean_squares(self) -> Array:
        return self.squares / max(self.count, 1)

    def moments(self, taps: int) -> Array:
        """The mean of `x xᵀ` over a window of pixels, whose neighbours are taken to be alike by a fixed share."""
        means = self.sums / max(self.count, 1)
        shared = np.outer(means, means).astype(np.float32)
        varying = np.asarray(self.products) / max(self.count, 1) - shared
        between_pixels = np.tile(shared + _CORRELATION * varying, (taps, taps))
        return np.asarray(between_pixels + np.kron(np.eye(taps, dtype=np.float32), (1 - _CORRELATION) * varying))

    def add(self, rows: Array) -> None:
        self.low = np.minimum(self.low, rows.min(0, initial=0))
        self.high = np.maximum(self.high, rows.max(0, initial=0))
        self.sums = self.sums + rows.sum(0, np.float64)
        self.squares = self.squares + np.einsum("ij,ij->j", rows, rows).astype(np.float64)
        self.count += len(rows)
        if self.products is not None:
            self.products += rows.T @ rows


class Observer:
    def __init__(self, source: Source, layers: Iterable[Layer], samples: Samples, bound: int) -> None:
        self._samples = samples
        self._taps = list(dict.fromkeys(tap for layer in layers for tap in layer.taps))
        fed = {port.name for port in required_inputs(source.model.graph)}
        self._computed = list(dict.fromkeys(name for name, _ in self._taps if name not in fed))
        self._model = _compiled(source, samples, self._computed, bound) if self._computed else None

    def run(self, doing: str, visit: Callable[[Tap, Array], None]) -> None:
        """Shows `visit` each layer's input for each sample, as rows of channels."""
        for number, sample in enumerate(with_progress(self._samples, doing)):
            tensors = dict(sample)
            if self._model:
                feeds = {port.name: sample[port.name] for port in self._model.get_inputs()}
                tensors.update(zip(self._computed, self._model.run(self._computed, feeds), strict=True))

            for tap in self._taps:
                values = np.moveaxis(tensors[tap.tensor], 1, -1) if tap.is_image else tensors[tap.tensor]
                if not np.isfinite(values).all():
                    raise InputError(f"sample {number} of {self._samples.path} makes {tap.tensor!r} NaN or infinite")
                visit(tap, values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False))

    def channels(self, *, with_products: bool) -> dict[Tap, Channels]:
        found: dict[Tap, Channels] = {}

        def visit(tap: Tap, rows: Array) -> None:
            if tap not in found:
                zeros = np.zeros(rows.shape[1], np.float32)
                products = np.zeros((len(zeros), len(zeros)), np.float32) if with_products else None
                found[tap] = Channels(zeros, zeros, zeros, zeros, 0, products)
            found[tap].add(rows)

        self.run("calibrating", visit)
        return found


def _compiled(source: Source, samples: Samples, tensors: list[str], bound: int) -> Model:
    """One library serves all samples. Axes whose sizes are the same in each of them are one dimension."""
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    del model.graph.value_info[:]

    names: dict[tuple[int, ...], str] = {}
    for port in required_inputs(model.graph):
        dims = port.type.tensor_type.shape.dim
        del dims[:]
        for sizes in zip(*(shapes[port.name] for shapes in samples.shapes), strict=True):
            if len(set(sizes)) == 1:
                dims.add(dim_value=sizes[0])
            else:
                dims.add(dim_param=names.setdefault(sizes, f"sampled{len(names)}"))

    path = source.path.with_name("observed.onnx")
    path.write_bytes(model.SerializeToString())
    ranges = {name: (min(x), max(x), max(x)) for x, name in names.items()}
    return api.load(
        api.compile(path, "cpu", path.with_suffix(""), level=1, dims=ranges, to_tensors=tensors, bounds=bound)
    )
