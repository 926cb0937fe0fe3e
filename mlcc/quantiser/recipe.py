"""All that calibration decides: the schemes that each layer may have, and its conversions under each."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

import numpy as np

from mlcc.ir import Array
from mlcc.quantiser.activations import Activation, Histogram, smoothing_for
from mlcc.quantiser.observing import Channels, Observer
from mlcc.quantiser.rounding import Grid, Rounded, fit_codebook, round_matrix
from mlcc.quantiser.samples import Samples
from mlcc.quantiser.settings import Group, Method, Scheme, Settings
from mlcc.quantiser.source import Layer, Source, Tap

_FEWEST_CHANNELS = 8  # Convolutions of fewer have few weights, and gain only from integer products.
_MOST_COMPENSATED_DEPTH = 1 << 14  # It takes memory as the square of this, and time as the cube.


class Recipe:
    def __init__(self, source: Source, settings: Settings, samples: Samples | None, bound: int) -> None:
        self.source, self.settings = source, settings
        self.ladders = {layer: ladder for layer in source.layers if (ladder := self._ladder(layer))}
        self.activations: dict[Tap, Activation] = {}
        self._channels: dict[Tap, Channels] = {}

        self._compensates = samples is not None and settings.method is not Method.MINMAX
        if samples and (self._compensates or settings.scheme.quantises_activations):
            narrowest = [layer for layer, ladder in self.ladders.items() if ladder[0] is settings.scheme]
            observer = Observer(source, narrowest, samples, bound)
            self._channels = observer.channels(with_products=self._compensates)
            if settings.scheme.quantises_activations:
                self._calibrate(observer, narrowest)

    def _ladder(self, layer: Layer) -> list[Scheme]:
        """Narrowest first. After the last comes the layer as it is."""
        scheme = self.settings.scheme
        if layer.is_table:
            return [Scheme.W8]
        if layer.is_convolution and layer.weights.dims[1] < _FEWEST_CHANNELS:
            return [scheme] if scheme is Scheme.INT8 else []
        return list(dict.fromkeys([scheme, Scheme.W8]))

    def _calibrate(self, observer: Observer, layers: list[Layer]) -> None:
        readers: defaultdict[Tap, list[Layer]] = defaultdict(list)
        for layer in layers:
            for tap in layer.taps:
                readers[tap].append(layer)

        histograms = {tap: Histogram(self._channels[tap], self._smoothing(tap, own)) for tap, own in readers.items()}
        if self.settings.method is not Method.MINMAX:
            observer.run("finding ranges", lambda tap, rows: histograms[tap].add(rows))
        self.activations = {
            tap: x.conversion(self.settings.scheme, self.settings.method) for tap, x in histograms.items()
        }

    def _smoothing(self, tap: Tap, readers: list[Layer]) -> Array | None:
        if self.settings.scheme is not Scheme.INT8 or any(len(x.taps) > 1 or x.is_grouped for x in readers):
            return None
        channels = self._channels[tap]
        matrices = (self.matrix(layer, "channel") for layer in readers)
        divisors = smoothing_for(channels, [matrix.reshape(len(matrix), -1, len(channels.low)) for matrix in matrices])
        return None if divisors is None else divisors.clip(1e-3, 1e3)

    # ---- Weights ----

    def group(self, layer: Layer, scheme: Scheme) -> Group:
        return self.settings.group if scheme is self.settings.scheme and not layer.is_table else "channel"

    def matrix(self, layer: Layer, group: Group) -> Array:
        """A row for each output channel. ONNX has groups along one axis, so for those each tap is a row of its own."""
        weights = np.moveaxis(self.source.values(layer), layer.summed_axis, -1)
        return weights.reshape(-1, weights.shape[-1]) if isinstance(group, int) else weights.reshape(len(weights), -1)

    def grid(self, scheme: Scheme) -> Grid:
        return self._codebook_grid if scheme is Scheme.KMEANS4 else Grid(scheme)

    @cached_property
    def _codebook_grid(self) -> Grid:
        layers, group = (
            [layer for layer, ladder in self.ladders.items() if Scheme.KMEANS4 in ladder],
            self.settings.group,
        )
        return Grid(Scheme.KMEANS4, fit_codebook((self.matrix(layer, group) for layer in layers), len(layers), group))

    def rounded(self, layer: Layer, scheme: Scheme) -> tuple[Rounded, float]:
        """The layer's `matrix`, times any smoothing of its input; and the relative error of rounding that."""
        group = self.group(layer, scheme)
        matrix = self.matrix(layer, group)
        taps = matrix.shape[1] // layer.weights.dims[layer.summed_axis]

        moments = None
        if self._compensates and layer.taps and not layer.is_grouped and matrix.shape[1] <= _MOST_COMPENSATED_DEPTH:
            moments = np.sum([self._channels[tap].moments(taps) for tap in layer.taps], 0)
        if scheme.quantises_activations and (smoothing := self.activations[layer.taps[0]].smoothing) is not None:
            factors = np.tile(smoothing, taps)
            matrix = (matrix * factors).astype(matrix.dtype)
            moments = None if moments is None else moments / np.outer(factors, factors)

        searches = self.settings.method is not Method.MINMAX
        result = round_matrix(matrix, self.grid(scheme), group, searches=searches, moments=moments)
        exact = matrix.astype(np.float32)
        return result, float(np.linalg.norm(result.values - exact) / (np.linalg.norm(exact) or 1))
